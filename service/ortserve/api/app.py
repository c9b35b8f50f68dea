"""Puts the routes together."""

import re
from http import HTTPStatus
from typing import cast

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ortserve import __version__
from ortserve.api.auth import require_key
from ortserve.api.errors import error_body, error_response, json_response
from ortserve.api.exchange import Front
from ortserve.api.openapi import openapi_document
from ortserve.api.predict import predict, predict_routes
from ortserve.api.status import status_routes
from ortserve.errors import RequestError, UnauthorizedError
from ortserve.serving.repository import Repository

_PREDICT = re.compile("/predict(?:/([^/]+))?/?")
_OPEN_PATHS = {"", "/docs", "/openapi.json", "/health/live", "/health/ready", "/metrics"}  # all others need the key


def create_app(repository: Repository) -> ASGIApp:
    app = FastAPI(title="ortserve", summary="PyTorch models on ONNX Runtime.", version=__version__, redoc_url=None)
    front = Front(repository)
    app.include_router(predict_routes(front))
    app.include_router(status_routes(repository))
    app.openapi = lambda: openapi_document(app, repository)  # type: ignore[method-assign]

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @app.exception_handler(RequestError)
    @app.exception_handler(Exception)
    async def refused(request: Request, error: Exception) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        body = error_body(status.name.lower(), f"{status.phrase}; /docs lists the routes and their methods")
        return json_response(body, status, error.headers)

    async def entrance(scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope, receive), cast(ASGIApp, app)
        # Predictions skip FastAPI's routing and middleware, which cost more than a small model does.
        if scope["method"] == "POST" and (route := _PREDICT.fullmatch(scope["path"])):
            answer = await front.handle(request, predict, route[1])
        elif scope["path"].rstrip("/") not in _OPEN_PATHS:
            try:
                require_key(request, repository.settings)
            except UnauthorizedError as error:
                answer = error_response(error)
        await answer(scope, receive, send)

    return entrance
