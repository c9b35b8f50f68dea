"""Puts the routes together."""

from http import HTTPStatus
from typing import cast

from fastapi import Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ortserve import __version__
from ortserve.api.auth import require_key
from ortserve.api.errors import error_body, error_response, json_response
from ortserve.api.exchange import Front
from ortserve.api.openai import openai_routes
from ortserve.api.openapi import openapi_document
from ortserve.api.pages import console_routes
from ortserve.api.predict import predict_routes
from ortserve.api.rerank import rerank_routes
from ortserve.api.status import status_routes
from ortserve.api.v2.routes import v2_routes
from ortserve.errors import RequestError, UnauthorizedError
from ortserve.serving.repository import Repository

_PROTOCOLS = (predict_routes, openai_routes, rerank_routes, v2_routes)
# All others need the key.
_OPEN_PATHS = {"", "/docs", "/openapi.json", "/metrics"}
_OPEN_FOLDERS = ("/health/", "/v2/health/", "/console/", "/docs/")


def create_app(repository: Repository) -> ASGIApp:
    app = FastAPIOffline(
        title="ortserve",
        summary="PyTorch models on ONNX Runtime.",
        version=__version__,
        redoc_url=None,
        static_url="/docs/files",
        swagger_ui_parameters={"validatorUrl": None},
    )
    front = Front(repository)
    for router in (*(routes(front) for routes in _PROTOCOLS), status_routes(repository), console_routes()):
        app.include_router(router)
    app.openapi = lambda: openapi_document(app, front, is_open)  # type: ignore[method-assign]

    @app.exception_handler(RequestError)
    @app.exception_handler(Exception)
    async def refused(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        message = f"{status.phrase}; /docs lists the routes and their methods"
        return json_response(error_body(status.name.lower(), message, request.scope["path"]), status, error.headers)

    async def entrance(scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope, receive), cast(ASGIApp, app)
        # Predictions skip FastAPI's routing and middleware, which cost more than a small model does.
        if protocol := front.route(scope):
            answer = await front.handle(request, protocol)
        elif not is_open(scope["path"]):
            try:
                require_key(request, repository.settings)
            except UnauthorizedError as error:
                answer = error_response(error, scope["path"])
        await answer(scope, receive, send)

    return entrance


def is_open(path: str) -> bool:
    return path.rstrip("/") in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)
