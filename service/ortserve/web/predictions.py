"""Carries one prediction over HTTP. These skip FastAPI's routing and middleware, which cost more than a small model."""

import asyncio
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from ortserve.serving.service import RequestContext, Service
from ortserve.web.errors import ErrorFormat
from ortserve.web.protocol import Endpoint
from ortserve.web.upload import receive_body
from ortserve.web.uvicorn_internals import WAITING

_CLIENT_GONE = 499  # nginx's convention; only metrics and logs see it


class PredictionRoute:
    def __init__(self, service: Service, endpoint: Endpoint[Any], errors: ErrorFormat) -> None:
        self._service, self._endpoint, self._errors = service, endpoint, errors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(reversed(scope["headers"]))  # the first of a name counts
        context = self._service.begin(headers.get(b"x-request-id", b"").decode("latin-1"))
        try:
            response = await self._respond(Request(scope, receive), headers, context)
            response.raw_headers.append((b"x-request-id", context.request_id.encode()))
            await response(scope, receive, send)
        finally:
            context.memory.release()

    async def _respond(self, request: Request, headers: dict[bytes, bytes], context: RequestContext) -> Response:
        waiting, task = request.scope["state"][WAITING], asyncio.current_task()
        waiting.add(task)
        try:
            response = await self._predict(request, headers, context)
        except asyncio.CancelledError:
            response = Response(status_code=_CLIENT_GONE)
        except Exception as error:
            response = self._errors.response(error)
            self._service.finish(context, response.status_code, error)
            return response
        finally:
            waiting.discard(task)
        self._service.finish(context, response.status_code)
        return response

    async def _predict(self, request: Request, headers: dict[bytes, bytes], context: RequestContext) -> Response:
        service, endpoint = self._service, self._endpoint
        model = request.scope["path_params"].get("model")
        service.admit(context, headers.get(b"authorization", b""), model, endpoint.takes_any_model)
        body = await receive_body(request, headers, context.memory, service.settings)
        if endpoint.is_quick(request, body):
            call, asked = endpoint.read(request, body)
        else:
            call, asked = await asyncio.to_thread(endpoint.read, request, body)
        result = await service.predict(context, call)
        response = endpoint.write(result, asked)
        phases = b"encode;dur=%.2f, queue;dur=%.2f, inference;dur=%.2f" % tuple(
            [1000 * each for each in result.timings]
        )
        response.raw_headers.append((b"server-timing", phases))
        return response
