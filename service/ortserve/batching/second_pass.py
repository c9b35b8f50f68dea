"""Runs a row again in FP32 if its result at a lower precision is a close call."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ortserve.batching.engine import Engine
from ortserve.runtime.session import Tensors


class SecondOpinion(NamedTuple):
    engine: Engine
    is_needed: Callable[[Tensors], bool]  # sees one row's outputs, so that an answer does not depend on its batch


class TwoPassEngine(Engine):
    """Both passes are one `run`, so whatever times a batch, as admission does, counts them both."""

    def __init__(self, first: Engine, second: SecondOpinion, observe: Callable[[int, int], None]) -> None:
        """`observe` is called for each batch, with the number of rows that ran again and the number of rows in all."""
        super().__init__(first.spec, first.runner)
        self._first = first
        self._second = second
        self._observe = observe

    def for_stream(self) -> Engine:
        second = self._second._replace(engine=self._second.engine.for_stream())
        return TwoPassEngine(self._first.for_stream(), second, self._observe)

    def run(self, rows: Sequence[Tensors], alone: bool = False) -> list[Tensors]:
        results = self._first.run(rows, alone)
        if doubtful := [index for index, result in enumerate(results) if self._second.is_needed(result)]:
            exact = self._second.engine.run([rows[index] for index in doubtful], alone)
            for index, result in zip(doubtful, exact, strict=True):
                results[index] = result
        self._observe(len(doubtful), len(rows))
        return results
