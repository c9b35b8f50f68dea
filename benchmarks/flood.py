"""An open-loop client: requests arrive at a fixed rate, however slowly they are answered."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle

import uvloop

from benchmarks.load import exchange
from benchmarks.process import Running

_FILLING_S = 6  # until the queue is full; nothing is counted before
_PROBES = [f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode() for path in ("/health/ready", "/metrics")]


@dataclass
class Flood:
    seconds: float
    statuses: Counter = field(default_factory=Counter)
    probe_seconds: list[float] = field(default_factory=list)
    memory_mb: list[float] = field(default_factory=list)

    @property
    def per_second(self) -> float:
        return self.statuses[200] / self.seconds


def run_flood(server: Running, requests: list[bytes], per_second: float, seconds: float) -> Flood:
    flood, idle, upcoming = Flood(seconds), [], cycle(requests)
    began = time.perf_counter()
    start, end = began + _FILLING_S, began + _FILLING_S + seconds

    async def send(request: bytes) -> int:
        connection = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", server.port)
        status, _ = await exchange(*connection, request)
        idle.append(connection)
        return status

    async def predict() -> None:
        status = await send(next(upcoming))
        if start <= time.perf_counter() < end:
            flood.statuses[status] += 1

    async def watch() -> None:
        await asyncio.sleep(_FILLING_S)
        for probe in cycle(_PROBES):
            if (sent := time.perf_counter()) >= end:
                return
            assert await send(probe) == 200
            flood.probe_seconds.append(time.perf_counter() - sent)
            flood.memory_mb.append(server.process.memory_info().rss / 2**20)
            await asyncio.sleep(0.25)

    async def run() -> None:
        async with asyncio.timeout(seconds + 120), asyncio.TaskGroup() as tasks:
            tasks.create_task(watch())
            sent = 0
            while (now := time.perf_counter()) < end:
                while sent < (now - began) * per_second:
                    tasks.create_task(predict())
                    sent += 1
                await asyncio.sleep(0.01)
        for _, writer in idle:
            writer.close()

    uvloop.run(run())
    return flood
