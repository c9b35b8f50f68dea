"""A worker process. The server starts it; see ortserve.workers."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys

import uvloop

from ortserve.child import end_with_parent
from ortserve.cli.logs import configure_logging
from ortserve.cli.process import prepare_to_serve
from ortserve.protocols import all_protocols
from ortserve.protocols.grpc import grpc_server
from ortserve.serving.repository import Repository
from ortserve.serving.service import Service
from ortserve.web.acceptor import Acceptor
from ortserve.web.app import App
from ortserve.web.forwarding import forwarding
from ortserve.web.server import http_server
from ortserve.workers.board import Board
from ortserve.workers.messages import Start
from ortserve.workers.mirror import Mirror


async def _work(start: Start) -> None:
    for descriptor in (start.channel, start.listener, start.board):  # a program that a hook starts must not keep them
        os.set_inheritable(descriptor, False)
    board = Board(start.board, start.column)
    service = Service(Repository([], start.settings, used_memory=board.memory()))
    prepare_to_serve(service.memory)
    mirror = Mirror(service.repository, board)
    app = App(service, all_protocols(service), forwarding(mirror.ask))
    server = http_server(service, app, grpc_server(service, mirror.ask), board.connections())
    signal.signal(signal.SIGTERM, server.handle_exit)  # systemd sends it to every process of a service

    def on_exit(drains: bool) -> None:
        return server.handle_exit(signal.SIGTERM, None) if drains else server.stop()

    await mirror.connect(socket.socket(fileno=start.channel), on_exit)
    listener = socket.socket(fileno=start.listener)
    await server.serve_from(Acceptor(listener, board.connections(), board.arriving_connections()))
    mirror.on_report()
    await asyncio.sleep(0.01)
    if service.tracer:
        service.tracer.close()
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
