"""Decides whether the input or the device made a run fail, by running an input that is known to work."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ortserve.batching.batcher import Run
from ortserve.batching.engine import Engine
from ortserve.errors import DeviceFailedError, OutOfMemoryError, RunError, TooLargeError
from ortserve.runtime.session import Tensors


class DeviceWatch:
    """Of one deployment. Thread-safe."""

    def __init__(self) -> None:
        self.failure: str | None = None  # about the known input, so it quotes no caller's
        self.on_failure: Callable[[], None] = lambda: None  # called from a stream, perhaps from several
        self._gate, self._running = threading.Lock(), set[Engine]()  # each stream has its own engine

    def require_working(self) -> None:
        if self.failure:
            raise DeviceFailedError("the model's device has failed, and the model is being reopened; try again shortly")

    def watched(self, engine: Engine, known_row: Tensors) -> Run:
        def run(rows: Sequence[Tensors], alone: bool) -> list[Tensors]:
            self.require_working()
            try:
                return self._run(engine, rows, alone)
            except RunError:
                if len(rows) > 1:  # the batcher halves it, which also answers one that only ran out of memory
                    raise
            self._check(engine, known_row, alone)
            try:
                return self._run(engine, rows, alone)  # the failure may have been a passing one
            except RunError as error:
                self._check(engine, known_row, alone)  # or the device may have failed just now
                if isinstance(error, OutOfMemoryError):
                    raise TooLargeError(
                        "the device runs out of memory on this input alone; send a smaller one"
                    ) from error
                raise

        return run

    def _run(self, engine: Engine, rows: Sequence[Tensors], alone: bool) -> list[Tensors]:
        with self._gate:
            self._running.add(engine)
        try:
            return engine.run(rows, alone)
        finally:
            self._running.discard(engine)

    def _check(self, engine: Engine, known_row: Tensors, alone: bool) -> None:
        with suppress(RunError):
            self._run(engine, [known_row], alone)
            return
        with self._gate:  # once more, on its own: another stream's large batch may have held all the memory
            while self._running:
                time.sleep(0.001)
            try:
                engine.run([known_row], alone)
                return
            except RunError as error:
                self.failure = f"{engine.runner.target} fails on an input that it answered before: {error.reason}"
        self.on_failure()
        self.require_working()
