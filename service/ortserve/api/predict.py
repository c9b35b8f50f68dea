"""POST /predict and /predict/{model}."""

from fastapi import APIRouter, Response

from ortserve.api.body import agreed_model, read_prediction
from ortserve.api.errors import STATUSES, json_response
from ortserve.api.exchange import Exchange, Front
from ortserve.api.schemas import ErrorResponse, PredictRequest, PredictResponse
from ortserve.errors import UnsupportedBodyError


async def predict(exchange: Exchange) -> Response:
    """Send JSON, or for an image model the file itself: as the raw body or as multipart."""
    name = exchange.request.path_params.get("model")
    if name is not None or len(exchange.repository.slots) == 1:
        exchange.choose(name).ready_model().require_room()  # before the body is even read
    asked = await read_prediction(exchange.request, await exchange.body(), exchange.repository.settings)
    with exchange.choose(agreed_model(name, asked.model)).use() as model:
        if asked.has_files and not model.task.takes_files:
            raise UnsupportedBodyError(f"the model {model.name!r} takes JSON, not files; name an image model")
        answer = await exchange.predict(
            model, asked.inputs, asked.body_bytes, asked.parameters.top_k, asked.parameters.timeout_ms
        )
    return json_response(
        {
            "model": model.name,
            "version": model.version,
            "predictions": answer.predictions,
            "truncated": answer.truncated,
        }
    )


def predict_routes(front: Front) -> APIRouter:
    router = APIRouter(tags=["predict"])
    errors = {status: {"model": ErrorResponse, "description": code} for status, code in STATUSES.values()}
    for path in ("/predict", "/predict/{model}"):
        front.add(router, path, predict, PredictRequest, response_model=PredictResponse, responses=errors)
    return router
