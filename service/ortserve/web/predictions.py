"""Carries one prediction over HTTP. These skip FastAPI's routing and middleware, which cost more than a small model."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from starlette.types import Receive, Scope, Send

from ortserve.serving.memory import Reservation
from ortserve.serving.service import RequestContext, Service
from ortserve.serving.threads import in_thread
from ortserve.web.errors import CLIENT_GONE, ErrorFormat, Reply
from ortserve.web.json_arrays import dumps, pieces
from ortserve.web.protocol import Endpoint, HttpRequest
from ortserve.web.upload import receive_body
from ortserve.web.uvicorn_internals import WAITING, idle_cycle, send_at_once

QUICK_RESULT_BYTES = 2**20  # of its inputs and outputs
_LARGE_BYTES = 2**20

# Parsing needs the GIL, so more threads would add nothing but memory and a longer wait for the event loop.
_large_bodies = ThreadPoolExecutor(1, "large-bodies")
_other_bodies = ThreadPoolExecutor(2, "bodies")


class PredictionRoute:
    def __init__(self, service: Service, endpoint: Endpoint[Any], errors: ErrorFormat, path: str) -> None:
        self._service, self._endpoint, self._errors, self._path = service, endpoint, errors, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(reversed(scope["headers"]))  # the first of a name counts
        request_id, routing_key = (
            headers.get(b"x-request-id", b"").decode("latin-1"),
            headers.get(b"x-routing-key", b""),
        )
        context = self._service.begin(request_id, scope["client"], routing_key)
        if tracer := self._service.tracer:
            attributes = {"http.request.method": scope["method"], "http.route": self._path}
            context.span = tracer.start(f"{scope['method']} {self._path}", attributes, headers)
        waiting, task, failure = scope["state"][WAITING], asyncio.current_task(), None
        waiting.add(task)
        try:
            try:
                reply = await self._predict(
                    HttpRequest(scope, headers, context.memory, context.routing_key), receive, context
                )
            except asyncio.CancelledError:
                reply = Reply(b"", CLIENT_GONE)
            except Exception as error:
                reply, failure = self._errors.reply(error), error
            waiting.discard(task)
            self._service.finish(context, reply.status, failure)
            reply.headers.append((b"x-request-id", context.request_id.encode()))
            if context.version:
                reply.headers.append((b"x-model-version", context.version.encode()))
            if not (cycle := idle_cycle(send)):
                await send(reply.head())
        finally:
            context.memory.release()  # what the socket cannot take at once, the connection counts
        if cycle:
            send_at_once(cycle, reply)
        else:
            await send({"type": "http.response.body", "body": reply.body})
        self._service.shadow(context)

    async def _predict(self, request: HttpRequest, receive: Receive, context: RequestContext) -> Reply:
        service, endpoint, headers = self._service, self._endpoint, request.headers
        is_large = int(headers.get(b"content-length", 0)) > _LARGE_BYTES
        model = request.path_parameters.get("model")
        service.admit(context, headers.get(b"authorization", b""), model, endpoint.takes_any_model, is_large)
        body = request.body = await receive_body(receive, headers, context.memory, service.settings)
        read = (
            endpoint.read(request)
            if endpoint.is_quick(request)
            else await in_thread(pool_for(len(body)), endpoint.read, request)
        )
        if isinstance(read, Reply):
            return read
        call, asked = read
        result = await service.predict(context, call)
        if result.size_bytes <= QUICK_RESULT_BYTES:
            reply = endpoint.write(result, asked, dumps)
        else:
            reply = await in_thread(
                pool_for(result.size_bytes), endpoint.write, result, asked, partial(_dumps_within, context.memory)
            )
        encode_s, queue_s, inference_s = result.timings
        phases = (encode_s * 1000, queue_s * 1000, inference_s * 1000)
        reply.headers.append((b"server-timing", b"encode;dur=%.2f, queue;dur=%.2f, inference;dur=%.2f" % phases))
        return reply


def pool_for(size_bytes: int) -> ThreadPoolExecutor:
    return _large_bodies if size_bytes > _LARGE_BYTES else _other_bodies


def _dumps_within(memory: Reservation, content: Any) -> bytes:
    text = bytearray()
    for piece in pieces(content):
        memory.grow(len(piece))
        text += piece
    return bytes(text)
