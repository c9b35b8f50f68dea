"""A worker process. The server starts it; see ortserve.workers."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys
from functools import partial

import uvloop

from ortserve.child import end_with_parent
from ortserve.cli.logs import configure_logging
from ortserve.cli.process import prepare_to_serve
from ortserve.pipeline.memory import MemoryBudget
from ortserve.protocols import all_protocols
from ortserve.protocols.grpc import grpc_server
from ortserve.service import Service
from ortserve.telemetry.metrics import Metrics
from ortserve.telemetry.tracing import open_tracer
from ortserve.web.acceptor import Acceptor
from ortserve.web.app import App
from ortserve.web.forwarding import forwarding
from ortserve.web.server import http_server
from ortserve.workers.messages import Start
from ortserve.workers.server_link import ServerLink
from ortserve.workers.shared_totals import SharedTotals


async def _work(start: Start) -> None:
    for descriptor in (start.channel, start.listener, start.totals):  # a program that a hook starts must not keep them
        os.set_inheritable(descriptor, False)

    def on_exit(drains: bool) -> None:
        return server.handle_exit(signal.SIGTERM, None) if drains else server.stop()

    settings = start.settings
    totals = SharedTotals(start.totals, start.column)
    memory = MemoryBudget(settings.max_queue_bytes, totals.memory())
    metrics = Metrics()
    prepare_to_serve(memory)
    link = ServerLink(settings, memory, metrics, totals, on_exit)
    # A batch may hold the rows of several workers, and has one span, so the server exports that.
    tracer = open_tracer(on_batch=partial(link.channel.send, "batch"))
    service = Service(settings, lambda: link.routes, link, link.callers, memory, metrics, tracer)
    app = App(service, all_protocols(service), forwarding(link.ask))
    server = http_server(service, app, grpc_server(service, link.ask), connections=totals.connections())
    signal.signal(signal.SIGTERM, server.handle_exit)  # systemd sends it to every process of a service
    await link.connect(socket.socket(fileno=start.channel))
    listener = socket.socket(fileno=start.listener)
    await server.serve_from(Acceptor(listener, totals.connections(), totals.arriving_connections()))
    link.on_report()
    await asyncio.sleep(0.01)
    if tracer:
        tracer.close()
    sys.stdout.flush()
    os._exit(0)  # a normal exit would wait for a hook that hangs


if __name__ == "__main__":
    end_with_parent()
    signal.signal(signal.SIGINT, lambda number, frame: None)  # the server gets it too, and decides what it means
    given: Start = pickle.load(sys.stdin.buffer)
    configure_logging(given.settings)
    try:
        uvloop.run(_work(given))
    except Exception:
        logging.getLogger("ortserve").exception("a worker failed")
        os._exit(1)
