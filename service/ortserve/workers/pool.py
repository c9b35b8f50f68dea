"""Starts the workers, replaces any that ends, and drains them."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any

from ortserve.config.server import Settings
from ortserve.serving.repository import Repository
from ortserve.web.forwarding import Forwarded, Routes, answer_forwarded
from ortserve.workers.board import Board
from ortserve.workers.link import Link
from ortserve.workers.messages import TICK_S, Start
from ortserve.workers.publisher import Publisher

log = logging.getLogger(__name__)

_REPORT_S = 0.5  # that /metrics waits for a busy worker; its counts then come with the next scrape
_QUIET_TICKS, _LEAST_SILENCE_S = 10, 10
_MOST_FAILED_STARTS = 3  # in a row, while no other worker serves


class WorkerPool:
    """Takes the place of the HTTP server in the process that has the models."""

    def __init__(self, repository: Repository, routes: Routes, board: Board, worker_module: str) -> None:
        import uvloop  # which Windows lacks

        self._repository, self._routes, self._board, self._module = repository, routes, board, worker_module
        self._loop, self._links = uvloop.new_event_loop(), dict[int, Link]()
        self._publisher = Publisher(repository, self._links, board.workers, self._loop)
        self._is_ending = self._is_forced = False
        self._settings, self._tls_files = _with_tls_in_memory(repository.settings)
        repository.followers = self._publisher

    def run(self, listeners: list[socket.socket]) -> None:
        """On the main thread: on Linux, a worker is killed when the thread that started it ends."""
        (self._listener,) = listeners
        self._loop.run_until_complete(self._run())

    def handle_exit(self, number: int, frame: FrameType | None) -> None:
        self._is_forced |= self._repository.draining and number == signal.SIGINT
        self._repository.start_draining()
        self._loop.call_soon_threadsafe(self._end, number == signal.SIGTERM)  # Ctrl-C has no load balancer to wait for

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._end, False)

    async def _run(self) -> None:
        await asyncio.gather(*map(self._keep_running, range(self._board.workers)))

    def _end(self, drains: bool) -> None:
        self._is_ending = True
        self._listener.close()  # the port closes with the workers' copies
        for link in self._links.values():
            link.channel.send("exit", drains)

    async def _keep_running(self, column: int) -> None:
        failed_starts = 0
        while not self._is_ending:
            has_served = False
            try:
                has_served = await self._run_worker(column)
            except OSError as error:
                log.error("cannot start a worker: %s", error)
            failed_starts = 0 if has_served else failed_starts + 1
            if failed_starts >= _MOST_FAILED_STARTS and not any(link.state for link in self._links.values()):
                log.error("the worker processes fail to start, so the server stops; `--workers 1` runs without them")
                self._repository.broken = True
                self.stop()
            again = time.monotonic() + min(failed_starts**2, 15)
            while time.monotonic() < again and not self._is_ending:
                await asyncio.sleep(TICK_S)

    async def _run_worker(self, column: int) -> bool:
        """Until it ends. Returns whether it had started to serve."""
        ours, process = self._spawn(column)
        link = self._links[column] = Link(process.pid, self._repository, self._answer, self._publisher.sync)
        try:
            await link.connect(ours)
            for ticks in count():
                if process.poll() is not None:
                    break
                self._publisher.sync_link(link)
                link.tell_progress()
                link.silent_ticks += 1  # and not seconds, which also pass while the whole server is suspended
                if link.silent_ticks == _QUIET_TICKS:
                    self._board.clear_queues(column)
                if problem := self._problem_of(link, ticks * TICK_S):
                    log.error("ending worker %d: %s", process.pid, problem)
                    process.kill()
                await asyncio.sleep(TICK_S)
        finally:
            process.kill()
            del self._links[column]
            link.close()
            self._board.clear(column)
            self._repository.metrics.forget_worker(process.pid)
        if process.returncode or not self._is_ending:
            self._repository.metrics.worker_deaths.inc()
            self._publisher.deaths += 1
            sequel = "" if self._is_ending else ", and is being replaced"
            log.error("worker %d ended with status %d%s", process.pid, process.returncode, sequel)
        return link.state is not None

    def _problem_of(self, link: Link, age_s: float) -> str | None:
        settings = self._repository.settings
        if self._is_forced:
            return "Ctrl-C was pressed again"
        if link.silent_ticks * TICK_S > max(settings.stuck_seconds, _LEAST_SILENCE_S):
            return "it does not respond"
        if not link.state and age_s > (_LEAST_SILENCE_S if self._is_ending else settings.load_seconds):
            return "it is still loading the models' tokenizers and hooks"
        return self._publisher.problem_of(link)

    def _spawn(self, column: int) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), self._listener.fileno(), self._board.descriptor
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
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_S):
                    await asyncio.gather(*(link.fresh_report() for link in self._links.values() if link.state))
        messages = await answer_forwarded(self._routes, request)
        self._publisher.sync()  # so that a model which this answer calls ready is ready in every worker
        return messages


def _with_tls_in_memory(settings: Settings) -> tuple[Settings, list[int]]:
    """A worker that starts later gets the same certificate, whatever has become of its files."""
    descriptors = {}
    for key in ("ssl_certfile", "ssl_keyfile"):
        if file := getattr(settings, key):
            descriptors[key] = os.memfd_create(key)
            os.write(descriptors[key], file.read_bytes())
    paths = {key: Path(f"/proc/self/fd/{descriptor}") for key, descriptor in descriptors.items()}
    return settings.model_copy(update=paths), list(descriptors.values())
