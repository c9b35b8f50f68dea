"""Takes one worker's part of the connections to a port that all workers share.

Left to the kernel, one worker often gets every connection of a client that opens them all at once, and keeps them.
"""

import asyncio
import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ortserve.pipeline.totals import SharedTotal

_PATIENCE_S = 0.002  # how long to leave a connection to a worker that has fewer, but may be too busy to take it
_MOST_AT_ONCE = 64
_AFTER_ERROR_S = 0.1  # such as having no file descriptors left


class Acceptor:
    def __init__(self, listener: socket.socket, connections: SharedTotal, arriving: SharedTotal) -> None:
        """`arriving` counts connections that are still being set up. It is infinite for a worker that accepts none."""
        self._listener = listener
        self._connections = connections
        self._arriving = arriving
        self._setting_up: set[asyncio.Task[None]] = set()
        self._resuming: asyncio.TimerHandle | None = None
        listener.setblocking(False)

    def start(self, new_connection: Callable[[], Any], tls: ssl.SSLContext | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._new_connection = new_connection
        self._tls = tls
        self._arriving.set(0)
        self._loop.add_reader(self._listener, self._accept)

    def close(self) -> None:
        self._arriving.set(math.inf)
        if self._resuming:
            self._resuming.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()

    async def wait_closed(self) -> None:
        """uvicorn calls this on each of its servers at shutdown. There is nothing to wait for."""

    def _accept(self, regardless: int = 0) -> None:
        """Accepts `regardless` connections in any case, and then more while no other worker has fewer."""
        for taken in range(_MOST_AT_ONCE):
            fewest = min(map(sum, zip(self._connections.parts, self._arriving.parts, strict=True)))
            if taken >= regardless and self._connections.own + self._arriving.own > fewest:
                return None if taken else self._pause(_PATIENCE_S)
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return None
            except OSError:
                return self._pause(_AFTER_ERROR_S)
            self._arriving.add(1)
            self._setting_up.add(task := self._loop.create_task(self._set_up(connection)))
            task.add_done_callback(self._setting_up.discard)
        return None

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener)
        self._resuming = self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)
        self._accept(regardless=2)

    async def _set_up(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):  # the client has left, or failed the TLS handshake
                _, made = await self._loop.connect_accepted_socket(self._new_connection, connection, ssl=self._tls)
                if self._listener.fileno() < 0:  # shutdown began meanwhile, and missed this connection
                    made.shutdown()
        finally:
            self._arriving.add(-1)
