"""Every use of uvicorn's internals. ASGI cannot say that a client is slow, has gone, or holds memory."""

import asyncio
import math
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from types import FrameType
from typing import Any, Protocol, cast

import httptools
import orjson
import uvicorn
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ortserve.config.server import Settings
from ortserve.errors import RequestError
from ortserve.pipeline.memory import MemoryBudget, Reservation
from ortserve.pipeline.totals import SharedTotal
from ortserve.web.acceptor import Acceptor
from ortserve.web.connection import STATE_KEY
from ortserve.web.errors import OWN_ERRORS, Reply

_MAX_HEAD_BYTES = 65_536
_USUAL_HEAD_BYTES = 4096  # the allowance for each connection covers this much
_HEADER_BYTES = 128  # the overhead of a header, and below of a pipelined request, as Python objects
_PIPELINED_BYTES = 4096
_SPARE_CONNECTIONS = 1000
_OVER_LIMIT_S = 2
_DISCARDED: Any = deque(maxlen=0)


class OtherServer(Protocol):
    """It runs on the same event loop, and takes requests for as long as the HTTP server does."""

    async def start(self) -> None: ...

    async def finish(self) -> None: ...


class DrainingServer(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, drain_seconds: float, on_signal: Callable[[], None], beside: OtherServer | None
    ) -> None:
        super().__init__(config)
        self._drain_seconds = drain_seconds
        self._on_signal = on_signal
        self._beside = beside
        self._loop = asyncio.get_running_loop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._beside:  # first, so that it listens by the time that a probe over HTTP succeeds
            await self._beside.start()
        await super().startup(sockets)

    async def _wait_tasks_to_complete(self) -> None:
        """uvicorn calls this once it has stopped listening, and waits for its `tasks` unless Ctrl-C comes again."""
        if self._beside:
            self.server_state.tasks.add(finishing := asyncio.create_task(self._beside.finish()))
            finishing.add_done_callback(self.server_state.tasks.discard)
        await super()._wait_tasks_to_complete()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._on_signal)
        if sig == signal.SIGTERM:  # Ctrl-C has no load balancer to wait for
            self.config.timeout_lame_duck = math.ceil(self._drain_seconds)
        super().handle_exit(sig, frame)

    def stop(self) -> None:
        self.should_exit = True

    async def serve_from(self, acceptor: Acceptor) -> None:
        """For a worker process, whose `acceptor` decides which connections are its own."""

        def new_connection() -> asyncio.Protocol:
            protocol: Any = self.config.http_protocol_class
            return cast(asyncio.Protocol, protocol(self.config, self.server_state, self.lifespan.state))

        self.lifespan = self.config.lifespan_class(self.config)
        await self.startup([])
        self.servers.append(cast(asyncio.Server, acceptor))
        acceptor.start(new_connection, self.config.ssl)
        await self.main_loop()
        await self.shutdown()


def guarded_protocol(settings: Settings, memory: MemoryBudget, connections: SharedTotal) -> type[asyncio.Protocol]:
    return type("Connection", (_Connection,), {"settings": settings, "memory": memory, "count": connections})


class _Connection(HttpToolsProtocol):
    settings: Settings
    memory: MemoryBudget
    count: SharedTotal  # of connections

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        extra = self.count.set(len(self.connections)) - self.settings.max_connections
        self.is_over_limit = extra > 0
        self.waiting: set[asyncio.Task[Any]] = set()
        self.app_state = {STATE_KEY: self}
        self._in_message = self._in_head = False
        self.url = b""
        # `_loose_bytes` were read since the message began or its body last grew. `_mixed_bytes` is the size of the
        # first of those reads, which may also hold a body or an earlier request.
        self._loose_bytes = self._mixed_bytes = 0
        self._unread: Reservation | None = None  # for a large head, and for pipelined requests
        self._unsent: Reservation | None = None
        self._sending_timer: asyncio.TimerHandle | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        seconds = _OVER_LIMIT_S if extra > 0 else self.settings.upload_seconds
        self._timer: asyncio.TimerHandle | None = self.loop.call_later(seconds, self._too_slow)
        if extra > _SPARE_CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.count.set(len(self.connections))
        self._stop_timer()
        self._stop_sending()
        if self._idle_timer:
            self._idle_timer.cancel()
        self._hold_unread(0)
        for task in self.waiting:
            task.cancel()
        self.app_state = {}

    def data_received(self, data: bytes) -> None:
        was_in_head = self._in_head or not self._in_message
        self._data = data
        super().data_received(data)
        del self._data
        if self._in_message:  # most requests come whole
            self._timer = self._timer or self.loop.call_later(self.settings.upload_seconds, self._too_slow)
            self._loose_bytes += len(data)
            if self._loose_bytes - self._mixed_bytes > _MAX_HEAD_BYTES:
                self._refuse(431, "too_large", f"the URL and headers are over the limit of {_MAX_HEAD_BYTES} bytes")
        if (was_in_head and len(data) > _USUAL_HEAD_BYTES) or self._in_message or self.pipeline or self._unread:
            self._hold_unread(self._unread_bytes())

    def whole_body(self, scope: Scope) -> bytes | None:
        cycle = self.cycle
        if cycle.scope is not scope or cycle.more_body or cycle.disconnected:
            return None
        body = bytes(cycle.body)
        cycle.body = bytearray()
        return body

    def direct_sender(self, scope: Scope) -> Callable[[Reply], None] | None:
        has_middleware = self.settings.cors_origin  # the CORS middleware has to see the reply
        is_ready = self.cycle.scope is scope and not (self.flow.write_paused or self.cycle.disconnected)
        return self._send_at_once if is_ready and not has_middleware else None

    def _send_at_once(self, reply: Reply) -> None:
        """Unlike uvicorn, it trusts the headers to hold no line breaks."""
        cycle = self.cycle
        lines = [STATUS_LINE[reply.status], *map(b"%s: %s\r\n".__mod__, cycle.default_headers + reply.all_headers())]
        lines.append(b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n")
        cycle.response_started = cycle.response_complete = True
        self.transport.writelines((b"".join(lines), reply.body))
        if not cycle.keep_alive:
            self.transport.close()
        cycle.on_response()

    def on_response_complete(self) -> None:
        """Keeps one idle timer running, where uvicorn would set one after each reply and cancel it at each request."""
        if self.transport.is_closing():
            return
        self.flow.resume_reading()
        self._idle_since = time.monotonic()
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())
        elif not self._idle_timer:
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        is_idle = self.cycle.response_complete and not self._in_message
        left_s = self.timeout_keep_alive - (time.monotonic() - self._idle_since if is_idle else 0)
        self._idle_timer = self.loop.call_later(left_s, self._close_if_idle) if left_s > 0 else None
        if left_s <= 0:
            self.transport.close()

    def _unread_bytes(self) -> int:
        """What the connection holds that no request has counted yet."""
        headers = self.scope["headers"] if self.scope else ()
        head = len(self.url) + sum([len(name) + len(value) + _HEADER_BYTES for name, value in headers])
        held = head + sum([_PIPELINED_BYTES + head + len(cycle.body) for cycle, _ in self.pipeline])
        if self._in_message and (self._in_head or self._loose_bytes > self._mixed_bytes):
            held += self._loose_bytes
        return held if held > _USUAL_HEAD_BYTES else 0

    def pause_writing(self) -> None:
        """The client is reading its reply more slowly than we write it, or not at all."""
        super().pause_writing()
        self._sending_timer = self._sending_timer or self.loop.call_later(
            self.settings.upload_seconds, self.transport.abort
        )
        sent = self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        self._unsent = self._unsent or Reservation(self.memory)
        try:  # the whole reply stays in memory, also the part that was sent. A prediction's was counted until just now
            size = self.transport.get_write_buffer_size()
            self._unsent.grow(size + sent, regardless=self.scope["method"] in ("POST", "PUT"))
        except RequestError:
            self.transport.abort()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_sending()

    def _stop_sending(self) -> None:
        if self._sending_timer and self._unsent:
            self._sending_timer.cancel()
            self._unsent.release()
        self._sending_timer = self._unsent = None

    def _hold_unread(self, size_bytes: int) -> None:
        if self._unread:
            self._unread.release()
        self._unread = Reservation(self.memory) if size_bytes else None
        try:
            if self._unread:
                self._unread.grow(size_bytes)
        except RequestError as error:
            self._refuse(429, "overloaded", str(error))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_message = self._in_head = True
        self._loose_bytes = 0
        self._mixed_bytes = len(self._data)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._loose_bytes = 0
        self._mixed_bytes = len(self._data)

    def on_headers_complete(self) -> None:
        self._in_head = False
        super().on_headers_complete()
        if not self.parser.should_upgrade():
            # Closing on a client that is still sending would reset the connection, and lose an early refusal.
            self._closes = not self.cycle.keep_alive or self.is_over_limit
            self.cycle.keep_alive = True
            self.headers = _DISCARDED  # uvicorn adds a chunked body's trailers to it

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._in_message = False
        self._stop_timer()
        # An early answer did not announce the close, so its client may reuse the connection. The next answer will.
        if self._closes and not (
            self.cycle.response_started and self.parser.should_keep_alive() and not self.is_over_limit
        ):
            self.shutdown()
        if not self.pipeline:
            self.flow.resume_reading()  # a large last chunk pauses it, and then a disconnect would go unseen

    def _should_upgrade(self) -> bool:
        return True

    def handle_websocket_upgrade(self) -> None:
        """Declines any upgrade. Java's client offers HTTP/2 by default, and the parser then stops before the body."""
        if self.parser.get_method() == b"CONNECT":
            self.send_400_response("This is not a proxy.")
            return
        body_start = cast(httptools.HttpParserUpgrade, sys.exception()).args[0]
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._data = b"\r\n".join([*lines, b"", self._data[body_start:]])
        super().data_received(self._data)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _too_slow(self) -> None:
        self._refuse(
            408, "too_slow", f"the request did not arrive within upload_seconds ({self.settings.upload_seconds:g})"
        )

    def _refuse(self, status: int, code: str, message: str) -> None:
        cycle = self.cycle
        its_turn = (
            (not cycle or cycle.response_complete)
            if self._in_head
            else not (self.pipeline or (cycle and cycle.response_started))
        )
        if self._in_message and its_turn and not self.transport.is_closing():
            body = orjson.dumps(OWN_ERRORS.body(status, code, message))
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.transport.close()
