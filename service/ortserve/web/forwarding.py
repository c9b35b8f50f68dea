"""Carries a request that is no prediction from a worker to the server's own process, which alone has the answer."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlencode

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ortserve.callers import NOBODY, Caller
from ortserve.web.access import CALLER
from ortserve.web.protocol import QUICK_BODY_BYTES

_MOST_AT_ONCE = 16  # each answer is held whole

AsgiApp = ASGIApp  # for the packages that do not import Starlette


class Forwarded(NamedTuple):
    scope: dict[str, Any]
    body: bytes  # cut just past QUICK_BODY_BYTES, which is the most that any of these routes takes


Ask = Callable[[Forwarded], Awaitable[list[Message]]]


async def call_route(
    ask: Ask, path: str, caller: Caller = NOBODY, query: dict[str, str] | None = None, body: bytes | None = None
) -> tuple[int, bytes]:
    """For another transport, which has checked the key. Returns the status and the body."""
    scope: dict[str, Any] = {"type": "http", "method": "GET" if body is None else "POST", "path": path, "headers": []}
    scope[CALLER] = caller
    start, content = await ask(Forwarded(scope | {"query_string": urlencode(query or {}).encode()}, body or b""))
    return start["status"], content["body"]


def forwarding(ask: Ask) -> AsgiApp:
    """An ASGI app for a worker, which passes each request to the server's process through `ask`."""
    places = asyncio.Semaphore(_MOST_AT_ONCE)

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        body = b""
        more = scope["method"] == "POST"
        while more and len(body) <= QUICK_BODY_BYTES:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body = body + message["body"]
            more = message["more_body"]
        async with places:
            messages = await ask(Forwarded({**scope, "state": {}}, body))
        for message in messages:
            await send(message)

    return forward


async def answer_forwarded(routes: AsgiApp, request: Forwarded) -> list[Message]:
    """Answers a forwarded request in the server's process, and returns the reply's ASGI messages."""
    received: asyncio.Queue[Message] = asyncio.Queue()
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    received.put_nowait({"type": "http.request", "body": request.body, "more_body": False})
    with suppress(Exception):  # Starlette raises an error again after its handler has logged and answered it
        await routes(request.scope, received.get, send)
    # In one piece, so that the connection counts all that a slow reader makes the worker hold.
    return [*sent[:1], {"type": "http.response.body", "body": b"".join(each["body"] for each in sent[1:])}]
