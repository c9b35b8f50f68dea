"""The Open Inference Protocol over gRPC. Only this module imports without the `grpc` extra."""

import os
import socket
import sys
from typing import TYPE_CHECKING

from ortserve.extras import require_extra
from ortserve.service import Service
from ortserve.web.forwarding import Ask
from ortserve.web.server import bind

if TYPE_CHECKING:
    from ortserve.protocols.grpc.server import GrpcServer


def reserve_port(host: str, port: int) -> int:
    """Binds the port and returns its number, for the workers to share.

    It raises if the port is in use, whereas gRPC alone would silently share the port with another server.
    """
    require_extra("grpc", "--grpc-port", "grpc", "grpc_health", "grpc_reflection")
    reserved = bind(host, port, "--grpc-port")
    number: int = reserved.getsockname()[1]
    if sys.platform == "linux":
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.detach()  # it stays open until the process ends
    reserved.close()
    return number


def grpc_server(service: Service, ask: Ask) -> "GrpcServer | None":
    if service.settings.grpc_port is None:
        return None
    # Builds and trials fork only to start another program. With fork support, gRPC would log each as a problem.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    from ortserve.protocols.grpc.server import GrpcServer

    return GrpcServer(service, ask)
