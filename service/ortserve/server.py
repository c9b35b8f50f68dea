"""`ortserve.Server`: the whole HTTP API inside your own ASGI app."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ortserve.assembly import Assembly
from ortserve.config.server import Settings, load_settings
from ortserve.errors import ConfigError, OrtserveError, quoted
from ortserve.protocols import all_protocols
from ortserve.web.app import App, with_cors
from ortserve.web.forwarding import AsgiApp
from ortserve.web.mounted import MountedApp

# These belong to whoever owns the process and its socket.
_NOT_OURS = {
    "host",
    "port",
    "grpc_port",
    "workers",
    "ssl_certfile",
    "ssl_keyfile",
    "drain_seconds",
    "max_connections",
    "upload_seconds",
    "log_level",
    "log_format",
}


class Server:
    """Serves what `ortserve serve` would, and takes its flags as keywords.

    server = ortserve.Server("models", precision="auto")
    app = fastapi.FastAPI(lifespan=server.lifespan)
    app.mount("/ml", server.app)
    """

    def __init__(self, *targets: str | os.PathLike[str], **flags: Any) -> None:
        if unknown := flags.keys() - Settings.model_fields.keys():
            raise ConfigError(f"Server has no keyword {quoted(min(unknown))}; it takes the flags of `ortserve serve`")
        if not_ours := flags.keys() & _NOT_OURS:
            raise ConfigError(f"{min(not_ours)} has no effect on a Server; set it on the program that runs your app")
        self._settings = load_settings(**flags, workers=1)
        self._selection = self._settings.selection([os.fspath(each) for each in targets] or ["./models"])
        self._running: AsgiApp | None = None
        self._is_in_use = False
        self.app: AsgiApp = MountedApp(lambda: self._running, self.lifespan)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Enters once the models are ready, and frees them at the end. It raises if one fails that is not optional."""
        if self._is_in_use:
            raise OrtserveError("this Server is running already; make one for each event loop")
        self._is_in_use = True
        try:
            assembly = await asyncio.to_thread(Assembly, self._selection, self._settings)
            async with assembly.running():
                await assembly.until_started()
                if error := assembly.registry.routes.fatal_error:
                    raise OrtserveError(error)
                own_app = App(assembly.service, all_protocols(assembly.service), is_mounted=True)
                self._running = with_cors(own_app, self._settings.cors_origin)
                yield
        finally:
            self._running = None
            self._is_in_use = False
