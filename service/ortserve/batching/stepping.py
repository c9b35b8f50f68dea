"""Streams for rows that run in many steps, as a decoder's do. A row joins a stream's batch between two steps."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, cast

from ortserve.batching.batcher import Batcher, BatchReport, Entry, Run
from ortserve.batching.queue import Limits


class Loop(Protocol):
    """The rows that one stream has in progress, each under a key."""

    def room_for(self, row: Any) -> int: ...

    def join(self, keys: Sequence[Hashable], rows: Sequence[Any], alone: bool) -> None: ...

    def step(self, alone: bool) -> Mapping[Any, Any]:
        """Returns the results of the rows that have ended."""

    def leave(self, key: Hashable) -> None: ...


class SteppingRun(Protocol):
    def __call__(self, rows: list[Any], alone: bool, /) -> Sequence[Any]:
        """Runs the rows to completion."""

    def new_loop(self) -> Loop | None:
        """None if the stream has lost its device."""


class SteppingBatcher(Batcher):
    """A batcher for decoders. After a failure, the affected rows rerun as an ordinary batch to find the bad one."""

    def __init__(
        self,
        make_run: Callable[[], SteppingRun],
        limits: Limits,
        note_cost: Callable[[list[int], float], None],
        **options: Any,
    ) -> None:
        """`note_cost` gets the lengths of rows that have ended, and their share of the stream's seconds."""
        self._note_cost = note_cost
        super().__init__(make_run, limits, **options)

    def _stream(self, run: Run) -> None:
        while batch := self._next_batch():
            if loop := cast(SteppingRun, run).new_loop():
                batch = self._run_until_idle(loop, batch, run)
            del loop  # frees its key-value cache
            if batch:
                self._run_batch(run, batch, on_stream=False)
            self._deliver([], on_stream=True)
            del batch

    def _run_until_idle(self, loop: Loop, joining: list[Entry], run: Run) -> list[Entry]:
        """Steps the loop until no rows are left. If a step fails, returns the rows that were in progress."""
        spent_s: dict[Entry, float] = {}
        while joining or spent_s:
            if joining and not self._join(loop, joining, spent_s):
                self._run_batch(run, joining, on_stream=False)
            for entry in [entry for entry in spent_s if entry.job.done()]:
                loop.leave(entry)
                del spent_s[entry]
            if spent_s and not self._step(loop, spent_s):
                return list(spent_s)
            joining = self._take_more(loop, len(spent_s)) if spent_s else []
        return []

    def _join(self, loop: Loop, batch: list[Entry], spent_s: dict[Entry, float]) -> bool:
        started = self._running_since[threading.get_ident()] = self._clock()
        wanted, rows = self._begin(batch, started)
        try:
            if wanted:
                loop.join(wanted, rows, self._is_alone)
        except Exception:
            return False
        spent_s |= dict.fromkeys(wanted, (self._clock() - started) / len(batch))
        self._report(batch, started)
        return True

    def _step(self, loop: Loop, spent_s: dict[Entry, float]) -> bool:
        started = self._running_since[threading.get_ident()] = self._clock()
        try:
            ended = loop.step(self._is_alone)
        except Exception:
            return False
        finally:
            del self._running_since[threading.get_ident()]
        step_s = self._clock() - started
        self._observe(BatchReport([], [1] * len(spent_s), step_s))
        for entry in spent_s:
            spent_s[entry] += step_s / len(spent_s)
        if ended:
            self._note_cost([entry.length for entry in ended], sum(map(spent_s.pop, ended)))
            self._deliver(list(ended.items()), on_stream=False)
        return True

    def _take_more(self, loop: Loop, running: int) -> list[Entry]:
        """Takes waiting rows to join the loop, unless there is an idle stream, which would start them sooner."""
        with self._lock:
            if self._idle or not (first := self._queue.next_row()):
                return []
            share = math.ceil(len(self._queue) / len(self._streams))
            room = min(loop.room_for(first.job.payloads[first.index]), self._limits.max_rows - running, share)
            return self._queue.take(self._limits, room) if room > 0 else []
