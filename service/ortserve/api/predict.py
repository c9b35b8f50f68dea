"""POST /predict and /predict/{model}."""

import re
import time

from fastapi import APIRouter, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ortserve.api.auth import require_key
from ortserve.api.body import agreed_model, read_prediction
from ortserve.api.errors import STATUSES, error_response, json_response
from ortserve.api.schemas import ErrorResponse, PredictResponse
from ortserve.errors import UnsupportedBodyError
from ortserve.serving.repository import Repository

_ROUTE = re.compile("/predict(?:/([^/]+))?/?")


async def answer(request: Request, name: str | None, repository: Repository) -> Response:
    started = time.perf_counter()
    label = name if name and name in repository.slots else ""
    try:
        require_key(request, repository.settings)
        asked = await read_prediction(request, repository.settings)
        slot = repository.find(agreed_model(name, asked.model))
        label = slot.entry.name
        model = slot.ready_model()
        if asked.has_files and not model.task.takes_files:
            raise UnsupportedBodyError(f"the model {label!r} takes JSON, not files; name an image model")
        parameters = asked.parameters
        result = await model.predict(asked.inputs, asked.body_bytes, parameters.top_k, parameters.timeout_ms)
        response = json_response(
            {"model": label, "version": model.version, "predictions": result.predictions, "truncated": result.truncated}
        )
    except Exception as error:
        response = error_response(error)
    repository.metrics.count_request(label, response.status_code, time.perf_counter() - started)
    return response


def with_shortcut(app: ASGIApp, repository: Repository) -> ASGIApp:
    """Answers predictions before FastAPI's routing and middleware, which cost more than a small model does."""

    async def shortcut(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] == "POST" and (route := _ROUTE.fullmatch(scope["path"])):
            response = await answer(Request(scope, receive), route[1], repository)
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    return shortcut


def predict_routes(repository: Repository) -> APIRouter:
    async def predict(request: Request) -> Response:
        """Send JSON, or for an image model the file itself: as the raw body or as multipart."""
        return await answer(request, request.path_params.get("model"), repository)

    router = APIRouter(tags=["predict"])
    for path, operation in (("/predict", "predict"), ("/predict/{model}", "predict_with_model")):
        router.add_api_route(
            path,
            predict,
            methods=["POST"],
            operation_id=operation,
            response_model=PredictResponse,
            responses={status: {"model": ErrorResponse, "description": code} for status, code in STATUSES.values()},
        )
    return router
