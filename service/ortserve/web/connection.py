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
    is_over_limit: bool  # it is one too many, and may only ask for health
    waiting: "set[asyncio.Task[Any] | None]"  # these are cancelled when it is lost

    def whole_body(self, scope: Scope) -> bytes | None:
        """A body that has arrived in full, as most have by the time that they are asked for."""

    def direct_sender(self, scope: Scope) -> Callable[[Reply], None] | None:
        """If it can now, a function that sends a reply in one system call."""


def connection_of(scope: Scope) -> Connection | None:
    return scope["state"].get(STATE_KEY) if "state" in scope else None
