"""Puts the protocols' routes together."""

import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from ortserve.errors import ForbiddenError, OverloadedError, RequestError
from ortserve.release import __version__
from ortserve.service import Service
from ortserve.telemetry.failures import log_failure
from ortserve.web.access import ACCESS, CALLER, Access
from ortserve.web.connection import connection_of
from ortserve.web.console_files import console_routes
from ortserve.web.cross_site import CrossSiteGuard, came_by_loopback
from ortserve.web.docs_page import add_docs_page
from ortserve.web.errors import OWN_ERRORS, ErrorFormat, Reply
from ortserve.web.openapi import openapi_document
from ortserve.web.predictions import HEADERS, PredictionRoute
from ortserve.web.protocol import Protocol

_EXPOSED_HEADERS = (
    "X-Request-ID",
    "X-Model-Version",
    "Retry-After",
    "Server-Timing",
    "X-Truncated",
    "Inference-Header-Content-Length",
)
_DOCS_FILES = "/docs/files"
_access = ContextVar[Access]("access")  # FastAPI asks for its OpenAPI document without the request
_ERRORS = "ortserve.errors"  # in a request's scope: the `ErrorFormat` of its protocol


class App:
    """A plain ASGI application, for HTTP requests."""

    def __init__(
        self, service: Service, protocols: Sequence[Protocol], forward: ASGIApp | None = None, is_mounted: bool = False
    ) -> None:
        """A worker process gives `forward`, which takes all but predictions to the server's `answer_other`.

        An app that `is_mounted` in another program cannot tell from its settings on which address it is reached.
        """
        pages = ("/docs", "/docs/", "/openapi.json", "/console/", "")
        settings = service.settings
        self._service = service
        self._root_path = settings.root_path
        self._guard = CrossSiteGuard(settings.model_copy(update={"host": "0.0.0.0"}) if is_mounted else settings)
        self._loopback_guard = CrossSiteGuard(settings.model_copy(update={"host": "127.0.0.1"})) if is_mounted else None
        self._protocols = [
            *protocols,
            Protocol("Console", OWN_ERRORS, routes=console_routes(), open_paths=pages),
        ]
        self._predictions: list[tuple[re.Pattern[str], Sequence[str], ASGIApp]] = [
            (compile_path(path)[0], endpoint.methods, PredictionRoute(service, endpoint, protocol.errors, path))
            for protocol in protocols
            for endpoint in protocol.endpoints
            for path in (*endpoint.paths, *endpoint.unlisted_paths)
        ]
        self._owners = [(compile_path(path)[0], protocol) for protocol in self._protocols for path in _paths(protocol)]
        prefixes = {prefix: protocol for protocol in protocols for prefix in protocol.prefixes}
        self._owners += [(re.compile(re.escape(each)), prefixes[each]) for each in sorted(prefixes, key=len)[::-1]]
        self._forward = forward
        self._fastapi = self._behind_proxy(self._fastapi_app())
        if service.settings.logs_requests:  # nothing else about a prediction depends on who sent it
            self._predictions = [
                (path, methods, self._behind_proxy(route)) for path, methods, route in self._predictions
            ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("root_path"):
            scope = {**scope, "path": _below_mount(scope)}
        elif self._root_path:
            scope["path"] = self._below_root(scope["path"])
        path = scope["path"]
        headers = scope[HEADERS] = dict(reversed(scope["headers"]))
        guard = self._loopback_guard if self._loopback_guard and came_by_loopback(scope) else self._guard
        try:
            guard.require_allowed(headers, path)
        except ForbiddenError as error:
            return await self._error_format(path).reply(error)(scope, receive, send)
        connection = connection_of(scope)
        is_over_limit = connection and connection.is_over_limit
        if not is_over_limit and (route := self._prediction_route(scope, path, scope["method"])):
            return await route(scope, receive, send)
        try:
            if is_over_limit and not any(
                _is_among(path, (*each.probe_paths, *each.urgent_paths)) for each in self._protocols
            ):
                raise OverloadedError(
                    f"there are more than max_connections ({self._service.settings.max_connections})", 1
                )
            identify = self._service.callers.identify if self.is_open(path) else self._service.authorize
            scope[CALLER] = identify(headers)
        except RequestError as error:
            return await self._error_format(path).reply(error)(scope, receive, send)
        needs_no_server = path.startswith(f"{_DOCS_FILES}/") or (
            scope["method"] == "POST" and not self._is_route(path.removesuffix("/"))
        )
        answer = self._forward if self._forward and not needs_no_server else self.answer_other
        return await answer(scope, receive, send)

    async def answer_other(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Any request but a prediction, once it has passed the checks above."""
        path = scope["path"]
        errors = self._error_format(path)
        root_path = scope.get("root_path") or self._root_path
        # uvicorn still sees the HEAD in its own scope, and leaves the body out.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        place = {"root_path": root_path, "path": root_path + path}
        access = Access(self._service, scope.get(CALLER, self._service.callers.stranger))
        _access.set(access)
        await self._fastapi({**scope, **place, "method": method, _ERRORS: errors, ACCESS: access}, receive, send)

    def is_open(self, path: str) -> bool:
        return any(_is_among(path, (*each.open_paths, *each.probe_paths)) for each in self._protocols)

    def _behind_proxy(self, app: Any) -> Any:
        return ProxyHeadersMiddleware(app, list(self._service.settings.trusted_proxy))

    def _below_root(self, path: str) -> str:
        """The path without `--root-path`, which some proxies remove and some do not."""
        return (
            path.removeprefix(self._root_path)
            if f"{path}/".startswith(f"{self._root_path}/") and not self._is_route(path)
            else path
        )

    def _is_route(self, path: str) -> bool:
        return any(pattern.fullmatch(path) for pattern, _ in self._owners)

    def _prediction_route(self, scope: Scope, path: str, method: str) -> ASGIApp | None:
        path = path.removesuffix("/") or "/"
        for pattern, methods, route in self._predictions:
            if method in methods and (match := pattern.match(path)):
                scope["path_params"] = match.groupdict()
                return route
        return None

    def _error_format(self, path: str) -> ErrorFormat:
        """The format of the protocol that has this route, or else of the one that claims the path's longest prefix."""
        path = path.removesuffix("/")
        return next((protocol.errors for pattern, protocol in self._owners if pattern.match(path)), OWN_ERRORS)

    def _fastapi_app(self) -> ASGIApp:
        app = FastAPIOffline(
            title="ortserve",
            summary="PyTorch models on ONNX Runtime.",
            version=__version__,
            servers=[{"url": self._root_path}] if self._root_path else None,
            redoc_url=None,
            static_url=_DOCS_FILES,
            swagger_ui_parameters={"validatorUrl": None},
        )
        add_docs_page(app)
        for protocol in self._protocols:
            app.include_router(protocol.routes)
        locked = self._service.settings.needs_key

        def document() -> dict[str, Any]:
            shown = _access.get().routes().main_versions()  # none without a key, which the document does not need
            return openapi_document(app, self._protocols, shown, lambda path: locked and not self.is_open(path))

        app.openapi = document  # type: ignore[method-assign]
        app.add_exception_handler(RequestError, _refused)
        app.add_exception_handler(Exception, _refused)
        app.exception_handler(HTTPException)(self._no_such_route)
        return app

    async def _no_such_route(self, request: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        headers = error.headers
        if status == HTTPStatus.NOT_FOUND and self._prediction_route(
            {}, request.scope["path"].removeprefix(request.scope["root_path"]), "POST"
        ):
            status = HTTPStatus.METHOD_NOT_ALLOWED
            headers = {"Allow": "POST"}
        message = f"{status.phrase}; /docs lists the routes and their methods"
        return _response(request.scope[_ERRORS].plain_reply(status, status.name.lower(), message), headers)


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    methods = ("GET", "HEAD", "POST", "PUT")
    return CORSMiddleware(app, origins, methods, ("*",), expose_headers=_EXPOSED_HEADERS) if origins else app


def _below_mount(scope: Scope) -> str:
    """The path may lack the outer app's own `root_path`, which a proxy has taken off."""
    path: str = scope["path"]
    mount: str = scope["root_path"]
    for prefix in (mount, mount.removeprefix(scope.get("app_root_path", ""))):
        if f"{path}/".startswith(f"{prefix}/"):
            return path.removeprefix(prefix) or "/"
    return path


async def _refused(request: Request, error: Exception) -> Response:
    if not isinstance(error, RequestError):
        log_failure(error)
    errors: ErrorFormat = request.scope[_ERRORS]
    reply = errors.reply(error)
    return _response(reply, {name.decode(): value.decode() for name, value in reply.headers})


def _response(reply: Reply, headers: Mapping[str, str] | None) -> Response:
    return Response(reply.body, reply.status, headers, reply.content_type.decode())


def _is_among(path: str, paths: Sequence[str]) -> bool:
    return any(path.startswith(each) if each.endswith("/") else path.rstrip("/") == each for each in paths)


def _paths(protocol: Protocol) -> list[str]:
    predictions = [path for endpoint in protocol.endpoints for path in (*endpoint.paths, *endpoint.unlisted_paths)]
    return predictions + [route.path for route in protocol.routes.routes if isinstance(route, Route)]
