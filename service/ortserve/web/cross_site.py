"""Keeps web pages away from a server that has no API key.

A browser sends any page's POST to any address, and says where it comes from in `Origin`. A page can also point its own
name at this machine (DNS rebinding) and then read the answers; only `Host` shows that.
"""

import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ortserve.config.server import Settings, host_name
from ortserve.errors import ForbiddenError, quoted

# The console sends it. A page of another origin cannot, since its browser would first ask for our consent.
_CONSOLE_HEADER = b"x-ortserve-console"
_CONSOLE_FILES = "/console/"  # a browser asks for its scripts with an `Origin`, and without that header
_REMEMBERED_HOSTS = 32


class CrossSiteGuard:
    def __init__(self, settings: Settings) -> None:
        self._has_key = settings.needs_key  # a page does not know the key, and no browser adds it unasked
        self._origins = settings.cors_origin
        self._names = settings.allowed_host
        self._own_name = host_name(settings.host)
        self._is_on_loopback = _is_loopback(settings.host)
        # A server that other machines can reach has names that it cannot know, unless it is told them.
        self._checks_host = (self._is_on_loopback or bool(self._names)) and "*" not in self._names
        self._answers_to = lru_cache(_REMEMBERED_HOSTS)(self._is_own_host)

    def require_allowed(self, headers: Mapping[bytes, bytes], path: str = "") -> None:
        if self._has_key:
            return
        if self._checks_host and (host := headers.get(b"host")) and not self._answers_to(host):
            raise ForbiddenError(
                f"this server has no API key, and does not answer to the name {quoted(_name_in(host))}; "
                "if that name is yours, start the server with it as --allowed-host"
            )
        origin = headers.get(b"origin")
        if origin and not (path.startswith(_CONSOLE_FILES) or self._may_call(origin.lower(), headers)):
            raise ForbiddenError(
                f"this server has no API key, and does not answer web pages from {quoted(origin.decode('latin-1'))}; "
                "if that page is yours, start the server with its origin as --cors-origin"
            )

    def _is_own_host(self, host: bytes) -> bool:
        name = _name_in(host)
        with suppress(ValueError):
            address = ipaddress.ip_address(name)
            if address.is_loopback or address.is_unspecified or not self._is_on_loopback:
                return True
        return name in (self._own_name, "localhost", *self._names) or name.endswith(".localhost")

    def _may_call(self, origin: bytes, headers: Mapping[bytes, bytes]) -> bool:
        if "*" in self._origins or origin.decode("latin-1") in self._origins or _CONSOLE_HEADER in headers:
            return True
        if site := headers.get(b"sec-fetch-site"):  # browsers send it only over HTTPS and to loopback
            return site == b"same-origin"
        page = origin.partition(b"://")[2]
        asked = [headers.get(name, b"").lower() for name in (b"host", b"x-forwarded-host")]
        return bool(page) and (page in asked or _name_in(page) in self._names)


def came_by_loopback(scope: Mapping[str, Any]) -> bool:
    with suppress(ValueError):  # a Unix socket has a path
        return bool(scope.get("server")) and ipaddress.ip_address(scope["server"][0]).is_loopback
    return False


def _name_in(host: bytes) -> str:
    return host_name(host.decode("latin-1"))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host if ":" in host else socket.gethostbyname(host)).is_loopback
    except (OSError, ValueError):  # listening on it will fail, with a better message
        return False
