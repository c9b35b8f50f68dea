"""Sends the bytes that a hook or a chain returned as they are."""

import base64
import re
from typing import Any

from ortserve.tasks.common.values import Blob
from ortserve.web.errors import Reply

_ANY_FILE = "application/octet-stream"
_JSON = "application/json"
# How a file of each media type starts. No type that a browser would execute is listed.
_STARTS = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    "image/tiff": rb"II\*\0|MM\0\*",
    "audio/wav": rb"RIFF....WAVE",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "audio/mpeg": rb"ID3|\xff[\xf2\xf3\xfa\xfb]",
    "application/pdf": rb"%PDF",
    "application/zip": rb"PK\x03\x04",
}
_REFUSED = re.compile(r";\s*q=0(\.0*)?\s*$")


def file_reply(predictions: list[Any], accept: str = _ANY_FILE) -> Reply | None:
    """None unless there is one prediction, which is bytes, and `accept` names their type before JSON."""
    if len(predictions) != 1 or not isinstance(predictions[0], Blob):
        return None
    content = base64.b64decode(predictions[0])
    kind = next((name for name, start in _STARTS.items() if re.match(start, content, re.DOTALL)), _ANY_FILE)
    for listed in accept.lower().split(","):
        wanted = "" if _REFUSED.search(listed) else listed.partition(";")[0].strip()
        if wanted == _JSON:
            break
        if wanted in (kind, f"{kind.partition('/')[0]}/*", _ANY_FILE):
            return Reply(content, content_type=kind.encode(), headers=[(b"x-content-type-options", b"nosniff")])
    return None
