"""One bundle on one target, with its queue."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ortserve.bundle.identity import FileStamps
from ortserve.bundle.manifest import GraphSpec
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import ConfigError
from ortserve.runtime.providers.base import FastPath
from ortserve.runtime.session import Execution
from ortserve.serving.admission import QueueShares
from ortserve.serving.bundles import Built
from ortserve.serving.calls import DeploymentId
from ortserve.serving.device_watch import DeviceWatch
from ortserve.serving.graph_queue import CheckedEngine, GraphQueue, Queue
from ortserve.serving.metrics import Metrics
from ortserve.serving.pipeline import Pipeline
from ortserve.serving.row_sizes import RowSizes
from ortserve.serving.running_ratio import RunningRatio
from ortserve.tasks import load_task
from ortserve.tasks.common.base import Task


class Deployment:
    """A worker process has a copy of each, whose queues lead to the server's, and which has no engines."""

    def __init__(
        self,
        entry: ModelEntry,
        built: Built,
        task: Task[Any],
        queues: Mapping[str, Queue],
        device: DeviceWatch,
        settings: Settings,
        metrics: Metrics,
        shares: QueueShares | None = None,
    ) -> None:
        self.built, self.manifest, self.task, self.queues = built, built.bundle.manifest, task, queues
        self.entry, self.id = entry, _identity(entry, built)
        self.stamps: FileStamps | None = None  # of the files that its config names, from before they were read
        self.engines: Mapping[str, CheckedEngine] = {}
        self.skipped: list[str] = []  # why each preferred device was not used
        self.worker_warnings: list[str] = []
        self.is_reopening = False  # after its device has failed
        self.users = 0  # requests and worker processes that have it in hand; see `ServedModel.acquire`
        self.second_pass_share = RunningRatio(0)  # of recent rows
        self.pipeline = Pipeline(self.id, task, queues, device, settings, metrics.encoding_observer(self.id), shares)

    def example(self) -> Any:
        """An `inputs` value that it answers: the config's, or else its task's. None if none is known."""
        if (value := self.entry.config.example) is None:
            return self.task.example()
        with suppress(ValueError):
            value = json.loads(value) if value.lstrip().startswith(("[", "{")) else value
        return [value] if self.task.signature.takes in ("numbers", "json") else value

    @property
    def is_on_fallback(self) -> bool:
        return bool(self.skipped or self.pipeline.device.dropped)

    @property
    def warnings(self) -> list[str]:
        dropped = [f"not using {backend}: {reason}" for backend, reason in self.pipeline.device.dropped.items()]
        fallback = [f"it runs on a fallback, because {reason}" for reason in self.skipped]
        return [*self.manifest.warnings, *self.worker_warnings, *fallback, *dropped]

    @property
    def execution(self) -> Execution:
        """Its `backend` lists every device that is in use."""
        runners = [engine.runner for engine in (self.main.engine, *self.main.replicas)]
        working = [each for each in runners if each.target.backend not in self.pipeline.device.dropped] or runners
        return replace(working[0].execution, backend=",".join(each.execution.backend for each in working))

    @property
    def main(self) -> CheckedEngine:
        """Of the bundle's first graph. Any others run on the same target."""
        return next(iter(self.engines.values()))

    @property
    def notes(self) -> list[str]:
        """What the user should know about it, for the log."""
        notes = list(self.manifest.notes)
        for checked in self.engines.values():
            second = (setup := checked.plan.setup).second_pass
            unused = [each for each in checked.plan.candidates if not (second and each.target == setup.target)]
            notes += [f"not using {each}: {each.verdict}" for each in unused if each.rejected]
            if second:
                notes.append(f"about {second.expected_share:.0%} of rows are close calls, and run again in FP32")
            if checked.plan.is_provisional:
                notes.append(
                    "its speed was measured while the machine was busy, so it will be measured again at a later start"
                )
            notes += filter(None, [checked.verification.note])
        return notes


def open_deployment(
    entry: ModelEntry, built: Built, engines: Mapping[str, CheckedEngine], settings: Settings, metrics: Metrics
) -> Deployment:
    sends_bytes = any(FastPath.BYTES in each.plan.setup.fast_paths for each in engines.values())
    task = load_task(built.bundle.manifest, built.bundle.folder, settings, sends_bytes)
    max_wait_s, observe = entry.config.batching.max_wait_ms / 1000, metrics.batch_observer(_identity(entry, built))
    second = next(iter(engines.values())).plan.setup.second_pass
    share = RunningRatio(second.expected_share if second else 0, kept=0.999)
    observe_second_pass = metrics.second_pass_observer(_identity(entry, built), share)
    device, queues = DeviceWatch(), {}
    for graph, checked in engines.items():
        spec = checked.engine.spec
        sizes = RowSizes(spec, checked.plan.setup.growth, settings.max_run_bytes, _max_shapes(entry, spec))
        queues[graph] = GraphQueue(checked, sizes, device, max_wait_s, observe, observe_second_pass=observe_second_pass)
    deployment = Deployment(entry, built, task, queues, device, settings, metrics)
    deployment.engines, deployment.second_pass_share = engines, share
    return deployment


def _identity(entry: ModelEntry, built: Built) -> DeploymentId:
    return DeploymentId(entry.name, entry.version or built.bundle.manifest.version)


def _max_shapes(entry: ModelEntry, spec: GraphSpec) -> dict[str, tuple[int, ...]]:
    limits = {name: each.max_shape for name, each in (entry.config.inputs or {}).items() if each.max_shape}
    shapes = {each.name: list(each.shape) for each in spec.inputs} if spec.raw_inputs else {}
    for name, most in limits.items():
        if name not in shapes or len(most) != len(shapes[name]):
            raise ConfigError(f"inputs.{name}.max_shape must have the axes of an input's row, and those are {shapes}")
    return limits
