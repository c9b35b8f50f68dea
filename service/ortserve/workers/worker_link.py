"""The server's end of its link to one worker: it queues the worker's rows, and sends their outputs back."""

import asyncio
import pickle
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any

from ortserve.batching.batcher import BatchRun, Job
from ortserve.callers import ByKey
from ortserve.errors import NotReadyError, RequestError
from ortserve.executor.queue import Queue
from ortserve.loading.version import Version
from ortserve.models.background import BackgroundTasks
from ortserve.models.shadow import SampleSink
from ortserve.pipeline.call import VersionId
from ortserve.service import Service
from ortserve.telemetry.failures import log_failure
from ortserve.web.forwarding import Forwarded
from ortserve.workers.channel import Channel, PackedRow, packed, unpacked
from ortserve.workers.messages import PublishedRoutes, QueueCost, QueueId, Report, VersionSpec, cost_of


class WorkerLink:
    """Use it from the event loop. The methods that start with `on_` are the worker's calls."""

    def __init__(
        self, pid: int, service: Service, answer: Callable[[Forwarded], Awaitable[Any]], on_change: Callable[[], None]
    ) -> None:
        self.channel = Channel(self, on_lost=self._abandon_all)
        self.held: dict[int, Version] = {}  # by serial, from the call to open it until the worker has closed it
        self.opened: dict[int, str | None] = {}  # by serial, why that failed
        self.routes: PublishedRoutes | None = None  # as it was last told
        self.confirmed: PublishedRoutes | None = None  # the latest that it is known to have read
        self.fault: str | None = None
        self.silent_ticks = 0
        self._pid = pid
        self._service = service
        self._answer = answer
        self._on_change = on_change
        self._callers: ByKey | None = None
        self._held: set[str] = set()  # on-demand models
        self._closing: set[int] = set()
        self._jobs: dict[int, tuple[QueueId, Queue, Job]] = {}
        self._costs: dict[QueueId, QueueCost] = {}
        self._awaited_reports: dict[int, asyncio.Future[None]] = {}
        self._loads: dict[int, asyncio.Task[None]] = {}
        self._tasks = BackgroundTasks()

    async def connect(self, connection: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self.channel, sock=connection)

    def open(self, version: Version, spec: VersionSpec) -> None:
        if version.serial not in self.held:
            self.held[version.serial] = version
            self.channel.send("open", version.serial, spec)

    def close_all_but(self, wanted: Collection[Version]) -> None:
        for serial, version in self.held.items():
            if version not in wanted and serial not in self._closing:
                self._closing.add(serial)
                self.channel.send("close", serial)

    def tell(self, routes: PublishedRoutes) -> None:
        if routes is not self.routes:
            told, self.routes = self.routes or {}, routes
            changed = {name: each for name, each in routes.items() if each is not told.get(name)}
            self.channel.send("routes", changed, told.keys() - routes.keys())

    def tell_callers(self, callers: ByKey) -> None:
        if callers is not self._callers:
            self._callers = callers
            self.channel.send("callers", callers)

    def tell_progress(self) -> None:
        """So that the worker knows how long the rows that it has accepted will take."""
        for serial in self.opened:
            for graph, queue in self.held[serial].executor.queues.items():
                if self._costs.get((serial, graph)) != (cost := cost_of(queue)):
                    self._costs[serial, graph] = cost
                    self.channel.send("cost", (serial, graph), cost)
        for number, (queue_id, _, job) in self._jobs.copy().items():
            if job.work < job.tokens:
                self.channel.send("progress", queue_id, number, job.work)

    async def fresh_report(self) -> None:
        told = self.routes
        report = asyncio.get_running_loop().create_future()
        self._awaited_reports[id(report)] = report
        self.channel.send("report", id(report))
        try:
            await report
            self.confirmed = told
        finally:
            del self._awaited_reports[id(report)]

    def close(self) -> None:
        """For a worker that has ended."""
        self.channel.close()
        self._abandon_all()
        for model in self._held.copy():
            self.on_release(model)
        for number in self._loads.copy():
            self.on_end_load(number)

    def on_hold(self, model: str) -> None:
        self._held.add(model)
        self._service.demand.hold(model)

    def on_release(self, model: str) -> None:
        self._held.remove(model)
        self._service.demand.release(model)

    def on_load(self, number: int, models: Sequence[str], needed_by: str) -> None:
        """The models are held until `on_end_load`, by when the worker has taken its own holds."""

        async def load() -> None:
            try:
                async with self._service.demand.loaded(models, needed_by):
                    self._on_change()  # so that the new routes arrive before the answer
                    self.channel.send("answer", number, None)
                    await asyncio.Event().wait()
            except NotReadyError as error:
                self.channel.send("answer", number, str(error))

        self._loads[number] = asyncio.create_task(load())

    def on_end_load(self, number: int) -> None:
        self._loads.pop(number).cancel()

    def on_submit(self, queue_id: QueueId, number: int, rows: list[PackedRow], caller: str) -> None:
        queue = self.held[queue_id[0]].executor.queues[queue_id[1]]
        job = queue.submit(
            list(map(unpacked, rows)), partial(self._send_outcome, queue_id, queue, number), caller=caller
        )
        self._jobs[number] = queue_id, queue, job
        queue.start()
        if job.done():  # a stream ended it before it was listed
            self._jobs.pop(number, None)

    def on_abandon(self, number: int) -> None:
        if waiting := self._jobs.pop(number, None):
            _, queue, job = waiting
            job.on_end = None
            queue.abandon(job)

    def on_sample(self, number: int, pickled: bytes) -> None:
        if not (shadow := self._shadow(number)):
            return
        try:
            sample = pickle.loads(pickled) if shadow.has_room else None
        except Exception:  # it holds an object of a class from hooks.py
            sample = None
        if sample:
            shadow.add(sample)
        else:
            shadow.note_skipped(1)

    def on_batch(self, identity: VersionId, batch: BatchRun) -> None:
        if tracer := self._service.tracer:
            tracer.export_batch(identity, batch)

    def on_opened(self, serial: int, problem: str | None) -> None:
        self.opened[serial] = problem
        self._on_change()

    def on_closed(self, serial: int) -> None:
        self._closing.remove(serial)
        self.opened.pop(serial, None)
        for graph in self.held.pop(serial).executor.queues:
            self._costs.pop((serial, graph), None)
        self._on_change()

    def on_report(self, report: Report, token: int | None) -> None:
        self.fault = report.fault
        self.silent_ticks = 0
        metrics = self._service.metrics
        names = {"", *self._service.routes().models}  # a model that was removed must not come back in the metrics
        metrics.histograms.merge({series: each for series, each in report.histograms.items() if series[1] in names})
        metrics.usage.counts.update(report.usage)
        metrics.workers[self._pid] = report.backlog
        for number, requests in report.skipped.items():
            if shadow := self._shadow(number):
                shadow.note_skipped(requests)
        if token and (awaited := self._awaited_reports.get(token)) and not awaited.done():
            awaited.set_result(None)

    def on_request(self, number: int, request: Forwarded) -> None:
        async def answer() -> None:
            self.channel.send("answer", number, await self._answer(request))

        self._tasks.start(answer())

    def _shadow(self, number: int) -> SampleSink | None:
        shadows = (each for model in self._service.routes().models.values() for each in model.shadows)
        return next((each for each in shadows if each.number == number), None)

    def _abandon_all(self) -> None:
        for number in self._jobs.copy():
            self.on_abandon(number)

    def _send_outcome(self, queue_id: QueueId, queue: Queue, number: int, job: Job) -> None:
        """From any thread."""
        self._jobs.pop(number, None)
        if not job.error:
            self.channel.send("results", queue_id, number, job.started, job.batches, list(map(packed, job.results)))
            return
        queue.abandon(job)
        cause = job.error.__cause__ or job.error
        if not isinstance(cause, RequestError):  # it may not survive pickling, and its traceback would not
            log_failure(cause)
            cause = RuntimeError(f"the model's run raised {type(cause).__name__}")
        self.channel.send("failure", queue_id, number, job.error.index, cause)
