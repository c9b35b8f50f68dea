"""Starts a server on loopback, and measures its start time and memory."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

_START_LIMIT_S = 600


@dataclass
class Running:
    port: int
    start_s: float
    process: psutil.Process

    def memory_mb(self) -> float:
        """Proportional set size, so that pages shared between a server's processes count once."""
        return sum(process.memory_full_info().pss for process in _family(self.process)) / 2**20

    def pause(self) -> None:
        """Some servers poll while idle, which would cost the one being measured."""
        for process in _family(self.process):
            process.suspend()

    def resume(self) -> None:
        for process in _family(self.process):
            process.resume()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command: Callable[[int], list], first_request: bytes, env: dict | None = None) -> Iterator[Running]:
    """The start time runs until `first_request` is answered."""
    port = free_port()
    arguments = list(map(str, command(port)))
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = psutil.Popen(
            arguments, env=os.environ | (env or {}), cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            while not _answers(port, first_request):
                if process.poll() is not None or time.perf_counter() - started > _START_LIMIT_S:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(arguments)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield Running(port, time.perf_counter() - started, process)
        finally:
            _stop(process)


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _answers(port: int, request: bytes) -> bool:
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            connection.sendall(request)
            return connection.recv(4096)[9:12] == b"200"
    except OSError:
        return False


def _stop(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        family = _family(process)
        for member in family:
            member.resume()
        process.terminate()
        for survivor in psutil.wait_procs(family, timeout=2)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()
