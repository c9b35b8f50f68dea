"""ModelInfer: carries one prediction over gRPC."""

import asyncio
from typing import Any
from urllib.parse import unquote

from ortserve.errors import OverloadedError
from ortserve.pipeline.threads import in_thread
from ortserve.protocols.grpc.arrivals import Arrivals
from ortserve.protocols.grpc.messages import SERVICE
from ortserve.protocols.grpc.tensors import read_request, split_raw_contents, write_response
from ortserve.protocols.grpc.transport import Rpc, Trailers, headers_of, refuse
from ortserve.service import Service, ServiceRequest
from ortserve.statuses import BAD_VALUE_IS_400, explained
from ortserve.web.cross_site import CrossSiteGuard
from ortserve.web.predictions import QUICK_RESULT_BYTES, pool_for
from ortserve.web.protocol import QUICK_BODY_BYTES

_SPAN_NAME = f"{SERVICE.full_name}/ModelInfer"
_SPAN_ATTRIBUTES = {"rpc.system": "grpc", "rpc.service": SERVICE.full_name, "rpc.method": "ModelInfer"}
_AT_DEADLINE_S = 0.05  # a client cancels by its own clock, which is a little ahead
_PARSED_SIZE = 16  # parsed into Python objects and arrays, a message takes this many times its size


class ModelInfer:
    def __init__(self, service: Service, guard: CrossSiteGuard, arrivals: Arrivals) -> None:
        self._service = service
        self._guard = guard
        self._arrivals = arrivals
        self.in_progress = 0
        self.paused: asyncio.Event | None = None  # new calls wait for it

    async def answer(self, requests: Any, rpc: Rpc) -> bytes:
        headers = headers_of(rpc)
        with self._service.request(headers, _client_of(rpc) if self._service.logs_requests else None) as request:
            request.trace(_SPAN_NAME, _SPAN_ATTRIBUTES)
            self.in_progress += 1
            try:
                response = await self._predict(rpc, headers, request)
            except asyncio.CancelledError:
                if (left_s := rpc.time_remaining()) is not None and left_s < _AT_DEADLINE_S:
                    request.status = 504
                raise
            except Exception as error:
                request.status, _, message = explained(error, BAD_VALUE_IS_400)
                request.error = error
                retry = (("retry-after", str(error.retry_after_s)),) if isinstance(error, OverloadedError) else ()
            else:
                request.status = 200
                rpc.set_trailing_metadata(_trailers(request))
                return response
            finally:
                self.in_progress -= 1
        return await refuse(rpc, request.status, message, _trailers(request) + retry)

    async def _predict(self, rpc: Rpc, headers: dict[bytes, bytes], request: ServiceRequest) -> bytes:
        service = self._service
        self._guard.require_allowed(headers)
        request.admit(None)
        if self.in_progress > (limit := service.settings.max_connections):
            raise OverloadedError(f"there are more calls at once than max_connections ({limit})", 1)
        if self.paused:
            await self.paused.wait()
        message = await self._arrivals.receive(rpc)
        request.memory.grow(len(message))
        head, raws = split_raw_contents(message)
        request.memory.grow(_PARSED_SIZE * len(head))

        async def read() -> Any:
            # Binary numbers need no parsing, however many there are.
            if len(message) <= QUICK_BODY_BYTES or (len(head) <= QUICK_BODY_BYTES and b"BYTES" not in head):
                return read_request(head, raws, service, request)
            return await in_thread(pool_for(len(message)), read_request, head, raws, service, request)

        call, asked = await request.when_loaded(read)
        result = await request.predict(call)
        if result.size_bytes <= QUICK_RESULT_BYTES:
            return write_response(result, asked)
        return await in_thread(pool_for(result.size_bytes), write_response, result, asked)


def _client_of(rpc: Rpc) -> tuple[str, int]:
    return unquote(rpc.peer()).partition(":")[2].rpartition(":")[0].strip("[]"), 0


def _trailers(request: ServiceRequest) -> Trailers:
    return ("x-request-id", request.id), *([("x-model-version", request.version)] if request.version else [])
