"""Decides whether the input or the device made a run fail, by running an input that is known to work."""

import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle

from ortserve.batching.batcher import Run
from ortserve.batching.engine import Engine
from ortserve.errors import DeviceFailedError, OutOfMemoryError, RunError, TooLargeError
from ortserve.generation.generator import Generator
from ortserve.generation.loop import DecoderLoop
from ortserve.runtime.session import Tensors

OnFault = Callable[[str], None]  # called from a stream, once for each device that fails, with the reason


@dataclass
class _Lane:
    """One stream's engine. A stream whose device was dropped takes turns on the lanes of the others."""

    engine: Engine
    backend: str
    in_use: threading.Lock = field(default_factory=threading.Lock)


class Stream:
    """A `SteppingRun`.

    Its decoder loop is not watched: rows that fail there are rerun by calling this object, which finds out whether the
    input or the device is at fault.
    """

    def __init__(self, run: Run, new_loop: Callable[[], DecoderLoop | None]) -> None:
        self._run = run
        self.new_loop = new_loop

    def __call__(self, rows: list[Tensors], alone: bool) -> Sequence[Tensors]:
        return self._run(rows, alone)


class DeviceWatch:
    """Detects failed devices for one executor, which may have several. Thread-safe."""

    def __init__(self, dropped: Mapping[str, str] | None = None, on_fault: OnFault = lambda reason: None) -> None:
        # These two messages describe failures on the known input, so they never quote a caller's input.
        self.dropped = dict(dropped or {})  # by backend, why it is no longer used. Replaced, never edited
        self.failure: str | None = None  # set once no working device is left
        self._on_fault = on_fault
        self._gate = threading.Lock()  # held to keep new runs from starting while a device is tested
        self._running: set[Engine] = set()  # each stream has its own engine

    def streams(self, engines: Sequence[Engine], known_row: Tensors) -> Callable[[], Stream]:
        """Returns a factory of streams, which assigns them to the engines' devices in rotation."""
        lanes: list[_Lane] = []
        upcoming = cycle(engines)

        def new_stream() -> Stream:
            engine = next(upcoming).for_stream()
            lanes.append(own := _Lane(engine, engine.runner.target.backend))

            def run(rows: Sequence[Tensors], alone: bool) -> list[Tensors]:
                while True:
                    lane = self._stand_in(own, lanes) if own.backend in self.dropped else own
                    if self.failure:
                        raise DeviceFailedError
                    with lane.in_use:
                        if (outputs := self._run_or_blame(lane, lanes, rows, alone, known_row)) is not None:
                            return outputs

            def new_loop() -> DecoderLoop | None:
                return engine.new_loop() if isinstance(engine, Generator) and own.backend not in self.dropped else None

            return Stream(run, new_loop)

        return new_stream

    def _stand_in(self, own: _Lane, lanes: list[_Lane]) -> _Lane:
        with self._gate:
            if working := [lane for lane in lanes if lane.backend not in self.dropped]:
                return random.choice([lane for lane in working if not lane.in_use.locked()] or working)
            is_new = not self.failure
            self.failure = self.failure or self.dropped[own.backend]
        if is_new:
            self._on_fault(self.failure)
        return own

    def _run_or_blame(
        self, lane: _Lane, lanes: list[_Lane], rows: Sequence[Tensors], alone: bool, known_row: Tensors
    ) -> list[Tensors] | None:
        """Runs the rows. Returns None if the lane's device has failed, and raises if the rows may be at fault."""
        try:
            return self._run(lane.engine, rows, alone)
        except RunError:
            if len(rows) > 1:  # the batcher will bisect the batch, which also helps if it only ran out of memory
                raise
        if not self._still_works(lane, lanes, known_row, alone):
            return None
        try:
            return self._run(lane.engine, rows, alone)  # the failure may have been transient
        except RunError as error:
            if not self._still_works(lane, lanes, known_row, alone):  # or the device may have failed just now
                return None
            if isinstance(error, OutOfMemoryError):
                raise TooLargeError("the device runs out of memory on this input alone; send a smaller one") from error
            raise

    def _run(self, engine: Engine, rows: Sequence[Tensors], alone: bool) -> list[Tensors]:
        with self._gate:
            self._running.add(engine)
        try:
            return engine.run(rows, alone)
        finally:
            self._running.discard(engine)

    def _still_works(self, lane: _Lane, lanes: list[_Lane], known_row: Tensors, alone: bool) -> bool:
        """Tests the lane's device with the known row, and drops the device if that fails."""
        with suppress(RunError):
            self._run(lane.engine, [known_row], alone)
            return True
        with self._gate:  # retry with nothing else running: another stream's large batch may have held all the memory
            while self._running:
                time.sleep(0.001)
            if lane.backend in self.dropped:
                return False
            try:
                lane.engine.run([known_row], alone)
                return True
            except RunError as error:
                reason = f"{lane.engine.runner.target} fails on an input that it answered before: {error.reason}"
            self.dropped = self.dropped | {lane.backend: reason}
            others_work = any(each.backend not in self.dropped for each in lanes)
        if others_work:
            self._on_fault(reason)
        return False
