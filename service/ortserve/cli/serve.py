"""`ortserve serve`."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from functools import partial

from ortserve.assembly import Assembly
from ortserve.cli.process import prepare_to_serve
from ortserve.cli.tables import print_served
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.errors import listed
from ortserve.protocols import all_protocols
from ortserve.protocols.grpc import grpc_server, reserve_port
from ortserve.web.app import App
from ortserve.web.forwarding import answer_forwarded
from ortserve.web.server import address, http_server, listen, new_event_loop
from ortserve.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_HEARTBEAT_S = 15


def run_server(selection: Selection, settings: Settings) -> int:
    """Answers health checks at once, and each model as soon as it is ready. Returns the exit status."""
    if settings.grpc_port is not None:
        settings = settings.model_copy(update={"grpc_port": reserve_port(settings.host, settings.grpc_port)})
    assembly = Assembly(selection, settings)
    prepare_to_serve(assembly.service.memory)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        status = runner.run(_serve(assembly))
        if assembly.has_stuck_threads:  # a normal exit would wait for one, or unload ONNX Runtime under it and crash
            os._exit(status)
    return status


async def _serve(assembly: Assembly) -> int:
    service = assembly.service
    settings = service.settings
    publisher = assembly.publisher
    app = App(service, all_protocols(service))
    grpc = None if publisher else grpc_server(service, partial(answer_forwarded, app.answer_other))
    # This server is made even if workers will serve in its place, so that a bad certificate stops the start.
    alone = http_server(service, app, grpc, assembly.registry.start_draining)
    pool = publisher and WorkerPool(service, assembly.registry, publisher, app.answer_other, "ortserve.cli.worker")
    server = pool or alone
    # Having finished its requests, uvicorn raises the signal again; by default that would kill us before we clean up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    listener = listen(settings.host, settings.port)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{address(host, listener.getsockname()[1])}"
    log.info("listening on %s%s", url, f" with {publisher.totals.workers} workers" if publisher else "")
    if settings.grpc_port:
        log.info("gRPC is on %s", address(host, settings.grpc_port))
    async with assembly.running():
        reporting = asyncio.create_task(_report_start(assembly, server.stop, url))
        try:
            await server.serve([listener])
        finally:
            reporting.cancel()
        return int(bool(service.routes().fatal_error or (pool and pool.has_failed)))


async def _report_start(assembly: Assembly, stop: Callable[[], None], url: str) -> None:
    started = time.monotonic()
    while True:
        try:
            await asyncio.wait_for(assembly.until_started(), _HEARTBEAT_S)
            break
        except TimeoutError:
            models = assembly.registry.routes.models.items()
            busy = [
                f"{name} ({x.stage})"
                for name, x in models
                if x.is_starting and x.stage and not x.stage.startswith("waiting")
            ]
            log.info("still loading after %d s: %s", time.monotonic() - started, ", ".join(busy))
    routes = assembly.registry.routes
    settings = assembly.service.settings
    if routes.fatal_error:
        stop()
    elif settings.log_format == "json":
        log.info("serving %s", listed(name for name, each in routes.models.items() if each.can_answer) or "nothing")
    else:
        print_served(routes, url, has_key=settings.needs_key)
