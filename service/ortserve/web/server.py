"""The HTTP server and its listening socket."""

import asyncio
import math
import os
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.loops.auto import auto_loop_factory

from ortserve.errors import ConfigError
from ortserve.pipeline.totals import SharedTotal
from ortserve.service import Service
from ortserve.web.app import with_cors
from ortserve.web.uvicorn_internals import DrainingServer, OtherServer, guarded_protocol

_KEEP_ALIVE_S = 75  # longer than a proxy's keep-alive, or it would reuse a connection just as we close it


def http_server(
    service: Service,
    app: ASGIApp,
    beside: OtherServer | None,
    on_signal: Callable[[], None] = lambda: None,
    connections: SharedTotal | None = None,
) -> DrainingServer:
    """Make it on the event loop. It adds to uvicorn the limits that an ASGI app cannot enforce."""
    settings = service.settings
    config = uvicorn.Config(
        with_cors(app, settings.cors_origin),
        http=guarded_protocol(settings, service.memory, connections or SharedTotal()),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        timeout_keep_alive=_KEEP_ALIVE_S,
        # By then every request has had its answer; this only cuts off clients that do not read theirs.
        timeout_graceful_shutdown=math.ceil(settings.upload_seconds + settings.timeout_ms / 1000) + 1,
    )
    try:
        config.load()
    except OSError as error:
        raise ConfigError(
            f"--ssl-certfile and --ssl-keyfile must be a certificate and its key, in PEM: {error}"
        ) from error
    return DrainingServer(config, settings.drain_seconds, on_signal, beside)


def new_event_loop() -> asyncio.AbstractEventLoop:
    """A uvloop event loop where uvloop is installed, and otherwise asyncio's."""
    return auto_loop_factory()()


def listen(host: str, port: int) -> socket.socket:
    _allow_many_connections()
    (listener := bind(host, port, "--port")).listen(2048)
    return listener


def bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        if os.name == "posix":  # so that a restart need not wait. On Windows it would let two servers share the port
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if ":" in host:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        bound.bind((host, port))
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {address(host, port)} ({error.strerror}); choose another {flag} or --host"
        ) from error
    return bound


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _allow_many_connections() -> None:
    """A full queue holds a connection for each request, and the usual soft limit is 1,024 files."""
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
