"""Starts the workers, replaces any that ends, and drains them."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any

from ortserve.config.server import Settings
from ortserve.models.registry import Registry
from ortserve.service import Service
from ortserve.web.forwarding import AsgiApp, Forwarded, answer_forwarded
from ortserve.workers.messages import TICK_S, Start
from ortserve.workers.publisher import Publisher
from ortserve.workers.worker_link import WorkerLink

log = logging.getLogger(__name__)

_REPORT_S = 0.5  # that an answer waits for a busy worker. Its counts then come with the next scrape
_QUIET_TICKS = 10
_LEAST_SILENCE_S = 10
_MOST_FAILED_STARTS = 3  # in a row, while no other worker serves


class WorkerPool:
    """Takes the place of the HTTP server in the process that has the models. Make it on the event loop."""

    def __init__(
        self, service: Service, registry: Registry, publisher: Publisher, other_routes: AsgiApp, worker_module: str
    ) -> None:
        self.has_failed = False
        self._service = service
        self._registry = registry
        self._publisher = publisher
        self._links = publisher.links
        self._totals = publisher.totals
        self._other_routes = other_routes
        self._module = worker_module
        self._loop = asyncio.get_running_loop()
        self._ending: asyncio.Future[None] = self._loop.create_future()
        self._is_forced = False
        self._settings, self._tls_files = _with_tls_in_memory(service.settings)

    async def serve(self, listeners: list[socket.socket]) -> None:
        """On the main thread: on Linux, a worker is killed when the thread that started it ends."""
        (listener,) = listeners
        self._ending.add_done_callback(lambda _: listener.close())  # the port closes with the workers' copies
        await asyncio.gather(*(self._keep_running(column, listener) for column in range(self._totals.workers)))

    def handle_exit(self, number: int, frame: FrameType | None) -> None:
        self._is_forced |= self._ending.done() and number == signal.SIGINT
        with suppress(RuntimeError):  # the event loop has closed
            # Ctrl-C has no load balancer to wait for.
            self._loop.call_soon_threadsafe(self._end, number == signal.SIGTERM)

    def stop(self) -> None:
        self._end(drains=False)

    def _end(self, drains: bool) -> None:
        self._registry.start_draining()
        if not self._ending.done():
            self._ending.set_result(None)
        for link in self._links.values():
            link.channel.send("exit", drains)

    async def _keep_running(self, column: int, listener: socket.socket) -> None:
        failed_starts = 0
        while not self._ending.done():
            has_served = False
            try:
                has_served = await self._run_worker(column, listener)
            except OSError as error:
                log.error("cannot start a worker: %s", error)
            failed_starts = 0 if has_served else failed_starts + 1
            if failed_starts >= _MOST_FAILED_STARTS and not self._serving_links():
                log.error("the worker processes fail to start, so the server stops; `--workers 1` runs without them")
                self.has_failed = True
                self.stop()
            await asyncio.wait([self._ending], timeout=min(failed_starts**2, 15))

    async def _run_worker(self, column: int, listener: socket.socket) -> bool:
        """Until it ends. Returns whether it had started to serve."""
        ours, process = self._spawn(column, listener)
        link = self._links[column] = WorkerLink(process.pid, self._service, self._answer, self._publisher.sync)
        try:
            await link.connect(ours)
            for ticks in count():
                if process.poll() is not None:
                    break
                self._publisher.sync()
                self._registry.note_worker_fault(next(filter(None, (x.fault for x in self._links.values())), None))
                link.tell_progress()
                link.silent_ticks += 1  # and not seconds, which also pass while the whole server is suspended
                if link.silent_ticks == _QUIET_TICKS:
                    self._totals.clear_work(column)
                if problem := self._problem_of(link, ticks * TICK_S):
                    log.error("ending worker %d: %s", process.pid, problem)
                    process.kill()
                await asyncio.sleep(TICK_S)
        finally:
            process.kill()
            self._publisher.forget(column)
            self._service.metrics.workers.pop(process.pid, None)
        if process.returncode or not self._ending.done():
            self._service.metrics.worker_deaths.inc()
            sequel = "" if self._ending.done() else ", and is being replaced"
            log.error("worker %d ended with status %d%s", process.pid, process.returncode, sequel)
        return link.routes is not None

    def _serving_links(self) -> list[WorkerLink]:
        return [link for link in self._links.values() if link.routes is not None]

    def _problem_of(self, link: WorkerLink, age_s: float) -> str | None:
        settings = self._settings
        if self._is_forced:
            return "Ctrl-C was pressed again"
        if link.silent_ticks * TICK_S > max(settings.stuck_seconds, _LEAST_SILENCE_S):
            return "it does not respond"
        if link.routes is None and age_s > (_LEAST_SILENCE_S if self._ending.done() else settings.load_seconds):
            return "it is still loading the models' tokenizers and hooks"
        return self._publisher.problem_of(link)

    def _spawn(self, column: int, listener: socket.socket) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), listener.fileno(), self._totals.descriptor
            # -P: files in the working directory must not shadow libraries. Ctrl-C is for the server to pass on.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module],
                stdin=subprocess.PIPE,
                pass_fds=(*descriptors, *self._tls_files),
                start_new_session=True,
            )
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            pickle.dump(Start(self._settings, column, *descriptors), process.stdin)
        return ours, process

    async def _answer(self, request: Forwarded) -> Any:
        if request.scope["path"].rstrip("/").endswith(("/metrics", "/stats")):
            await _hear_from(self._serving_links())
        messages = await answer_forwarded(self._other_routes, request)
        self._publisher.sync()  # so that a model which this answer calls ready is ready in every worker
        behind = [link for link in self._serving_links() if link.confirmed is not link.routes]
        await _hear_from([link for link in behind if link.silent_ticks < _QUIET_TICKS])
        return messages


async def _hear_from(links: list[WorkerLink]) -> None:
    """A worker that answers has read all that it was told before."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_REPORT_S):
            await asyncio.gather(*(link.fresh_report() for link in links))


def _with_tls_in_memory(settings: Settings) -> tuple[Settings, list[int]]:
    """A worker that starts later gets the same certificate, whatever has become of its files."""
    descriptors = {}
    for key in ("ssl_certfile", "ssl_keyfile"):
        if file := getattr(settings, key):
            descriptors[key] = os.memfd_create(key)
            os.write(descriptors[key], file.read_bytes())
    paths = {key: Path(f"/proc/self/fd/{descriptor}") for key, descriptor in descriptors.items()}
    return settings.model_copy(update=paths), list(descriptors.values())
