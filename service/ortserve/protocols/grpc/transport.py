"""What every gRPC call shares: reading its metadata, and ending with an error."""

from typing import Any, NoReturn

import grpc

Rpc = Any  # grpc.aio.ServicerContext
Trailers = tuple[tuple[str, str], ...]

_LONGEST_MESSAGE = 600  # characters. Escaped, each may take 12 bytes of the 8 KB that a client accepts
_CODES = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def headers_of(rpc: Rpc) -> dict[bytes, bytes]:
    """The call's metadata in the form of HTTP headers. Of a repeated name, the first value counts."""
    return {key.encode(): x.encode() for key, x in reversed(rpc.invocation_metadata() or ()) if isinstance(x, str)}


async def refuse(rpc: Rpc, http_status: int, message: str, trailers: Trailers = ()) -> NoReturn:
    await rpc.abort(_CODES.get(http_status, grpc.StatusCode.INVALID_ARGUMENT), message[:_LONGEST_MESSAGE], trailers)
    raise AssertionError("abort always raises")
