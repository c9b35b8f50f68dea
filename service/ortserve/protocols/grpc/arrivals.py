"""Receives gRPC messages, and counts those that are still arriving against the memory limit.

gRPC shows nothing of a message, not even its length, until all of it has come. Counting each as the largest possible
would refuse a few slow clients, and making them take turns would let one that stalls hold up the rest. So the count is
what the process has grown by while they arrive, beyond what requests have reserved, and at most the largest possible.
"""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from ortserve.config.server import Settings
from ortserve.errors import DeadlineError, MalformedBodyError, OverloadedError, RequestError
from ortserve.pipeline.memory import MemoryBudget, Reservation
from ortserve.protocols.grpc.transport import Rpc

_LOOK_EVERY_S = 0.005
_SHARE_OF_MEMORY = 1 / 2  # the rest is for running the messages once they have arrived


@dataclass(slots=True, eq=False)
class _Read:
    timeout: asyncio.Timeout
    is_refused: bool = False


class _Figures(NamedTuple):
    unreserved_bytes: int  # of the process's memory
    held_bytes: int
    ended_bytes: int


class Arrivals:
    """Only the event loop uses it."""

    def __init__(self, settings: Settings, memory: MemoryBudget) -> None:
        self._settings = settings
        self._memory = memory
        self._process = psutil.Process()
        self._held = Reservation(memory)
        self._new: dict[_Read, None] = {}  # begun since the last look. Most end before the next
        self._slow: dict[_Read, _Figures] = {}  # oldest first, each with the figures at its first look
        self._ended_bytes = 0  # the total size of the slow messages that have ended
        self._is_looking = False

    async def receive(self, rpc: Rpc) -> bytes:
        """The message of a unary call."""
        if (message := await self.next_message(rpc)) is None:
            limit = self._settings.max_body_bytes
            raise MalformedBodyError(f"the call has no message of up to max_body_bytes ({limit})")
        return message

    async def next_message(self, rpc: Rpc) -> bytes | None:
        """None at the end of the stream."""
        settings = self._settings
        read = _Read(asyncio.timeout(settings.upload_seconds))
        self._new[read] = None
        if not self._is_looking:
            self._look_soon()
        message: bytes | None = None
        try:
            async with read.timeout:
                received = await rpc.read()
            message = received if isinstance(received, bytes) else None
        except TimeoutError:
            if read.is_refused:
                cause = f"too many large messages are arriving (max_queue_bytes is {settings.max_queue_bytes})"
                raise OverloadedError(f"{cause}; try again later", 1) from None
            seconds = settings.upload_seconds
            raise DeadlineError(f"the request did not arrive within upload_seconds ({seconds:g})") from None
        finally:
            self._new.pop(read, None)
            if self._slow.pop(read, None):
                self._ended_bytes += len(message) if message else settings.max_body_bytes
                self._hold(self._held.size_bytes - len(message or b""))
        return message

    def _look_soon(self) -> None:
        self._is_looking = True
        asyncio.get_running_loop().call_later(_LOOK_EVERY_S, self._look)

    def _look(self) -> None:
        self._is_looking = False
        if not (self._new or self._slow):
            return
        self._look_soon()
        reserved = int(self._memory.used.own) - self._held.size_bytes
        now = _Figures(self._process.memory_info().rss - reserved, self._held.size_bytes, self._ended_bytes)
        if then := next(iter(self._slow.values()), None):
            # Messages that have ended since `then` freed memory, which current ones may reuse without any growth.
            reused = min(then.held_bytes, now.ended_bytes - then.ended_bytes)
            self._hold(now.unreserved_bytes - then.unreserved_bytes + reused)
        self._slow |= dict.fromkeys(self._new, now)
        self._new.clear()

    def _hold(self, size_bytes: int) -> None:
        """Reserves memory for the slow messages, and refuses the newest until the rest fit. The oldest is kept."""
        self._held.release()
        self._held = Reservation(self._memory)
        while size_bytes > 0 and self._slow:
            size_bytes = min(size_bytes, len(self._slow) * self._settings.max_body_bytes)
            if self._reserve(size_bytes, regardless=len(self._slow) == 1):
                return
            newest, _ = self._slow.popitem()
            self._ended_bytes += self._settings.max_body_bytes
            if not newest.timeout.expired():
                newest.is_refused = True
                newest.timeout.reschedule(0)

    def _reserve(self, size_bytes: int, regardless: bool) -> bool:
        if size_bytes > self._memory.limit_bytes * _SHARE_OF_MEMORY and not regardless:
            return False
        try:
            self._held.grow(size_bytes, regardless)
        except RequestError:
            return False
        return True
