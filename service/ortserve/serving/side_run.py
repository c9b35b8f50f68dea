"""Predicts beside a deployment's queue, in the calling thread, so that these take no place in it."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from ortserve.batching.engine import Engine
from ortserve.runtime.session import Tensors
from ortserve.serving.codec import finite
from ortserve.serving.deployment import Deployment
from ortserve.tasks.common.base import Encoded, Parameters

RunRow = Callable[[Callable[[], list[Tensors]]], list[Tensors]]


class SideRun:
    """For one thread. It is not counted by admission or in the metrics of batches."""

    def __init__(self, deployment: Deployment, run_row: RunRow = lambda run: run()) -> None:
        """`run_row` decides when, and in which thread, each row runs."""
        self._deployment, self._run_row = deployment, run_row

    @cached_property
    def _engines(self) -> dict[str, Engine]:
        return {graph: each.with_second_pass().for_stream() for graph, each in self._deployment.engines.items()}

    def predict(self, value: Any, parameters: Parameters) -> Any:
        task = self._deployment.task
        step = task.encode(value, parameters)
        while step.unfinished:
            step = task.follow(self._outputs(step), step, parameters)
        return task.decode(self._outputs(step), step, parameters)

    def _outputs(self, step: Encoded) -> list[Tensors]:
        outputs = []
        for row in step.rows:
            self._deployment.queues[step.graph].sizes.held_bytes(row)  # refuses a row that is too large
            outputs += self._run_row(partial(self._engines[step.graph].run, [row]))
        return finite(outputs)
