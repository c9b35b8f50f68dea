"""Every call but ModelInfer. The REST route of the same meaning answers it, so the two transports cannot differ."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import orjson
from google.protobuf.json_format import ParseDict
from grpc_health.v1.health_pb2 import HealthCheckResponse

from ortserve.errors import RequestError, TooLargeError, UnknownModelError, quoted
from ortserve.protocols.grpc.messages import SERVICE, message_class, parsed
from ortserve.protocols.grpc.transport import Rpc, headers_of, receive, refuse
from ortserve.serving.service import Service
from ortserve.web.errors import explained
from ortserve.web.forwarding import Ask, call_route
from ortserve.web.protocol import QUICK_BODY_BYTES

_WATCH_EVERY_S, _MOST_WATCHES = 1, 500
_LIVE, _READY = "/v2/health/live", "/v2/health/ready"
_HEALTH_PATHS = {"": _READY, SERVICE.full_name: _READY, "liveness": _LIVE}


class _Route(NamedTuple):
    path: str
    field: str | None = None  # of the response, if the route's body is only that
    is_yes_or_no: bool = False  # so that a refusal is the answer "no"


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


async def answer_by_route(service: Service, ask: Ask, method: str, requests: Any, rpc: Rpc) -> bytes:
    route, response = ROUTES[method], message_class(f"{method}Response")()
    try:
        if route.path in (_LIVE, _READY):  # these need no key, and their messages are empty
            status, body = await call_route(ask, route.path)
        else:
            service.authorize(headers_of(rpc).get(b"authorization", b""))
            if len(message := await receive(rpc, service.settings)) > QUICK_BODY_BYTES:
                raise TooLargeError("the message is far too large for this call, which takes no model or config")
            status, body = await _ask(service, ask, method, parsed(message_class(f"{method}Request"), message))
        content = orjson.loads(body)
    except RequestError as error:
        status, _, text = explained(error)
        content = {"error": text}
    if status == 200:
        ParseDict({route.field: content} if route.field else content, response, ignore_unknown_fields=True)
    elif not (route.is_yes_or_no and status in (404, 503)):
        await refuse(rpc, status, content["error"])
    return bytes(response.SerializeToString())


async def _ask(service: Service, ask: Ask, method: str, request: Any) -> tuple[int, bytes]:
    path = ROUTES[method].path
    if method == "RepositoryIndex":
        return await call_route(ask, path, body=orjson.dumps({"ready": request.ready}))
    if method.startswith("Repository"):
        if not (name := request.model_name or request.repository_name) or "/" in name:
            raise UnknownModelError(f"the served folders have no model {quoted(name)}")
        return await call_route(
            ask, path.format(name), body=orjson.dumps({"parameters": dict.fromkeys(request.parameters)})
        )
    if method == "ServerMetadata":
        return await call_route(ask, path)
    if method == "ModelStatistics" and not request.name:
        return await call_route(ask, "/v2/models/stats")
    service.repository.find(request.name)  # so only a model's name gets into the path
    return await call_route(ask, path.format(request.name), {"version": request.version})


class Health:
    """grpc.health.v1. The service `liveness` is /health/live; the empty name and the protocol's are /health/ready."""

    def __init__(self, ask: Ask) -> None:
        self._ask, self._watches = ask, 0

    async def check(self, request: Any, rpc: Rpc) -> Any:
        if request.service not in _HEALTH_PATHS:
            await refuse(rpc, 404, f"there is no service {quoted(request.service)}")
        return await self._status(request.service)

    async def watch(self, request: Any, rpc: Rpc) -> AsyncIterator[Any]:
        if self._watches >= _MOST_WATCHES:
            await refuse(rpc, 429, f"there are {_MOST_WATCHES} watches already; use Check")
        sent, self._watches = None, self._watches + 1
        try:
            while True:
                if (status := await self._status(request.service)) != sent:
                    yield (sent := status)
                await asyncio.sleep(_WATCH_EVERY_S)
        finally:
            self._watches -= 1

    async def _status(self, service: str) -> Any:
        if service not in _HEALTH_PATHS:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        status, _ = await call_route(self._ask, _HEALTH_PATHS[service])
        return HealthCheckResponse(status="SERVING" if status == 200 else "NOT_SERVING")
