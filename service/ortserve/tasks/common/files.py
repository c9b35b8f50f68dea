"""A file as a request holds it: its bytes, base64 or a data URL."""

import base64
from typing import Any

from ortserve.errors import InvalidInputError
from ortserve.tasks.common.values import json_type


def file_bytes(value: Any, kind: str) -> bytes:
    """`kind` names the file in messages, as in "image"."""
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise InvalidInputError(f"expected an {kind} as base64 or a data URL, not {json_type(value)}")
    text = "".join(value.split())
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    elif "://" in text[:16]:
        raise InvalidInputError(f"URLs are never fetched; send the {kind} itself, as base64 or as the request body")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidInputError(
            f"not valid base64; send the {kind}'s bytes as base64, or as the request body"
        ) from None
