"""Puts the protocols' routes together."""

import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Route, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from ortserve import __version__
from ortserve.errors import ForbiddenError, OverloadedError, RequestError
from ortserve.serving.service import Service, log_failure
from ortserve.web.console_files import console_routes
from ortserve.web.cross_site import CrossSiteGuard
from ortserve.web.errors import OWN_ERRORS, ErrorFormat, Reply
from ortserve.web.openapi import openapi_document
from ortserve.web.predictions import PredictionRoute
from ortserve.web.protocol import Protocol
from ortserve.web.uvicorn_internals import OVER_LIMIT

_DOCS_FILES = "/docs/files"
_ERRORS = "ortserve.errors"  # in a request's scope: the `ErrorFormat` of its protocol


class App:
    """The ASGI application."""

    def __init__(self, service: Service, protocols: Sequence[Protocol], forward: ASGIApp | None = None) -> None:
        """A worker process gives `forward`, which takes all but predictions to the server's `answer_other`."""
        pages = ("/docs", "/docs/", "/openapi.json", "/console/", "")
        self._service, self._root_path = service, service.settings.root_path
        self._guard = CrossSiteGuard(service.settings)
        self._protocols = [
            *protocols,
            Protocol("Console", OWN_ERRORS, routes=console_routes(self._root_path), open_paths=pages),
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
        self._forward, self._fastapi = forward, self._behind_proxy(self._fastapi_app())
        if service.settings.logs_requests:  # nothing else about a prediction depends on who sent it
            self._predictions = [
                (path, methods, self._behind_proxy(route)) for path, methods, route in self._predictions
            ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._root_path:
            scope["path"] = self._below_root(scope["path"])
        path = scope["path"]
        headers = dict(reversed(scope["headers"]))  # the first of a name counts
        try:
            self._guard.require_allowed(headers, path)
        except ForbiddenError as error:
            return await self._error_format(path).reply(error)(scope, receive, send)
        if not scope["state"][OVER_LIMIT] and (route := self._prediction_route(scope, path, scope["method"])):
            return await route(scope, receive, send)
        try:
            if scope["state"][OVER_LIMIT] and not any(_is_among(path, each.probe_paths) for each in self._protocols):
                raise OverloadedError(
                    f"there are more than max_connections ({self._service.settings.max_connections})", 1
                )
            if not self.is_open(path):
                self._service.authorize(headers.get(b"authorization", b""))
        except RequestError as error:
            return await self._error_format(path).reply(error)(scope, receive, send)
        needs_no_server = path.startswith(f"{_DOCS_FILES}/") or (
            scope["method"] == "POST" and not self._is_route(path.removesuffix("/"))
        )
        answer = self._forward if self._forward and not needs_no_server else self.answer_other
        return await answer(scope, receive, send)

    async def answer_other(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Any request but a prediction, once it has passed the checks above."""
        path, errors = scope["path"], self._error_format(scope["path"])
        # uvicorn still sees the HEAD in its own scope, and leaves the body out.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        place = {"root_path": self._root_path, "path": self._root_path + path}
        await self._fastapi({**scope, **place, "method": method, _ERRORS: errors}, receive, send)

    def is_open(self, path: str) -> bool:
        return any(_is_among(path, (*each.open_paths, *each.probe_paths)) for each in self._protocols)

    def _behind_proxy(self, app: Any) -> Any:
        return ProxyHeadersMiddleware(app, list(self._service.settings.trusted_proxy))

    def _below_root(self, path: str) -> str:
        """Some proxies take their prefix off, and some do not."""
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
        """That of the protocol which has this route, or else of the one which claims its longest prefix."""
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
        for protocol in self._protocols:
            app.include_router(protocol.routes)
        locked = self._service.settings.api_key is not None

        def document() -> dict[str, Any]:
            shown = [] if locked else self._service.repository.deployments()  # the document itself needs no key
            return openapi_document(app, self._protocols, shown, lambda path: locked and not self.is_open(path))

        app.openapi = document  # type: ignore[method-assign]
        app.add_exception_handler(RequestError, _refused)
        app.add_exception_handler(Exception, _refused)
        app.exception_handler(HTTPException)(self._no_such_route)
        return app

    async def _no_such_route(self, request: Request, error: HTTPException) -> Response:
        status, headers = HTTPStatus(error.status_code), error.headers
        if status == HTTPStatus.NOT_FOUND and self._prediction_route(
            {}, request.scope["path"].removeprefix(self._root_path), "POST"
        ):
            status, headers = HTTPStatus.METHOD_NOT_ALLOWED, {"Allow": "POST"}
        message = f"{status.phrase}; /docs lists the routes and their methods"
        return _response(request.scope[_ERRORS].plain_reply(status, status.name.lower(), message), headers)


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
