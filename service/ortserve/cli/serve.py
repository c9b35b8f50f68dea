"""`ortserve serve`."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

from ortserve.cli.process import prepare_to_serve
from ortserve.cli.tables import print_served
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.protocols import all_protocols
from ortserve.protocols.grpc import grpc_server, reserve_port
from ortserve.runtime.ort import onnxruntime
from ortserve.serving.control import Control
from ortserve.serving.lifecycle import Lifecycle
from ortserve.serving.repository import Repository
from ortserve.serving.service import Service
from ortserve.serving.warning_log import WarningLog
from ortserve.serving.watcher import Watcher
from ortserve.storage.downloads import Downloads
from ortserve.web.app import App
from ortserve.web.forwarding import answer_forwarded
from ortserve.web.server import address, http_server, listen
from ortserve.workers.board import Board
from ortserve.workers.count import worker_count
from ortserve.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_HEARTBEAT_S = 15


def run_server(selection: Selection, settings: Settings) -> int:
    """Answers health checks at once, and each model as soon as it is ready. Returns the exit status."""
    warnings = WarningLog()
    logging.getLogger("ortserve").addHandler(warnings)
    if settings.grpc_port is not None:
        settings = settings.model_copy(update={"grpc_port": reserve_port(settings.host, settings.grpc_port)})
    downloads, may_change = Downloads(settings), settings.watch or settings.allow_control
    local = downloads.fetch_selection(selection, may_lack=may_change)
    watcher = Watcher(selection, downloads) if settings.watch else None
    entries = local.entries(may_be_empty=may_change)
    workers = worker_count(settings, [version for entry in entries for version in entry.versions().values()])
    board = Board.create(workers) if workers > 1 else None
    repository = Repository(entries, settings, used_memory=board.memory() if board else None, warnings=warnings)
    lifecycle = Lifecycle(repository, downloads=downloads)
    onnxruntime()  # with no wheel, or two, say so once and not for each model
    service = Service(repository, Control(selection, lifecycle) if settings.allow_control else None)
    prepare_to_serve(repository.memory)
    app = App(service, all_protocols(service))
    grpc = None if board else grpc_server(service, partial(answer_forwarded, app.answer_other))
    alone = http_server(service, app, grpc)  # with workers too, so that a bad certificate stops the start
    server = WorkerPool(repository, app.answer_other, board, "ortserve.cli.worker") if board else alone
    # Having finished its requests, uvicorn raises the signal again; by default that would kill us before we clean up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    listener = listen(settings.host, settings.port)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{address(host, listener.getsockname()[1])}"
    log.info("listening on %s%s", url, f" with {workers} workers" if board else "")
    if settings.grpc_port:
        log.info("gRPC is on %s", address(host, settings.grpc_port))

    changed = threading.Event()
    lifecycle.start_loading(changed.set)
    threading.Thread(target=_report_loading, args=(repository, changed, server.stop, url), daemon=True).start()
    if watcher:
        watcher.start(lifecycle)
    try:
        server.run([listener])
    finally:
        if watcher:
            watcher.stop()
        ended = lifecycle.close()
        if repository.tracer:
            repository.tracer.close()
    if not ended:  # a normal exit would wait for a stuck thread, or unload ONNX Runtime under it and crash
        os._exit(int(repository.broken))
    return int(repository.broken)


def _report_loading(repository: Repository, changed: threading.Event, stop: Callable[[], None], url: str) -> None:
    started = time.monotonic()
    while not (repository.settled or repository.broken):
        if not changed.wait(_HEARTBEAT_S):
            busy = [
                f"{name} ({model.stage})"
                for name, model in repository.models.items()
                if model.stage and not model.stage.startswith("waiting")
            ]
            log.info("still loading after %d s: %s", time.monotonic() - started, ", ".join(busy))
        changed.clear()
    if repository.broken:
        stop()
    elif repository.settings.log_format == "json":
        log.info("serving %s", ", ".join(each.id.model for each in repository.deployments()) or "nothing")
    else:
        print_served(repository, url)
