"""Streams that pull batches from a queue. Knows nothing of tensors, models or HTTP."""

import asyncio
import math
import secrets
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ortserve.batching.queue import Limits, RowQueue
from ortserve.errors import NotReadyError

# Returns a result for each payload. The second argument is true if no other batch is running or waiting.
Run = Callable[[list[Any], bool], Sequence[Any]]


class Item(NamedTuple):
    payload: Any
    length: int = 1
    group: Hashable = None
    most_rows: int = sys.maxsize  # the row limit for a batch of this row's group


class BatchReport(NamedTuple):
    waits_s: list[float]  # how long each row waited in the queue
    lengths: list[int]
    run_s: float


class BatchRun(NamedTuple):
    """A batch, as the traces of its requests refer to it."""

    number: int  # a random 128-bit id
    started: float
    run_s: float
    rows: int


class RowError(Exception):
    """The row at `index` of a job failed even when run alone. The cause is chained."""

    def __init__(self, index: int) -> None:
        self.index = index


class Job:
    """One request's rows, and their results in the same order."""

    __slots__ = (
        "_ended",
        "batches",
        "error",
        "on_end",
        "payloads",
        "remaining",
        "results",
        "started",
        "tokens",
        "work",
    )

    def __init__(self, payloads: Sequence[Any], tokens: int, on_end: "Callable[[Job], object] | None" = None) -> None:
        self.payloads = payloads
        self.results: list[Any] = [None] * len(payloads)
        self.remaining = len(payloads)
        self.tokens = tokens
        self.work = self.tokens  # the tokens in the remaining rows
        self.started = 0.0  # when its first row left the queue
        self.batches: tuple[BatchRun, ...] = ()  # the batches that ran its rows, if the batcher `is_traced`
        self.error: RowError | None = None
        self._ended = False
        self.on_end = on_end  # called once, from any thread

    def done(self) -> bool:
        return self._ended

    def end(self) -> None:
        self._ended = True
        if on_end := self.on_end:
            self.on_end = None
            on_end(self)

    async def wait(self) -> None:
        """Waits until the job ends, and raises `RowError` if a row failed.

        A `concurrent.futures.Future` is not used, since it would add a tenth to the cost of a small model's request.
        """
        if not self._ended:
            ended = asyncio.get_running_loop().create_future()
            thread = threading.get_ident()
            self.on_end = lambda _: resolve_from_any_thread(thread, ended)
            if not self._ended:  # a stream may have ended the job just before `on_end` was set
                await ended
        if self.error:
            raise self.error


def resolve_from_any_thread(loop_thread: int, future: "asyncio.Future[None]") -> None:
    if threading.get_ident() != loop_thread:
        with suppress(RuntimeError):  # the event loop has closed
            future.get_loop().call_soon_threadsafe(resolve_from_any_thread, loop_thread, future)
    elif not future.done():
        future.set_result(None)


@dataclass(slots=True, eq=False)
class Entry:
    job: Job
    index: int
    length: int
    group: Hashable
    most_rows: int
    queued_at: float
    taken: bool = False


class Batcher:
    """Thread-safe, except that only one thread may call `run_here`.

    A batch is formed only when a stream is free to run it: load fills batches, and a lone row never waits.
    """

    def __init__(
        self,
        make_run: Callable[[], Run],
        limits: Limits,
        *,
        streams: int,
        max_wait_s: float = 0,
        observe: Callable[[BatchReport], None] = lambda report: None,
        clock: Callable[[], float] = time.monotonic,
        is_traced: bool = False,
    ) -> None:
        """Each stream gets its own function from `make_run`, and so does `run_here`."""
        self._make_run = make_run
        self._limits = limits
        self._observe = observe
        self._clock = clock
        self._run_here: Run | None = None
        self._max_wait_s = max_wait_s
        self._is_traced = is_traced
        self._queue: RowQueue[Entry] = RowQueue(lambda entry: not entry.job.done())
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self.work = 0  # the total length of the rows that are waiting or running
        self._running_since: dict[int, float] = {}  # by thread
        self._idle = streams
        self._closing = False
        self._streams = [
            threading.Thread(target=self._stream, args=(make_run(),), name="stream", daemon=True)
            for _ in range(streams)
        ]
        for stream in self._streams:
            stream.start()

    @property
    def depth(self) -> int:
        return len(self._queue)

    def fault(self, stuck_s: float) -> str | None:
        if not self._closing and not all(stream.is_alive() for stream in self._streams):
            return "a stream has died"
        if self._clock() - min(self._running_since.copy().values(), default=math.inf) > stuck_s:
            return f"a batch has run for longer than stuck_seconds ({stuck_s:g})"
        return None

    def submit(self, items: Sequence[Item], on_end: Callable[[Job], object] | None = None, caller: str = "") -> Job:
        """Queues the rows without starting them. Call `wake` or `run_here` next."""
        job = Job([item.payload for item in items], 0, on_end)
        now = self._clock()
        entries = []
        for index, (_, length, group, most_rows) in enumerate(items):
            entries.append(Entry(job, index, length, group, most_rows, now))
            job.tokens += length
        with self._lock:
            if self._closing:
                raise NotReadyError("the model is shutting down")
            self._queue.add(entries, caller)
            job.work = job.tokens
            self.work += job.work
        return job

    def wake(self) -> None:
        with self._lock:
            self._changed.notify(len(self._queue))

    def abandon(self, job: Job) -> None:
        """For a job that has failed or is no longer wanted: frees its rows now, and runs no more of them."""
        job.end()
        with self._lock:
            self.work -= job.work
            job.work = 0
            job.payloads = []
            self._changed.notify()  # a stream then drops the job's entries from the queue

    def run_here(self) -> None:
        """Runs one batch in the calling thread, for a model so quick that waking a stream would take longer."""
        with self._lock:
            batch = self._queue.take(self._limits, sys.maxsize)
            if len(self._queue):
                self._changed.notify(len(self._streams))
        if batch:
            self._run_here = self._run_here or self._make_run()
            self._run_batch(self._run_here, batch, on_stream=False)

    def close(self, timeout_s: float | None = None) -> bool:
        """Waits until every submitted row has its result, and returns whether that happened in time."""
        with self._lock:
            self._closing = True
            self._changed.notify_all()
        for stream in self._streams:
            stream.join(timeout_s)
        return not any(stream.is_alive() for stream in self._streams)

    def _stream(self, run: Run) -> None:
        while batch := self._next_batch():
            self._run_batch(run, batch, on_stream=True)
            del batch  # so that an idle stream does not keep the rows alive

    def _run_batch(self, run: Run, batch: list[Entry], on_stream: bool) -> None:
        started = self._running_since[threading.get_ident()] = self._clock()
        outcomes = self._outcomes(run, batch, started)
        self._report(batch, started)
        self._deliver(outcomes, on_stream)

    @property
    def _is_alone(self) -> bool:
        """Whether no other batch is running or waiting. Needs no lock, since a stale answer only costs speed."""
        return self._idle == len(self._streams) - 1 and not len(self._queue)

    def _report(self, batch: list[Entry], started: float) -> None:
        del self._running_since[threading.get_ident()]
        waits = [started - entry.queued_at for entry in batch]
        self._observe(BatchReport(waits, [entry.length for entry in batch], run_s := self._clock() - started))
        if self._is_traced:
            traced = BatchRun(secrets.randbits(128), started, run_s, len(batch))
            with self._lock:
                for job in {entry.job for entry in batch}:
                    job.batches += (traced,)

    def _next_batch(self) -> list[Entry]:
        with self._lock:
            while True:
                first = self._queue.next_row()
                if first is None:
                    if self._closing:
                        return []
                    self._changed.wait()
                    continue
                wait_s = first.queued_at + self._max_wait_s - self._clock()
                full = min(self._limits.max_rows, self._limits.max_tokens // first.length)
                if wait_s > 0 and len(self._queue) < full and not self._closing:
                    self._changed.wait(wait_s)
                    continue
                # Leave a share for the other idle streams, unless the config asks to wait for full batches.
                share = len(self._queue) if self._max_wait_s else math.ceil(len(self._queue) / self._idle)
                if batch := self._queue.take(self._limits, share):
                    self._idle -= 1
                    if len(self._queue):
                        self._changed.notify()
                    return batch

    def _begin(self, batch: list[Entry], started: float) -> tuple[list[Entry], list[Any]]:
        """Marks the rows that are still wanted as started, and returns them with their payloads."""
        with self._lock:
            batch = [entry for entry in batch if not entry.job.done()]
            for entry in batch:
                entry.job.started = entry.job.started or started
            return batch, [entry.job.payloads[entry.index] for entry in batch]

    def _outcomes(self, run: Run, batch: list[Entry], started: float) -> list[tuple[Entry, Any]]:
        """Runs a batch, bisecting it on failure to isolate the bad rows. At worst that takes under two runs per row."""
        batch, payloads = self._begin(batch, started)
        if not batch:
            return []
        try:
            results = run(payloads, self._is_alone)
            if len(results) != len(batch):
                raise RuntimeError(f"the model gave {len(results)} results for {len(batch)} rows")
            return list(zip(batch, results, strict=True))
        except Exception as cause:
            if len(batch) == 1:
                error = RowError(batch[0].index)
                error.__cause__ = cause
                batch[0].job.error = error
                batch[0].job.end()
                return []
        middle = len(batch) // 2
        return self._outcomes(run, batch[:middle], started) + self._outcomes(run, batch[middle:], started)

    def _deliver(self, outcomes: list[tuple[Entry, Any]], on_stream: bool) -> None:
        finished = []
        with self._lock:
            self._idle += on_stream
            for entry, result in outcomes:
                if not entry.job.payloads:  # abandoned meanwhile
                    continue
                entry.job.results[entry.index] = result
                entry.job.work -= entry.length
                self.work -= entry.length
                entry.job.remaining -= 1
                if not entry.job.remaining:
                    finished.append(entry.job)
        for job in finished:
            job.end()
