"""Every call but ModelInfer. The REST route of the same meaning answers it, so the two transports cannot differ."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import orjson
from google.protobuf.json_format import ParseDict
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from ortserve.callers import Caller
from ortserve.errors import RequestError, TooLargeError, UnknownModelError, quoted
from ortserve.protocols.grpc.arrivals import Arrivals
from ortserve.protocols.grpc.messages import POOL, SERVICE, message_class, parsed
from ortserve.protocols.grpc.transport import Rpc, headers_of, refuse
from ortserve.service import Service
from ortserve.statuses import explained
from ortserve.web.cross_site import CrossSiteGuard
from ortserve.web.forwarding import Ask, call_route
from ortserve.web.protocol import QUICK_BODY_BYTES

_WATCH_EVERY_S = 1
_MOST_WATCHES = 500
_LIVE = "/v2/health/live"
_READY = "/v2/health/ready"
_HEALTH_PATHS = {"": _READY, SERVICE.full_name: _READY, "liveness": _LIVE}


class _Route(NamedTuple):
    path: str
    field: str | None = None  # the response's field that holds the route's body, unless that is the whole response
    is_yes_or_no: bool = False  # a 404 or 503 from the route is the answer "no", and not an error


ROUTES = {
    "ServerLive": _Route(_LIVE, is_yes_or_no=True),
    "ServerReady": _Route(_READY, is_yes_or_no=True),
    "ServerMetadata": _Route("/v2"),
    "ModelReady": _Route("/v2/models/{}/ready", is_yes_or_no=True),
    "ModelMetadata": _Route("/v2/models/{}"),
    "ModelConfig": _Route("/v2/models/{}/config", "config"),
    "ModelStatistics": _Route("/v2/models/{}/stats"),
    "RepositoryIndex": _Route("/v2/repository/index", "models"),
    "RepositoryModelLoad": _Route("/v2/repository/models/{}/load"),
    "RepositoryModelUnload": _Route("/v2/repository/models/{}/unload"),
}


async def answer_by_route(
    service: Service, guard: CrossSiteGuard, arrivals: Arrivals, ask: Ask, method: str, requests: Any, rpc: Rpc
) -> bytes:
    route = ROUTES[method]
    response = message_class(f"{method}Response")()
    headers = headers_of(rpc)
    try:
        guard.require_allowed(headers)
        if route.path in (_LIVE, _READY):  # these need no key, and their messages are empty
            status, body = await call_route(ask, route.path)
        else:
            caller = service.authorize(headers)
            request = _small_request(message_class(f"{method}Request"), await arrivals.receive(rpc))
            status, body = await _ask(service, ask, caller, method, request)
        content = orjson.loads(body)
    except RequestError as error:
        status, _, text = explained(error)
        content = {"error": text}
    if status == 200:
        ParseDict({route.field: content} if route.field else content, response, ignore_unknown_fields=True)
    elif not (route.is_yes_or_no and status in (404, 503)):
        await refuse(rpc, status, content["error"])
    return bytes(response.SerializeToString())


def _small_request(kind: Any, message: bytes | None) -> Any:
    if message is None:
        return None
    if len(message) > QUICK_BODY_BYTES:
        raise TooLargeError("the message is far too large for this call, which takes no model or config")
    return parsed(kind, message)


async def _next_request(arrivals: Arrivals, kind: Any, rpc: Rpc) -> Any:
    """The next request to the health or reflection service. None at the end of the stream."""
    try:
        return _small_request(kind, await arrivals.next_message(rpc))
    except RequestError as error:
        status, _, text = explained(error)
    return await refuse(rpc, status, text)  # its traceback outlives the call, so nothing here may hold the message


async def reflect(arrivals: Arrivals, services: Sequence[str], requests: Any, rpc: Rpc) -> AsyncIterator[Any]:
    """gRPC's own reflection, with its messages counted like any other."""

    async def counted() -> AsyncIterator[Any]:
        while (request := await _next_request(arrivals, ServerReflectionRequest, rpc)) is not None:
            yield request

    async for response in reflection.aio.ReflectionServicer(services, POOL).ServerReflectionInfo(counted(), rpc):
        yield response


async def _ask(service: Service, ask: Ask, caller: Caller, method: str, request: Any) -> tuple[int, bytes]:
    path = ROUTES[method].path
    if method == "RepositoryIndex":
        return await call_route(ask, path, caller, body=orjson.dumps({"ready": request.ready}))
    if method.startswith("Repository"):
        if not (name := request.model_name or request.repository_name) or "/" in name:
            raise UnknownModelError(f"the served folders have no model {quoted(name)}")
        return await call_route(
            ask, path.format(name), caller, body=orjson.dumps({"parameters": dict.fromkeys(request.parameters)})
        )
    if method == "ServerMetadata":
        return await call_route(ask, path, caller)
    if method == "ModelStatistics" and not request.name:
        return await call_route(ask, "/v2/models/stats", caller)
    service.routes().seen_by(caller.models).find(request.name)  # so only a model's name gets into the path
    return await call_route(ask, path.format(request.name), caller, {"version": request.version})


class Health:
    """grpc.health.v1. The service `liveness` is /health/live; the empty name and the protocol's are /health/ready."""

    def __init__(self, arrivals: Arrivals, ask: Ask) -> None:
        self._arrivals = arrivals
        self._ask = ask
        self._watches = 0

    async def check(self, requests: Any, rpc: Rpc) -> Any:
        if (service := await self._service_named(rpc)) not in _HEALTH_PATHS:
            await refuse(rpc, 404, f"there is no service {quoted(service)}")
        return await self._status(service)

    async def watch(self, requests: Any, rpc: Rpc) -> AsyncIterator[Any]:
        service = await self._service_named(rpc)
        if self._watches >= _MOST_WATCHES:
            await refuse(rpc, 429, f"there are {_MOST_WATCHES} watches already; use Check")
        sent = None
        self._watches = self._watches + 1
        try:
            while True:
                if (status := await self._status(service)) != sent:
                    yield (sent := status)
                await asyncio.sleep(_WATCH_EVERY_S)
        finally:
            self._watches -= 1

    async def _service_named(self, rpc: Rpc) -> str:
        request = await _next_request(self._arrivals, HealthCheckRequest, rpc)
        return "" if request is None else str(request.service)

    async def _status(self, service: str) -> Any:
        if service not in _HEALTH_PATHS:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        status, _ = await call_route(self._ask, _HEALTH_PATHS[service])
        return HealthCheckResponse(status="SERVING" if status == 200 else "NOT_SERVING")
