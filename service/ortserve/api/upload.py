"""Receives a request's body, within the limits on its size."""

import asyncio
import zlib

from fastapi import Request

from ortserve.config.server import Settings
from ortserve.errors import MalformedBodyError, OverloadedError, TooLargeError, UnsupportedBodyError, quoted

_ALWAYS_ROOM_BYTES = 2**20  # so that large uploads for one model do not shut out everyone else
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Uploads:
    """Bodies that are still arriving belong to no model's queue yet, so they share a bound of their own."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._arriving_bytes = 0
        self._inflating = asyncio.Lock()  # one at a time: each may grow to the limit

    async def receive(self, request: Request) -> bytes:
        declared, encoding = 0, b"identity"
        for name, value in request.scope["headers"]:
            if name == b"content-length":
                declared = int(value)
            elif name == b"content-encoding":
                encoding = value.lower() or encoding
        if encoding not in (b"identity", b"gzip", b"x-gzip", b"deflate"):
            raise UnsupportedBodyError(
                f"Content-Encoding may be gzip or deflate, not {quoted(encoding.decode('latin-1'))}"
            )
        self._require_size(declared)
        chunks, size, more = [], 0, True
        try:
            while more:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise asyncio.CancelledError
                chunks.append(message["body"])
                size, more = size + len(chunks[-1]), message["more_body"]
                self._arriving_bytes += len(chunks[-1])
                self._require_size(size)
                if size > _ALWAYS_ROOM_BYTES and self._arriving_bytes > max(self._settings.max_queue_bytes, size):
                    raise OverloadedError("too many large bodies are arriving (max_queue_bytes); try again later", 1)
            if encoding == b"identity":
                return b"".join(chunks)
            async with self._inflating:
                return await asyncio.to_thread(self._inflated, b"".join(chunks))
        finally:
            self._arriving_bytes -= size

    def _inflated(self, compressed: bytes) -> bytes:
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            body = inflater.decompress(compressed, self._settings.max_body_bytes + 1)
        except zlib.error as error:
            raise MalformedBodyError(f"the body is not compressed as its Content-Encoding says: {error}") from None
        self._require_size(len(body))
        if not inflater.eof or inflater.unused_data:
            raise MalformedBodyError("the compressed body is cut short, or has more than one part")
        return body

    def _require_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise TooLargeError(f"the body is over max_body_bytes ({limit} bytes); send fewer or smaller inputs")
