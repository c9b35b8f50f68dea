"""Replies, and the form of an error in each protocol."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson
from starlette.types import Receive, Scope, Send

from ortserve import errors
from ortserve.statuses import STATUSES, Statuses, explained

PLAIN_TEXT = b"text/plain; charset=utf-8"


@dataclass(slots=True)
class Reply:
    """An ASGI response, at a fraction of the cost of Starlette's."""

    body: bytes
    status: int = 200
    content_type: bytes = b"application/json"
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)

    def all_headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"content-length", b"%d" % len(self.body)), (b"content-type", self.content_type), *self.headers]

    def head(self) -> dict[str, Any]:
        return {"type": "http.response.start", "status": self.status, "headers": self.all_headers()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(self.head())
        await send({"type": "http.response.body", "body": self.body})


@dataclass(frozen=True)
class ErrorFormat:
    body: Callable[[int, str, str], dict[str, Any]]  # from a status, a code and a message
    statuses: Statuses = field(default_factory=STATUSES.copy)

    def reply(self, error: BaseException) -> Reply:
        status, code, message = explained(error, self.statuses)
        reply = self.plain_reply(status, code, message)
        if status == 401:
            reply.headers.append((b"www-authenticate", b"Bearer"))
        if isinstance(error, errors.OverloadedError):
            reply.headers.append((b"retry-after", b"%d" % error.retry_after_s))
        return reply

    def plain_reply(self, status: int, code: str, message: str) -> Reply:
        return Reply(orjson.dumps(self.body(status, code, message)), status)


# The native API's, and that of any error that comes before a route is known.
OWN_ERRORS = ErrorFormat(lambda status, code, message: {"error": {"code": code, "message": message}})
