"""The server's end of the link to one worker: it queues the worker's rows, and sends their outputs back."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from ortserve.batching.batcher import BatchRun, Job
from ortserve.errors import RequestError
from ortserve.serving.calls import DeploymentId
from ortserve.serving.deployment import Deployment
from ortserve.serving.graph_queue import Queue
from ortserve.serving.repository import Repository
from ortserve.serving.service import log_failure
from ortserve.serving.shadow import Sample
from ortserve.web.forwarding import Forwarded
from ortserve.workers.channel import Channel, PackedRow, packed, unpacked
from ortserve.workers.messages import Blueprint, QueueCost, QueueId, Report, ServerState


def cost_of(queue: Queue) -> QueueCost:
    return QueueCost(queue.token_seconds, queue.row_seconds, queue.streams)


class Link:
    """Use it from the event loop. The methods that start with `on_` are the worker's calls."""

    def __init__(
        self,
        pid: int,
        repository: Repository,
        answer: Callable[[Forwarded], Awaitable[Any]],
        on_change: Callable[[], None],
    ) -> None:
        self._pid, self._repository, self._answer, self._on_change = pid, repository, answer, on_change
        self.channel = Channel(self, on_lost=self._abandon_all)
        self.held: dict[int, Deployment] = {}  # by key, from the call to open it until the worker has released it
        self.opened: dict[int, str | None] = {}  # by key, why that failed
        self.state: ServerState | None = None  # as the worker knows it
        self.fault: str | None = None
        self.silent_ticks = 0
        self._jobs: dict[int, tuple[QueueId, Queue, Job]] = {}
        self._costs: dict[QueueId, QueueCost] = {}
        self._awaited_reports: dict[int, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def connect(self, connection: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self.channel, sock=connection)

    def open(self, key: int, deployment: Deployment, blueprint: Blueprint) -> None:
        self.held[key] = deployment
        deployment.users += 1
        self.channel.send("open", key, blueprint)

    def tell(self, state: ServerState) -> None:
        if state != self.state:
            self.state = state
            self.channel.send("state", state)

    def tell_progress(self) -> None:
        """So that the worker knows how long the rows that it has accepted will take."""
        for key, deployment in self.held.items():
            for graph, queue in deployment.queues.items():
                if key in self.opened and self._costs.get((key, graph)) != (cost := cost_of(queue)):
                    self._costs[key, graph] = cost
                    self.channel.send("cost", (key, graph), cost)
        for number, (queue_id, _, job) in self._jobs.copy().items():
            if job.work < job.tokens:
                self.channel.send("progress", queue_id, number, job.work)

    async def fresh_report(self) -> None:
        report = asyncio.get_running_loop().create_future()
        self._awaited_reports[id(report)] = report
        self.channel.send("report", id(report))
        try:
            await report
        finally:
            del self._awaited_reports[id(report)]

    def close(self) -> None:
        """For a worker that has ended."""
        self.channel.close()
        self._abandon_all()
        for key in list(self.held):
            self.on_released(key)

    def on_submit(self, queue_id: QueueId, number: int, rows: list[PackedRow]) -> None:
        queue = self.held[queue_id[0]].queues[queue_id[1]]
        job = queue.submit(list(map(unpacked, rows)))
        self._jobs[number] = queue_id, queue, job
        job.on_end = lambda _: self._send_outcome(number)
        if job.done():  # a stream may have ended it before it could see `on_end`
            self._send_outcome(number)

    def on_abandon(self, number: int) -> None:
        if waiting := self._jobs.pop(number, None):
            waiting[1].abandon(waiting[2])

    def on_sample(self, number: int, sample: Sample) -> None:
        if (shadow := self._repository.shadows.by_number.get(number)) and shadow.accepts(sample.size_bytes):
            shadow.add(sample)

    def on_batch(self, identity: DeploymentId, batch: BatchRun) -> None:
        if tracer := self._repository.tracer:
            tracer.export_batch(identity, batch)

    def on_opened(self, key: int, problem: str | None) -> None:
        self.opened[key] = problem
        self._on_change()

    def on_released(self, key: int) -> None:
        deployment = self.held.pop(key)
        self.opened.pop(key, None)
        for graph in deployment.queues:
            self._costs.pop((key, graph), None)
        deployment.users -= 1

    def on_report(self, report: Report, token: int | None) -> None:
        self.fault, self.silent_ticks = report.fault, 0
        names = {"", *self._repository.models}  # a model that was removed must not come back in the metrics
        tallies = {series: tally for series, tally in report.tallies.items() if series[1] in names}
        self._repository.metrics.merge(self._pid, tallies, report.backlog)
        for number, requests in report.skipped.items():
            if shadow := self._repository.shadows.by_number.get(number):
                shadow.note_skipped(requests)
        if token and (awaited := self._awaited_reports.get(token)) and not awaited.done():
            awaited.set_result(None)

    def on_request(self, number: int, request: Forwarded) -> None:
        async def answer() -> None:
            self.channel.send("answer", number, await self._answer(request))

        self._tasks.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._tasks.discard)

    def _abandon_all(self) -> None:
        for number in self._jobs.copy():
            self.on_abandon(number)

    def _send_outcome(self, number: int) -> None:
        """From any thread."""
        if not (waiting := self._jobs.pop(number, None)):
            return
        queue_id, queue, job = waiting
        if not job.error:
            self.channel.send("results", queue_id, number, job.started, job.batches, list(map(packed, job.results)))
            return
        queue.abandon(job)
        cause = job.error.__cause__ or job.error
        if not isinstance(cause, RequestError):  # it may not survive pickling, and its traceback would not
            log_failure(cause)
            cause = RuntimeError(f"the model's run raised {type(cause).__name__}")
        self.channel.send("failure", queue_id, number, job.error.index, cause)
