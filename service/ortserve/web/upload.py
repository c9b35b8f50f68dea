"""Receives a request's body, within the limits on its size."""

import zlib
from collections.abc import Mapping

from starlette.types import Receive

from ortserve.config.server import Settings
from ortserve.errors import ClientGoneError, MalformedBodyError, TooLargeError, UnsupportedBodyError, quoted
from ortserve.pipeline.memory import Reservation
from ortserve.pipeline.threads import in_thread

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INFLATED_AT_ONCE = 2**20


async def receive_body(
    receive: Receive, headers: Mapping[bytes, bytes], memory: Reservation, settings: Settings
) -> bytes:
    encoding = headers.get(b"content-encoding", b"").lower() or b"identity"
    if encoding not in (b"identity", b"gzip", b"x-gzip", b"deflate"):
        raise UnsupportedBodyError(f"Content-Encoding may be gzip or deflate, not {quoted(encoding.decode('latin-1'))}")
    _require_size(declared := int(headers.get(b"content-length", 0)), settings)
    memory.require_possible(declared)
    chunks = []
    size = 0
    more = True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGoneError
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        more = message.get("more_body", False)
        _require_size(size, settings)
        memory.grow(len(chunks[-1]))
    body = b"".join(chunks)
    return body if encoding == b"identity" else await in_thread(None, _inflated, body, memory, settings)


def _inflated(compressed: bytes, memory: Reservation, settings: Settings) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    pieces = []
    size = 0
    try:
        while piece := inflater.decompress(compressed, _INFLATED_AT_ONCE):
            size = size + len(piece)
            compressed = inflater.unconsumed_tail
            _require_size(size, settings)
            memory.grow(len(piece))
            pieces.append(piece)
    except zlib.error as error:
        raise MalformedBodyError(f"the body is not compressed as its Content-Encoding says: {error}") from None
    if not inflater.eof or inflater.unused_data:
        raise MalformedBodyError("the compressed body is cut short, or has more than one part")
    return b"".join(pieces)


def _require_size(size: int, settings: Settings) -> None:
    if size > (limit := settings.max_body_bytes):
        raise TooLargeError(f"the body is over max_body_bytes ({limit} bytes); send fewer or smaller inputs")
