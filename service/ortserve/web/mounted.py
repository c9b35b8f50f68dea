"""The ASGI app that another program mounts, or gives to its own ASGI server."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ortserve.errors import NotReadyError
from ortserve.web.errors import OWN_ERRORS

_NOT_RUNNING = "ortserve is not running; give its `lifespan` to your app, as in FastAPI(lifespan=server.lifespan)"


class MountedApp:
    def __init__(
        self, running: Callable[[], ASGIApp | None], lifespan: Callable[[Any], AbstractAsyncContextManager[None]]
    ) -> None:
        """`running` gives the real app, which exists only within the `lifespan`."""
        self._running = running
        self._others = Router(lifespan=lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._others(scope, receive, send)
        app = self._running() or OWN_ERRORS.reply(NotReadyError(_NOT_RUNNING))
        return await app(scope, receive, send)
