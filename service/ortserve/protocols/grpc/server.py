"""The gRPC server, on the event loop of the HTTP one."""

import asyncio
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ortserve.protocols.grpc.arrivals import Arrivals
from ortserve.protocols.grpc.infer import ModelInfer
from ortserve.protocols.grpc.messages import POOL, SERVICE
from ortserve.protocols.grpc.status import ROUTES, Health, answer_by_route, reflect
from ortserve.service import Service
from ortserve.web.cross_site import CrossSiteGuard
from ortserve.web.forwarding import Ask
from ortserve.web.server import address

_HEALTH = "grpc.health.v1.Health"
_LARGEST_OPTION = 2**31 - 1
_SPARE = 1000  # connections and calls, so that a full server still answers health checks
_IDLE_MS = 300_000
_PAUSE_S = 0.3
_SENDING_S = 3  # for the last responses to leave. A stream that a client keeps open, such as a watch, ends after it


class GrpcServer:
    def __init__(self, service: Service, ask: Ask) -> None:
        self._service = service
        self._ask = ask
        self._guard = CrossSiteGuard(service.settings)
        self._arrivals = Arrivals(service.settings, service.memory)
        self._infer = ModelInfer(service, self._guard, self._arrivals)

    async def start(self) -> None:
        settings = self._service.settings
        options = {
            "grpc.max_receive_message_length": min(settings.max_body_bytes, _LARGEST_OPTION),
            "grpc.max_allowed_incoming_connections": min(settings.max_connections + _SPARE, _LARGEST_OPTION),
            "grpc.max_connection_idle_ms": _IDLE_MS,
            # Otherwise gRPC widens its windows, and takes megabytes of each call before `Arrivals` has seen it.
            "grpc.http2.bdp_probe": 0,
            # gRPC's own rule disconnects a client whose keep-alive pings are less than five minutes apart.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 5000,
        }
        self._server = server = grpc.aio.server(
            handlers=[self._inference_handler(), self._health_handler(), self._reflection_handler()],
            options=list(options.items()),
            maximum_concurrent_rpcs=settings.max_connections + _SPARE,
        )
        for module in (health_pb2, reflection_pb2):
            POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        where = address(settings.host, settings.grpc_port or 0)
        if certificate := settings.ssl_certfile:
            pair = (settings.ssl_keyfile or certificate).read_bytes(), certificate.read_bytes()
            server.add_secure_port(where, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(where)
        await server.start()

    async def finish(self) -> None:
        """Takes no more calls, and answers those in progress.

        gRPC cancels a call that it has received but not yet handed over, and clients do not retry that. So calls are
        held for a moment first, since a client that is waiting for an answer sends no new call.
        """
        self._infer.paused = resume = asyncio.Event()
        try:
            await asyncio.sleep(_PAUSE_S)
            stopping = asyncio.create_task(self._server.stop(_LARGEST_OPTION))
            await asyncio.sleep(0.05)
            resume.set()
            while self._infer.in_progress:
                await asyncio.sleep(0.02)
            await asyncio.wait([stopping], timeout=_SENDING_S)
        finally:
            await self._server.stop(None)

    def _inference_handler(self) -> Any:
        """Unary calls are registered as streams, so that they start before their message and `Arrivals` reads it."""
        answer = partial(answer_by_route, self._service, self._guard, self._arrivals, self._ask)
        handlers = {name: grpc.stream_unary_rpc_method_handler(partial(answer, name)) for name in ROUTES}
        handlers["ModelInfer"] = grpc.stream_unary_rpc_method_handler(self._infer.answer)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    def _health_handler(self) -> Any:
        health = Health(self._arrivals, self._ask)
        serialize = health_pb2.HealthCheckResponse.SerializeToString
        handlers = {
            "Check": grpc.stream_unary_rpc_method_handler(health.check, response_serializer=serialize),
            "Watch": grpc.stream_stream_rpc_method_handler(health.watch, response_serializer=serialize),
        }
        return grpc.method_handlers_generic_handler(_HEALTH, handlers)

    def _reflection_handler(self) -> Any:
        handler = grpc.stream_stream_rpc_method_handler(
            partial(reflect, self._arrivals, [SERVICE.full_name, _HEALTH, reflection.SERVICE_NAME]),
            response_serializer=reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        return grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, {"ServerReflectionInfo": handler})
