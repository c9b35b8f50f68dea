"""In a worker, a queue that is really in the server's own process."""

import threading
from collections.abc import Callable, Sequence
from itertools import count

from ortserve.batching.batcher import BatchRun, Job, RowError
from ortserve.batching.queue import Limits
from ortserve.executor.row_sizes import RowSizes
from ortserve.runtime.session import Tensors
from ortserve.workers.channel import Channel, PackedRow, packed, unpacked
from ortserve.workers.messages import QueueCost, QueueId

_job_numbers = count()


class RemoteQueue:
    """Its `work` counts this worker's rows alone."""

    # Only the server's metrics and shadows ask for these two.
    depth = 0
    last_used = 0.0

    def __init__(
        self, channel: Channel, identity: QueueId, limits: Limits, sizes: RowSizes, streams: int, cost: QueueCost
    ) -> None:
        self.sizes = sizes.in_two_processes()
        self.limits = limits
        self.streams = streams
        self.work = 0
        self.token_seconds, self.row_length = cost
        self._counting = threading.Lock()
        self._channel = channel
        self._id = identity
        self._jobs: dict[int, Job] = {}
        self._numbers: dict[Job, int] = {}

    def submit(
        self, rows: Sequence[Tensors], on_end: Callable[[Job], object], is_spare: bool = False, caller: str = ""
    ) -> Job:
        job = Job(rows, self.sizes.tokens(rows), on_end)
        number = self._numbers[job] = next(_job_numbers)
        self._jobs[number] = job
        with self._counting:
            self.work += job.work
        self._channel.send("submit", self._id, number, list(map(packed, rows)), caller)
        return job

    def start(self) -> None:
        """The server does that."""

    def wake(self) -> None:
        """The server does that."""

    def abandon(self, job: Job) -> None:
        if (number := self._numbers.get(job)) is not None:
            self._channel.send("abandon", number)
            self._end(number)

    def fault(self, stuck_s: float) -> None:
        """The server watches its own streams."""

    def close(self, timeout_s: float | None) -> bool:
        return True

    def note_cost(self, cost: QueueCost) -> None:
        self.token_seconds, self.row_length = cost

    def note_progress(self, number: int, work: int) -> None:
        if job := self._jobs.get(number):
            self._set_work(job, work)

    def note_results(
        self, number: int, started: float, batches: tuple[BatchRun, ...], results: list[PackedRow]
    ) -> None:
        if job := self._jobs.get(number):
            job.started = started
            job.batches = batches
            job.results = list(map(unpacked, results))
            self._end(number)

    def note_failure(self, number: int, index: int, cause: Exception) -> None:
        if job := self._jobs.get(number):
            job.error = RowError(index)
            job.error.__cause__ = cause
            self._end(number)

    def _end(self, number: int) -> None:
        job = self._jobs.pop(number)
        del self._numbers[job]
        self._set_work(job, 0)
        job.end()

    def _set_work(self, job: Job, work: int) -> None:
        with self._counting:
            self.work -= job.work - work
        job.work = work
