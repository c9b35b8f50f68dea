"""gRPC messages count against the memory limit while they arrive."""

import asyncio
import mmap

import pytest

from ortserve.config.server import Settings
from ortserve.errors import OverloadedError
from ortserve.pipeline.memory import MemoryBudget
from ortserve.protocols.grpc.arrivals import Arrivals

pytestmark = pytest.mark.anyio

MB = 2**20


class Sender:
    """Stands for gRPC, which fills its own memory and shows nothing until the message is whole."""

    def __init__(self, size_bytes):
        self.size_bytes = size_bytes
        self.begin = asyncio.Event()
        self.end = asyncio.Event()

    async def read(self):
        await self.begin.wait()
        with mmap.mmap(-1, self.size_bytes) as buffer:
            buffer[:: mmap.PAGESIZE] = bytes(self.size_bytes // mmap.PAGESIZE)
            await self.end.wait()
        return b"whole"


async def outcomes(count, size_bytes):
    """Returns each call's message or error, the bytes that were held while they arrived, and those held afterwards."""
    memory = MemoryBudget(64 * MB)
    arrivals = Arrivals(Settings(max_body_bytes=16 * MB, max_queue_bytes=64 * MB), memory)
    senders = [Sender(size_bytes) for _ in range(count)]
    calls = asyncio.gather(*map(arrivals.receive, senders), return_exceptions=True)
    for _ in range(2):  # by then each has had its first look
        await asyncio.sleep(0.02)
    for sender in senders:
        sender.begin.set()
    for _ in range(3):
        await asyncio.sleep(0.02)
    held = memory.used_bytes
    for sender in senders:
        sender.end.set()
    return await calls, held, memory.used_bytes


async def test_a_message_is_counted_until_it_has_arrived():
    results, held, afterwards = await outcomes(2, 12 * MB)
    assert results == [b"whole"] * 2
    assert 20 * MB < held <= 32 * MB
    assert afterwards == 0


async def test_the_newest_messages_are_refused_when_they_do_not_fit():
    results, _, _ = await outcomes(6, 12 * MB)
    assert results[:2] == [b"whole"] * 2
    assert [type(each) for each in results[2:]] == [OverloadedError] * 4


async def test_many_slow_small_messages_are_all_taken():
    results, _, _ = await outcomes(100, 2**16)
    assert results == [b"whole"] * 100
