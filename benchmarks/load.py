"""A closed-loop HTTP client. It shares the cores with the server under test, so it does as little as it can."""

import asyncio
import random
import re
import time
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
import psutil
import uvloop

_CONTENT_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass
class Load:
    seconds: float
    latencies: list[float] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)  # which one each latency is of
    stolen: float = 0  # the share of CPU time that the host gave to other virtual machines
    answers: dict[int, bytes] = field(default_factory=dict)  # the latest, by input

    @property
    def per_second(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile_ms(self, percent: float) -> float:
        return float(np.percentile(self.latencies, percent)) * 1000


def http_request(path: str, body: bytes, content_type: str = "application/json") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


async def exchange(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes) -> tuple[int, bytes]:
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    return int(head[9:12]), await reader.readexactly(int(_CONTENT_LENGTH.findall(head)[0]))


def run_load(
    port: int, requests: list[bytes], clients: int, seconds: float, warm_up_s: float = 2, pause_s: float = 0
) -> Load:
    """Each client sends its next request when the last is answered, after a random pause with the mean `pause_s`.

    Counts the answers after the warm-up.
    """
    load, upcoming, chance = Load(seconds), cycle(enumerate(requests)), random.Random(0)

    async def client(start: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < start + seconds:
            index, request = next(upcoming)
            status, body = await exchange(reader, writer, request)
            if status != 200:
                raise RuntimeError(f"the server answered {status}: {body[:200]!r}")
            if start <= (now := time.perf_counter()) < start + seconds:
                load.latencies.append(now - sent)
                load.inputs.append(index)
                load.answers[index] = body
            if pause_s:
                await asyncio.sleep(chance.expovariate(1 / pause_s))
        writer.close()

    async def run_clients() -> None:
        start = time.perf_counter() + warm_up_s
        await asyncio.wait_for(asyncio.gather(*(client(start) for _ in range(clients))), seconds + 120)

    psutil.cpu_times_percent()
    uvloop.run(run_clients())
    load.stolen = getattr(psutil.cpu_times_percent(), "steal", 0) / 100
    return load
