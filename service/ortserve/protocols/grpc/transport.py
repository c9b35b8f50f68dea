"""What every gRPC call shares: receiving its message, and ending with an error."""

import asyncio
from typing import Any, NoReturn

import grpc

from ortserve.config.server import Settings
from ortserve.errors import DeadlineError, MalformedBodyError

Rpc = Any  # grpc.aio.ServicerContext
Trailers = tuple[tuple[str, str], ...]

_LONGEST_MESSAGE = 600  # characters. Escaped, each may take 12 bytes of the 8 KB that a client accepts
_CODES = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def headers_of(rpc: Rpc) -> dict[bytes, bytes]:
    """Its metadata as HTTP's headers are held: the first of a name counts."""
    return {key.encode(): x.encode() for key, x in reversed(rpc.invocation_metadata() or ()) if isinstance(x, str)}


async def receive(rpc: Rpc, settings: Settings) -> bytes:
    try:
        async with asyncio.timeout(settings.upload_seconds):
            message = await rpc.read()
    except TimeoutError:
        raise DeadlineError(f"the request did not arrive within upload_seconds ({settings.upload_seconds:g})") from None
    if not isinstance(message, bytes):
        raise MalformedBodyError(f"the call has no message of up to max_body_bytes ({settings.max_body_bytes})")
    return message


async def refuse(rpc: Rpc, http_status: int, message: str, trailers: Trailers = ()) -> NoReturn:
    await rpc.abort(_CODES.get(http_status, grpc.StatusCode.INVALID_ARGUMENT), message[:_LONGEST_MESSAGE], trailers)
    raise AssertionError("abort always raises")
