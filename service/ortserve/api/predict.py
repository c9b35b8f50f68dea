"""POST /predict and /predict/{model}."""

from fastapi import APIRouter, Request, Response

from ortserve.api.body import agreed_model, read_prediction
from ortserve.api.errors import STATUSES, json_response
from ortserve.api.exchange import Exchange, Front
from ortserve.api.schemas import ErrorResponse, PredictResponse
from ortserve.errors import UnsupportedBodyError


async def predict(exchange: Exchange, name: str | None) -> Response:
    if name is not None or len(exchange.repository.slots) == 1:
        exchange.choose(name).ready_model().require_room()  # before the body is even read
    asked = await read_prediction(exchange.request, await exchange.body(), exchange.repository.settings)
    with exchange.choose(agreed_model(name, asked.model)).use() as model:
        if asked.has_files and not model.task.takes_files:
            raise UnsupportedBodyError(f"the model {model.name!r} takes JSON, not files; name an image model")
        answer = exchange.answer = await model.predict(
            asked.inputs, asked.body_bytes, asked.parameters.top_k, asked.parameters.timeout_ms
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
    async def endpoint(request: Request) -> Response:
        """Send JSON, or for an image model the file itself: as the raw body or as multipart."""
        return await front.handle(request, predict, request.path_params.get("model"))

    router = APIRouter(tags=["predict"])
    for path, operation in (("/predict", "predict"), ("/predict/{model}", "predict_with_model")):
        router.add_api_route(
            path,
            endpoint,
            methods=["POST"],
            name="predict",
            operation_id=operation,
            response_model=PredictResponse,
            responses={status: {"model": ErrorResponse, "description": code} for status, code in STATUSES.values()},
        )
    return router
