"""A worker's end of the link: it keeps the worker's repository like the server's."""

import asyncio
import os
import socket
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ortserve.errors import message_of
from ortserve.runtime.memory import release_unused_memory
from ortserve.serving.deployment import Deployment
from ortserve.serving.device_watch import DeviceWatch
from ortserve.serving.metrics import Backlog
from ortserve.serving.repository import Repository
from ortserve.serving.routing import Routing
from ortserve.serving.served_model import ServedModel
from ortserve.tasks import load_task
from ortserve.tasks.common.base import Task
from ortserve.web.forwarding import Forwarded
from ortserve.workers.board import Board
from ortserve.workers.channel import Channel
from ortserve.workers.messages import TICK_S, Blueprint, QueueCost, QueueId, Report, ServerState
from ortserve.workers.remote_queue import RemoteQueue
from ortserve.workers.remote_shadow import RemoteShadow


class Mirror:
    """The methods that start with `on_` are the server's calls."""

    def __init__(self, repository: Repository, board: Board) -> None:
        self._repository, self._board, self._settings = repository, board, repository.settings
        self._deployments: dict[int, Deployment] = {}
        self._queues: dict[QueueId, RemoteQueue] = {}
        self._wanted: frozenset[int] = frozenset()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._skipped = Counter[int]()
        self._questions, self._has_state = count(), asyncio.Event()

    async def connect(self, connection: socket.socket, on_exit: Callable[[bool], None]) -> None:
        """Returns once this worker can answer for every model that the server has."""
        self._loop, self._on_exit = asyncio.get_running_loop(), on_exit
        self._channel = Channel(self, on_lost=lambda: os._exit(1))  # the server was killed
        await self._loop.create_unix_connection(lambda: self._channel, sock=connection)
        if tracer := self._repository.tracer:  # a batch may hold the rows of several workers, and has one span
            tracer.on_batch = partial(self._channel.send, "batch")
        self._tick()
        await self._has_state.wait()

    async def ask(self, request: Forwarded) -> Any:
        answer = self._answers[number := next(self._questions)] = self._loop.create_future()
        self._channel.send("request", number, request)
        try:
            return await answer
        finally:
            del self._answers[number]

    def on_answer(self, number: int, messages: Any) -> None:
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(messages)

    def on_open(self, key: int, blueprint: Blueprint) -> None:
        def load() -> None:
            try:
                self._loop.call_soon_threadsafe(self._add, key, blueprint, self._load_task(blueprint))
            except BaseException as error:  # also a hooks.py that calls sys.exit
                self._channel.send("opened", key, message_of(error))

        self._wanted |= {key}
        threading.Thread(target=load, name="load", daemon=True).start()

    def on_state(self, state: ServerState) -> None:
        models = {}
        for name, (entry, stage, versions, traffic, shadows) in state.models.items():
            for key, device_failure in versions.values():
                self._deployments[key].pipeline.device.failure = device_failure
            routing = Routing({version: self._deployments[key] for version, (key, _) in versions.items()}, traffic)
            listeners = [RemoteShadow(*each, self._channel, self._skipped) for each in shadows]
            models[name] = ServedModel(entry, routing, stage=stage, shadows=listeners)
        self._repository.models, self._repository.first_loads = models, set(state.first_loads)
        self._wanted = state.keys
        self._has_state.set()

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
        repository, seconds = self._repository, defaultdict[str, float](float)
        for deployment in self._deployments.values():
            deployment.pipeline.admission.publish()
        for deployment in repository.all_deployments():
            seconds[deployment.id.model] += deployment.pipeline.admission.queued_seconds
        backlog = Backlog(dict(repository.memory.by_model.copy()), seconds)
        report = Report(repository.metrics.tallies.take(), backlog, repository.fault, dict(self._skipped))
        self._skipped.clear()
        self._channel.send("report", report, token)

    def on_exit(self, drains: bool) -> None:
        self._on_exit(drains)

    def _load_task(self, blueprint: Blueprint) -> Task[Any]:
        bundle = blueprint.built.bundle
        with suppress(OSError):
            if all((bundle.folder / name).read_bytes() == content for name, content in blueprint.files.items()):
                return load_task(bundle.manifest, bundle.folder, self._settings, blueprint.sends_bytes)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in blueprint.files.items():
                Path(folder, name).write_bytes(content)
            return load_task(bundle.manifest, Path(folder), self._settings, blueprint.sends_bytes)

    def _add(self, key: int, blueprint: Blueprint, task: Task[Any]) -> None:
        queues = {
            graph: RemoteQueue(self._channel, (key, graph), task.interface.graphs[graph], *facts)
            for graph, facts in blueprint.queues.items()
        }
        self._queues |= {(key, graph): queue for graph, queue in queues.items()}
        metrics, shares = self._repository.metrics, self._board.queue(key)
        self._deployments[key] = Deployment(
            blueprint.entry, blueprint.built, task, queues, DeviceWatch(), self._settings, metrics, shares
        )
        self._channel.send("opened", key, None)

    def _tick(self) -> None:
        self._loop.call_later(TICK_S, self._tick)
        self.on_report()
        if unused := [key for key, each in self._deployments.items() if key not in self._wanted and not each.users]:
            for key in unused:
                self._release(key)
            threading.Thread(target=release_unused_memory, daemon=True).start()

    def _release(self, key: int) -> None:
        deployment = self._deployments.pop(key)
        deployment.pipeline.close(0)
        for graph in deployment.queues:
            del self._queues[key, graph]
        self._channel.send("released", key)
