"""Carries one prediction over HTTP. These skip FastAPI's routing and middleware, which cost more than a small model."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.types import Receive, Scope, Send

from ortserve.errors import ClientGoneError
from ortserve.pipeline.call import Result
from ortserve.pipeline.memory import Reservation
from ortserve.pipeline.threads import in_thread
from ortserve.service import Service, ServiceRequest
from ortserve.web.connection import Connection, connection_of
from ortserve.web.errors import ErrorFormat, Reply
from ortserve.web.json_arrays import dumps, pieces
from ortserve.web.protocol import QUICK_BODY_BYTES, Endpoint, HttpRequest
from ortserve.web.upload import receive_body

HEADERS = "ortserve.headers"  # in a request's scope: its headers, with the first value of each name
QUICK_RESULT_BYTES = 2**20  # a result with inputs and outputs up to this size is written on the event loop
_LARGE_BYTES = 2**20

# Parsing needs the GIL, so more threads would add nothing but memory and a longer wait for the event loop.
_large_bodies = ThreadPoolExecutor(1, "large-bodies")
_other_bodies = ThreadPoolExecutor(2, "bodies")


class PredictionRoute:
    def __init__(self, service: Service, endpoint: Endpoint[Any], errors: ErrorFormat, path: str) -> None:
        self._service = service
        self._settings = service.settings
        self._most_quick_bytes = min(QUICK_BODY_BYTES, service.settings.max_body_bytes)
        self._endpoint = endpoint
        self._errors = errors
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = scope[HEADERS]
        connection = connection_of(scope)
        with self._service.request(headers, scope.get("client")) as request:
            if self._service.tracer:
                attributes = {"http.request.method": scope["method"], "http.route": self._path}
                request.trace(f"{scope['method']} {self._path}", attributes)
            task = asyncio.current_task()
            if connection:
                connection.waiting.add(task)
            try:
                http = HttpRequest(scope, headers, request.memory, request.routing_key, request.routes)
                reply = await self._predict(http, receive, request, connection)
            except asyncio.CancelledError:
                if connection:
                    return
                raise
            except Exception as error:
                reply = self._errors.reply(error)
                request.error = error
            finally:
                if connection:
                    connection.waiting.discard(task)
            request.status = reply.status
            reply.headers.append((b"x-request-id", request.id.encode()))
            if request.version:
                reply.headers.append((b"x-model-version", request.version.encode()))
            if not (send_at_once := connection and connection.direct_sender(scope)):
                await send(reply.head())
        # From here on, the connection counts what the socket cannot take at once.
        if send_at_once:
            send_at_once(reply)
        else:
            await send({"type": "http.response.body", "body": reply.body})

    async def _predict(
        self, http: HttpRequest, receive: Receive, request: ServiceRequest, connection: Connection | None
    ) -> Reply:
        endpoint = self._endpoint
        model = request.admit(http.path_parameters.get("model"), endpoint.takes_any_model)
        declared = int(http.headers.get(b"content-length", QUICK_BODY_BYTES + 1))
        if model and (declared > QUICK_BODY_BYTES or not model.main):
            request.require_room(model, is_large=declared > _LARGE_BYTES)
        del model  # a slow upload must not keep its versions in memory
        is_plain = declared <= self._most_quick_bytes and b"content-encoding" not in http.headers
        if is_plain and connection and (body := connection.whole_body(http.scope)):
            request.memory.grow(declared)
        else:
            body = await receive_body(receive, http.headers, request.memory, self._settings)
        http.body = body
        read = await request.when_loaded(partial(self._read, http))
        if isinstance(read, Reply):
            return read
        call, asked = read
        predicting = request.predict(call)
        result = await (predicting if connection else _while_connected(predicting, receive))
        if result.size_bytes <= QUICK_RESULT_BYTES:
            reply = endpoint.write(result, asked, dumps)
        else:
            counted_dumps = partial(_dumps_within, request.memory)
            reply = await in_thread(pool_for(result.size_bytes), endpoint.write, result, asked, counted_dumps)
        encode_s, queue_s, inference_s = result.timings
        phases = (encode_s * 1000, queue_s * 1000, inference_s * 1000)
        reply.headers.append((b"server-timing", b"encode;dur=%.2f, queue;dur=%.2f, inference;dur=%.2f" % phases))
        return reply

    async def _read(self, http: HttpRequest) -> Any:
        if self._endpoint.is_quick(http):
            return self._endpoint.read(http)
        return await in_thread(pool_for(len(http.body)), self._endpoint.read, http)


async def _while_connected(predicting: Coroutine[Any, Any, Result], receive: Receive) -> Result:
    """Plain ASGI tells of a disconnect only to a task that waits for the next message."""

    async def has_left() -> bool:
        # It asks only once: a middleware that has read the body may give that again for ever, or raise.
        with suppress(Exception):
            return bool((await receive())["type"] == "http.disconnect")
        return False

    answer = asyncio.create_task(predicting)
    disconnect = asyncio.create_task(has_left())
    try:
        await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done() and disconnect.result():
            raise ClientGoneError
        return await answer
    finally:
        answer.cancel()
        disconnect.cancel()


def pool_for(size_bytes: int) -> ThreadPoolExecutor:
    return _large_bodies if size_bytes > _LARGE_BYTES else _other_bodies


def _dumps_within(memory: Reservation, content: Any) -> bytes:
    text = bytearray()
    for piece in pieces(content):
        memory.grow(len(piece))
        text += piece
    return bytes(text)
