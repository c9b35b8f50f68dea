"""A worker's end of its link to the server. It keeps the worker's routes like the server's."""

import asyncio
import os
import socket
import tempfile
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ortserve.callers import ByKey, Callers
from ortserve.config.server import Settings
from ortserve.errors import NotReadyError, message_of
from ortserve.executor.devices import DeviceWatch
from ortserve.executor.executor import Executor
from ortserve.executor.running_ratio import RunningRatio
from ortserve.loading.version import Version, version_id
from ortserve.models.background import BackgroundTasks
from ortserve.models.routes import Routes
from ortserve.pipeline.chain import ChainPipeline
from ortserve.pipeline.memory import MemoryBudget
from ortserve.pipeline.pipeline import Pipeline
from ortserve.pipeline.threads import in_own_thread
from ortserve.runtime.memory import release_unused_memory
from ortserve.tasks import load_task
from ortserve.tasks.chain import Chain
from ortserve.tasks.common.base import Task
from ortserve.telemetry.metrics import Metrics
from ortserve.web.forwarding import Forwarded
from ortserve.workers.channel import Channel
from ortserve.workers.messages import TICK_S, PublishedRoutes, QueueCost, QueueId, Report, VersionSpec
from ortserve.workers.remote_queue import RemoteQueue
from ortserve.workers.shared_totals import SharedTotals


class ServerLink:
    """Make it on the event loop. The methods that start with `on_` are the server's calls."""

    def __init__(
        self,
        settings: Settings,
        memory: MemoryBudget,
        metrics: Metrics,
        totals: SharedTotals,
        on_exit: Callable[[bool], None],
    ) -> None:
        self.routes = Routes()
        self.callers = Callers(settings, totals.rates())
        self.channel = Channel(self, on_lost=lambda: os._exit(1))  # the server was killed
        self._settings = settings
        self._memory = memory
        self._metrics = metrics
        self._totals = totals
        self._on_exit = on_exit
        self._opening: dict[int, asyncio.Task[None]] = {}  # by serial, as are the versions
        self._versions: dict[int, Version] = {}
        self._queues: dict[QueueId, RemoteQueue] = {}
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._tasks = BackgroundTasks()
        self._skipped = Counter[int]()
        self._questions = count()
        self._holds = Counter[str]()
        self._has_routes = asyncio.Event()

    async def connect(self, connection: socket.socket) -> None:
        """Returns once this worker can answer for every model that the server has."""
        await asyncio.get_running_loop().create_unix_connection(lambda: self.channel, sock=connection)
        self._tick()
        await self._has_routes.wait()

    async def ask(self, request: Forwarded) -> Any:
        return await self._answer_to("request", next(self._questions), request)

    def hold(self, model: str) -> None:
        self._holds[model] += 1
        if self._holds[model] == 1:
            self.channel.send("hold", model)

    def release(self, model: str) -> None:
        self._holds[model] -= 1
        if not self._holds[model]:
            del self._holds[model]
            self.channel.send("release", model)

    @asynccontextmanager
    async def loaded(self, models: Sequence[str], needed_by: str) -> AsyncIterator[None]:
        number = next(self._questions)
        try:
            if refusal := await self._answer_to("load", number, models, needed_by):
                raise NotReadyError(refusal)
            yield
        finally:
            self.channel.send("end_load", number)

    def on_callers(self, callers: ByKey) -> None:
        self.callers.from_file = callers

    def on_answer(self, number: int, messages: Any) -> None:
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(messages)

    def on_open(self, serial: int, spec: VersionSpec) -> None:
        self._opening[serial] = self._tasks.start(self._open(serial, spec))

    def on_close(self, serial: int) -> None:
        """The routes no longer lead to it."""
        self._opening.pop(serial).cancel()
        self._tasks.start(self._close(serial))

    def on_routes(self, changed: PublishedRoutes, removed: set[str]) -> None:
        send = partial(self.channel.send, "sample")
        models = {
            name: replace(
                state,
                versions={key: self._versions[serial] for key, serial in serials.items()},
                shadows=tuple(replace(each, send=send, count_skipped=self._skipped.update) for each in shadows),
            )
            for name, (state, serials, shadows) in changed.items()
        }
        self.routes = Routes({name: x for name, x in self.routes.models.items() if name not in removed} | models)
        self._has_routes.set()

    def on_cost(self, queue: QueueId, cost: QueueCost) -> None:
        if queue in self._queues:
            self._queues[queue].note_cost(cost)

    def on_progress(self, queue: QueueId, number: int, work: int) -> None:
        if queue in self._queues:
            self._queues[queue].note_progress(number, work)

    def on_results(self, queue: QueueId, number: int, *outcome: Any) -> None:
        if queue in self._queues:
            self._queues[queue].note_results(number, *outcome)

    def on_failure(self, queue: QueueId, number: int, index: int, cause: Exception) -> None:
        if queue in self._queues:
            self._queues[queue].note_failure(number, index, cause)

    def on_report(self, token: int | None = None) -> None:
        seconds = defaultdict[str, float](float)
        for version in self._versions.values():
            version.pipeline.admission.publish()
            seconds[version.id.model] += version.pipeline.admission.queued_seconds
        backlog = dict(self._memory.by_model.copy()), seconds
        report = Report(
            self._metrics.histograms.take(), self._metrics.usage.take(), backlog, self.routes.fault, dict(self._skipped)
        )
        self._skipped.clear()
        self.channel.send("report", report, token)

    def on_exit(self, drains: bool) -> None:
        self._on_exit(drains)

    async def _answer_to(self, question: str, number: int, *arguments: Any) -> Any:
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self.channel.send(question, number, *arguments)
        try:
            return await answer
        finally:
            del self._answers[number]

    async def _open(self, serial: int, spec: VersionSpec) -> None:
        try:
            task = await in_own_thread(self._load_task, spec)
        except Exception as error:
            self.channel.send("opened", serial, message_of(error))
            return
        queues = {
            graph: RemoteQueue(self.channel, (serial, graph), spec.plans[graph].limits, *facts)
            for graph, facts in spec.queues.items()
        }
        self._queues |= {(serial, graph): queue for graph, queue in queues.items()}
        identity = version_id(spec.entry, spec.built)
        executor = Executor(queues, spec.plans, DeviceWatch(), RunningRatio(0))
        totals = self._totals.work(spec.slot)
        pipeline = (
            ChainPipeline(identity, task, self._settings, totals[0])
            if isinstance(task, Chain)
            else Pipeline(identity, task, executor, self._settings, self._metrics.encoding_observer(identity), totals)
        )
        self._versions[serial] = Version(identity, spec.entry, spec.built, pipeline, serial=serial)
        self.channel.send("opened", serial, None)

    async def _close(self, serial: int) -> None:
        if version := self._versions.get(serial):
            await version.pipeline.leases.until_unused()
            version.pipeline.admission.publish()
            version.pipeline.close(0)
            del self._versions[serial]
            for graph in version.executor.queues:
                del self._queues[serial, graph]
        del version
        self.channel.send("closed", serial)
        await in_own_thread(release_unused_memory)

    def _load_task(self, spec: VersionSpec) -> Task[Any]:
        bundle = spec.built.bundle
        with suppress(OSError):
            if all((bundle.folder / name).read_bytes() == content for name, content in spec.files.items()):
                return load_task(bundle.manifest, bundle.folder, self._settings, spec.sends_bytes, spec.own_folder)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in spec.files.items():
                Path(folder, name).write_bytes(content)
            return load_task(bundle.manifest, Path(folder), self._settings, spec.sends_bytes, spec.own_folder)

    def _tick(self) -> None:
        asyncio.get_running_loop().call_later(TICK_S, self._tick)
        self.on_report()
