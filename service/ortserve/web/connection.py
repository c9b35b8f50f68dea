"""What ortserve's own HTTP server tells the app about a connection. On any other ASGI server, the app does without.

docs/performance.md has what its two short cuts gain.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from starlette.types import Scope

from ortserve.web.errors import Reply

STATE_KEY = "ortserve.connection"


class Connection(Protocol):
    is_over_limit: bool  # it is beyond max_connections, so it gets only health checks and metrics
    waiting: "set[asyncio.Task[Any] | None]"  # the tasks to cancel when the connection is lost

    def whole_body(self, scope: Scope) -> bytes | None:
        """The request's body if it has arrived in full, as most have by now, and otherwise None."""

    def direct_sender(self, scope: Scope) -> Callable[[Reply], None] | None:
        """A function that sends the reply in one system call, or None if the reply must go through ASGI."""


def connection_of(scope: Scope) -> Connection | None:
    return scope["state"].get(STATE_KEY) if "state" in scope else None
