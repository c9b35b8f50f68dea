"""`ortserve serve`."""

import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

import uvicorn

from ortserve.api.app import create_app
from ortserve.api.connection import guarded_protocol
from ortserve.cli.tables import print_served
from ortserve.config.discovery import discover
from ortserve.config.server import Settings
from ortserve.errors import ConfigError
from ortserve.runtime.ort import onnxruntime
from ortserve.serving.repository import Repository
from ortserve.serving.watcher import Watcher

log = logging.getLogger(__name__)

_HEARTBEAT_S = 15
_KEEP_ALIVE_S = 75  # longer than proxies keep theirs, or they would reuse a connection just as we close it


class _Server(uvicorn.Server):
    def __init__(self, repository: Repository) -> None:
        settings, self._repository = repository.settings, repository
        config = uvicorn.Config(
            create_app(repository),
            http=guarded_protocol(settings.upload_seconds),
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
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._repository.draining = True
        if sig == signal.SIGTERM:  # Ctrl-C has no load balancer to wait for
            self.config.timeout_lame_duck = math.ceil(self._repository.settings.drain_seconds)
        super().handle_exit(sig, frame)


def run_server(targets: Sequence[str], settings: Settings) -> int:
    """Answers health checks at once, and each model as soon as it is ready. Returns the exit status."""
    watcher = Watcher(targets, settings.model) if settings.watch else None
    repository = Repository(discover(targets, settings.model, may_be_empty=settings.watch), settings)
    onnxruntime()  # with no wheel, or two, say so once and not for each model
    server = _Server(repository)
    # Having finished its requests, uvicorn raises the signal again; by default that would kill us before we clean up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    _allow_many_connections()
    listener = _listen(settings.host, settings.port)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("listening on %s", url)

    changed = threading.Event()
    repository.start_loading(changed.set)
    threading.Thread(target=_report_loading, args=(repository, changed, server, url), daemon=True).start()
    if watcher:
        watcher.start(repository)
    try:
        server.run([listener])
    finally:
        if watcher:
            watcher.stop()
        ended = repository.close()
        if watcher:
            watcher.join()
    if not ended:  # a normal exit would unload ONNX Runtime under the stuck thread, and crash
        os._exit(int(repository.broken))
    return int(repository.broken)


def _allow_many_connections() -> None:
    """A full queue holds a connection for each request, and the usual soft limit is 1,024 files."""
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --port or --host"
        ) from error


def _report_loading(repository: Repository, changed: threading.Event, server: uvicorn.Server, url: str) -> None:
    started = time.monotonic()
    while not (repository.settled or repository.broken):
        if not changed.wait(_HEARTBEAT_S):
            busy = [
                f"{name} ({slot.stage})"
                for name, slot in repository.slots.items()
                if slot.stage and not slot.stage.startswith("waiting")
            ]
            log.info("still loading after %d s: %s", time.monotonic() - started, ", ".join(busy))
        changed.clear()
    if repository.broken:
        server.should_exit = True
    elif repository.settings.log_format == "json":
        log.info("serving %s", ", ".join(name for name, slot in repository.slots.items() if slot.model) or "nothing")
    else:
        print_served(repository, url)
