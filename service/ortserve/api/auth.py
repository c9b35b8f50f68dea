"""The API key."""

import hmac

from fastapi import Request

from ortserve.config.server import Settings
from ortserve.errors import UnauthorizedError


def require_key(request: Request, settings: Settings) -> None:
    if settings.api_key is None:
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(key.strip().encode("latin-1"), settings.api_key.get_secret_value().encode())
    if scheme.lower() != "bearer" or not matches:
        raise UnauthorizedError("send the API key in the header `Authorization: Bearer <key>`")
