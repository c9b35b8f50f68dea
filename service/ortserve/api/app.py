"""Puts the routes together."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ortserve import __version__
from ortserve.api.errors import error_body, error_response, json_response
from ortserve.api.openapi import openapi_document
from ortserve.api.predict import predict_routes, with_shortcut
from ortserve.api.status import status_routes
from ortserve.errors import RequestError
from ortserve.serving.repository import Repository


def create_app(repository: Repository) -> ASGIApp:
    app = FastAPI(title="ortserve", summary="PyTorch models on ONNX Runtime.", version=__version__, redoc_url=None)
    app.include_router(predict_routes(repository))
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

    return with_shortcut(app, repository)
