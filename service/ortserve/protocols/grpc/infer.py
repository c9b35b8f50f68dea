"""ModelInfer: carries one prediction over gRPC."""

import asyncio
from typing import Any
from urllib.parse import unquote

from ortserve.errors import OverloadedError
from ortserve.protocols.grpc.arrivals import Arrivals
from ortserve.protocols.grpc.messages import SERVICE
from ortserve.protocols.grpc.tensors import read_request, split_raw_contents, write_response
from ortserve.protocols.grpc.transport import Rpc, Trailers, headers_of, refuse
from ortserve.serving.service import RequestContext, Service
from ortserve.serving.threads import in_thread
from ortserve.web.cross_site import CrossSiteGuard
from ortserve.web.errors import BAD_VALUE_IS_400, CLIENT_GONE, explained
from ortserve.web.predictions import QUICK_RESULT_BYTES, pool_for
from ortserve.web.protocol import QUICK_BODY_BYTES

_SPAN_NAME = f"{SERVICE.full_name}/ModelInfer"
_SPAN_ATTRIBUTES = {"rpc.system": "grpc", "rpc.service": SERVICE.full_name, "rpc.method": "ModelInfer"}
_AT_DEADLINE_S = 0.05  # a client cancels by its own clock, which is a little ahead
_PARSED_SIZE = 16  # times a message's, as Python objects and arrays


class ModelInfer:
    def __init__(self, service: Service, guard: CrossSiteGuard, arrivals: Arrivals) -> None:
        self._service = service
        self._guard = guard
        self._arrivals = arrivals
        self.in_progress = 0
        self.paused: asyncio.Event | None = None  # new calls wait for it

    async def answer(self, requests: Any, rpc: Rpc) -> bytes:
        service, headers = self._service, headers_of(rpc)
        client = (
            (unquote(rpc.peer()).partition(":")[2].rpartition(":")[0].strip("[]"), 0) if service.logs_requests else None
        )
        context = service.begin(headers.get(b"x-request-id", b"").decode(), client, headers.get(b"x-routing-key", b""))
        if service.tracer:
            context.span = service.tracer.start(_SPAN_NAME, _SPAN_ATTRIBUTES, headers)
        self.in_progress += 1
        try:
            response = await self._predict(rpc, headers, context)
        except asyncio.CancelledError:
            left_s = rpc.time_remaining()
            service.finish(context, 504 if left_s is not None and left_s < _AT_DEADLINE_S else CLIENT_GONE)
            raise
        except Exception as error:
            status, _, message = explained(error, BAD_VALUE_IS_400)
            retry = (("retry-after", str(error.retry_after_s)),) if isinstance(error, OverloadedError) else ()
            service.finish(context, status, error)
        else:
            service.finish(context, 200)
            rpc.set_trailing_metadata(_trailers(context))
            if context.samples:
                asyncio.get_running_loop().call_soon(service.shadow, context)  # once the response is on its way
            return response
        finally:
            self.in_progress -= 1
            context.memory.release()
        return await refuse(rpc, status, message, _trailers(context) + retry)

    async def _predict(self, rpc: Rpc, headers: dict[bytes, bytes], context: RequestContext) -> bytes:
        service = self._service
        self._guard.require_allowed(headers)
        service.admit(context, headers.get(b"authorization", b""), None)
        if self.in_progress > (limit := service.settings.max_connections):
            raise OverloadedError(f"there are more calls at once than max_connections ({limit})", 1)
        if self.paused:
            await self.paused.wait()
        context.memory.grow(len(message := await self._arrivals.receive(rpc)))
        head, raws = split_raw_contents(message)
        context.memory.grow(_PARSED_SIZE * len(head))
        # Binary numbers need no parsing, however many there are.
        if len(message) <= QUICK_BODY_BYTES or (len(head) <= QUICK_BODY_BYTES and b"BYTES" not in head):
            call, asked = read_request(head, raws, service, context)
        else:
            call, asked = await in_thread(pool_for(len(message)), read_request, head, raws, service, context)
        result = await service.predict(context, call)
        if result.size_bytes <= QUICK_RESULT_BYTES:
            return write_response(result, asked)
        return await in_thread(pool_for(result.size_bytes), write_response, result, asked)


def _trailers(context: RequestContext) -> Trailers:
    return ("x-request-id", context.request_id), *([("x-model-version", context.version)] if context.version else [])
