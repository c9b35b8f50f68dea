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
        return sum(each.memory_full_info().pss for each in (self.process, *self.process.children(True))) / 2**20


@contextmanager
def running(command: Callable[[int], list[str]], first_request: bytes, env: dict[str, str]) -> Iterator[Running]:
    """The start time runs until `first_request` is answered."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen(command(port), env=os.environ | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _answers(port, first_request):
                if process.poll() is not None or time.perf_counter() - started > _START_LIMIT_S:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(command(port))} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield Running(port, time.perf_counter() - started, process)
        finally:
            _stop(process)


def _answers(port: int, request: bytes) -> bool:
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            connection.sendall(request)
            return connection.recv(4096)[9:12] == b"200"
    except OSError:
        return False


def _stop(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, timeout=5)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()
