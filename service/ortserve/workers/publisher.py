"""Keeps every worker's models in step with the server's."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

from ortserve.errors import SourceError
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob
from ortserve.serving.repository import Followers, Repository
from ortserve.workers.board import MOST_DEPLOYMENTS
from ortserve.workers.link import Link, cost_of
from ortserve.workers.messages import Blueprint, ModelState, ServerState, ShadowState

_POLL_S = 0.01
_MOST_DEATHS = 3  # of workers, while they open one deployment
_GRAPH_FILES = (".onnx", ".data", ".npz")


class _Published(NamedTuple):
    key: int
    blueprint: Blueprint


class Publisher(Followers):
    """The methods that it adds to `Followers` are for the event loop."""

    def __init__(
        self, repository: Repository, links: dict[int, Link], workers: int, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._repository, self._links, self._workers, self._loop = repository, links, workers, loop
        self._published: dict[Deployment, _Published] = {}
        self._introduced: set[Deployment] = set()
        self._lock, self.deaths = threading.Lock(), 0

    @contextmanager
    def introducing(self, deployment: Deployment, job: LoadJob) -> Iterator[None]:
        """Enters once every worker has opened the deployment, and leaves once they have been told what became of it."""
        blueprint = _blueprint(deployment)
        if deployment.manifest.hooks and self._repository.settings.workers == "auto":
            deployment.worker_warnings = ["each worker has its own copy of hooks.py; `--workers 1` keeps one"]
        with self._lock:
            taken = {each.key for each in self._published.values()}
            taken.update(key for link in list(self._links.values()) for key in list(link.held))
            if (key := next(each for each in count() if each not in taken)) >= MOST_DEPLOYMENTS:
                raise SourceError(f"a server with workers holds at most {MOST_DEPLOYMENTS} models")
            self._published[deployment] = _Published(key, blueprint)
            self._introduced.add(deployment)
        try:
            self.note_change()
            self._wait_until_opened(key, job)
            yield
        finally:
            with self._lock:
                self._introduced.discard(deployment)
            with suppress(TimeoutError):  # the event loop has stopped
                asyncio.run_coroutine_threadsafe(self._sync_now(), self._loop).result(1)

    def note_change(self) -> None:
        self._loop.call_soon_threadsafe(self.sync)

    def faults(self) -> list[str | None]:
        return [link.fault for link in list(self._links.values())]

    def sync(self) -> None:
        self.sync_link(*self._links.values())

    def sync_link(self, *links: Link) -> None:
        with self._lock:
            state = self._state()
            for link in links:
                for deployment, (key, blueprint) in self._published.items():
                    if key not in link.held:
                        link.open(key, deployment, blueprint)
                # Only a worker that has just started can lack one.
                if all(link.opened.get(key, "") is None for key in _serving_keys(state)):
                    link.tell(state)
                for key in [key for key, problem in link.opened.items() if problem and key not in state.keys]:
                    link.on_released(key)

    def problem_of(self, link: Link) -> str | None:
        """Why a worker cannot answer for a model that is being served."""
        serving = self._repository.all_deployments()
        return next((problem for key, problem in link.opened.items() if problem and link.held[key] in serving), None)

    async def _sync_now(self) -> None:
        self.sync()
        for link in self._links.values():
            link.channel.flush()

    def _state(self) -> ServerState:
        models, wanted = {}, set(self._introduced)
        for name, model in self._repository.models.items():
            routing = model.routing
            wanted.update(routing.deployments.values())
            versions = {
                version: (self._published[each].key, each.pipeline.device.failure)
                for version, each in routing.deployments.items()
            }
            shadows = [
                ShadowState(x.number, x.share, x.follows, x.has_room) for x in self._repository.shadows.of(model)
            ]
            models[name] = ModelState(model.entry, model.stage, versions, routing.traffic, shadows)
        self._published = {each: published for each, published in self._published.items() if each in wanted}
        keys = frozenset(each.key for each in self._published.values())
        return ServerState(models, frozenset(self._repository.first_loads), keys)

    def _wait_until_opened(self, key: int, job: LoadJob) -> None:
        deaths, give_up = self.deaths, time.monotonic() + (limit_s := self._repository.settings.load_seconds)
        while True:
            outcomes = [link.opened.get(key, "") for link in list(self._links.values())]
            if problem := next(filter(None, outcomes), None):
                raise SourceError(f"a worker cannot load it: {problem}")
            if outcomes and "" not in outcomes:
                return
            if self.deaths - deaths >= _MOST_DEATHS * self._workers:
                raise SourceError("the workers keep ending while they load it")
            if time.monotonic() > give_up:
                raise SourceError(f"a worker took longer than load_seconds ({limit_s:g}) to load it")
            job.require_wanted()
            time.sleep(_POLL_S)


def _serving_keys(state: ServerState) -> list[int]:
    return [key for model in state.models.values() for key, _ in model.versions.values()]


def _blueprint(deployment: Deployment) -> Blueprint:
    folder = deployment.built.bundle.folder
    files = {
        name: (folder / name).read_bytes() for name in deployment.manifest.files if not name.endswith(_GRAPH_FILES)
    }
    queues = {graph: (queue.sizes, queue.limits, cost_of(queue)) for graph, queue in deployment.queues.items()}
    return Blueprint(deployment.entry, deployment.built, files, deployment.task.sends_bytes, queues)
