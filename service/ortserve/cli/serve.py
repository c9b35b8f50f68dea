"""`ortserve serve`."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Sequence

import uvicorn

from ortserve.api.app import create_app
from ortserve.cli.tables import print_served
from ortserve.config.discovery import discover
from ortserve.config.server import Settings
from ortserve.errors import ConfigError
from ortserve.runtime.ort import onnxruntime
from ortserve.serving.repository import Repository

log = logging.getLogger(__name__)

_HEARTBEAT_S = 15


def run_server(targets: Sequence[str], settings: Settings) -> int:
    """Answers health checks at once, and each model as soon as it is ready. Returns the exit status."""
    entries = discover(targets, settings.model)
    onnxruntime()  # with no wheel, or two, say so once and not for each model
    listener = _listen(settings.host, settings.port)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("listening on %s", url)

    repository = Repository(entries, settings)
    changed = threading.Event()
    repository.start_loading(changed.set)
    config = uvicorn.Config(
        create_app(repository), log_config=None, access_log=False, lifespan="off", ws="none", proxy_headers=False
    )
    server = uvicorn.Server(config)
    threading.Thread(target=_report_loading, args=(repository, changed, server, url), daemon=True).start()
    # Having finished its requests, uvicorn raises the signal again; by default that would kill us before we clean up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    try:
        server.run([listener])
    finally:
        repository.close()
    return 1 if repository.broken else 0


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
                if slot.state == "loading" and not slot.stage.startswith("waiting")
            ]
            log.info("still loading after %d s: %s", time.monotonic() - started, ", ".join(busy))
        changed.clear()
    if repository.broken:
        server.should_exit = True
    else:
        print_served(repository, url)
