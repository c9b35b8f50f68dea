"""Calls between the server and one worker, over a socket that only those two hold.

The calls of one pass of the event loop travel as one pickle, so that under load each costs almost no system calls.
"""

import asyncio
import logging
import pickle
import struct
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, cast

import numpy as np

from ortserve.runtime.session import Tensors

log = logging.getLogger(__name__)

_HEAD = struct.Struct("QQ")  # the size of the pickle, and how many large buffers follow it
_LARGE_BYTES = 2**15  # from here, an array is sent from where it lies, and not copied into the pickle

PackedRow = dict[str, Any]


def packed(row: Tensors) -> PackedRow:
    """Pickled like this, a small array takes a fraction of the time that NumPy's own way does."""
    return {
        name: (array.shape, kind, bytearray(array.tobytes()))
        if (kind := array.dtype.char) != "O" and array.nbytes < _LARGE_BYTES
        else array
        for name, array in row.items()
    }


def unpacked(row: PackedRow) -> Tensors:
    """In place."""
    for name, array in row.items():
        if type(array) is tuple:
            row[name] = np.ndarray(*array)
    return row


class Channel(asyncio.BufferedProtocol):
    """`send("name", 1)` calls `on_name(1)` on the other side's receiver. Calls arrive in order."""

    def __init__(self, receiver: object, on_lost: Callable[[], None]) -> None:
        """Make it on the event loop."""
        self._handlers = {name[3:]: getattr(receiver, name) for name in dir(type(receiver)) if name.startswith("on_")}
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._transport: asyncio.Transport | None = None
        self._outbox: deque[tuple[Any, ...]] = deque()
        self._is_flushing = False
        self._reading = self._read_frames()
        self._unfilled = memoryview(next(self._reading))

    def send(self, *call: Any) -> None:
        """From any thread. The arguments must not change afterwards."""
        self._outbox.append(call)
        if not self._is_flushing:
            self._is_flushing = True
            on_loop = threading.get_ident() == self._thread
            with suppress(RuntimeError):  # the event loop has closed
                (self._loop.call_soon if on_loop else self._loop.call_soon_threadsafe)(self.flush)

    def flush(self) -> None:
        self._is_flushing = False
        if not (self._transport and self._outbox):
            return
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= _LARGE_BYTES:
                large.append(view)
            return view.nbytes < _LARGE_BYTES

        calls = pickle.dumps([self._outbox.popleft() for _ in range(len(self._outbox))], 5, buffer_callback=is_small)
        sizes = struct.pack(f"{len(large)}Q", *map(len, large))
        if not self._transport.is_closing():
            self._transport.writelines([_HEAD.pack(len(calls), len(large)), calls, sizes, *large])

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc and not isinstance(exc, ConnectionError):
            log.error("the link between the server and a worker failed", exc_info=exc)
        self._on_lost()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled

    def buffer_updated(self, nbytes: int) -> None:
        self._unfilled = self._unfilled[nbytes:] or memoryview(next(self._reading))

    def _read_frames(self) -> Generator[bytearray, None, None]:
        """Yields each buffer that is to be filled next."""
        while True:
            yield (head := bytearray(_HEAD.size))
            yield from self._read_frame(*_HEAD.unpack(head))

    def _read_frame(self, size: int, count: int) -> Generator[bytearray, None, None]:
        sizes = struct.Struct(f"{count}Q")
        large = []
        yield (calls := bytearray(size + sizes.size))
        for each in sizes.unpack_from(calls, size):
            large.append(bytearray(each))
            yield large[-1]
        for call in pickle.loads(calls, buffers=large):
            self._handlers[call[0]](*call[1:])
