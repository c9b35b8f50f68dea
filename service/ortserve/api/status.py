"""Health, model status and metrics."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ortserve.api.auth import require_key
from ortserve.api.schemas import Batching, ErrorResponse, Health, ModelList, ModelStatus
from ortserve.bundle.manifest import InputSpec
from ortserve.errors import NotReadyError
from ortserve.serving.repository import Repository, Slot


def status_routes(repository: Repository) -> APIRouter:
    router = APIRouter(tags=["status"])

    @router.get("/health/live")
    async def live() -> Health:
        """Answers while models load, too."""
        return Health(status="live")

    @router.get("/health/ready", responses={503: {"model": ErrorResponse}})
    async def ready() -> Health:
        """200 once every model is checked and warm. An optional model may have failed, as long as one is served."""
        if not repository.ready:
            raise NotReadyError("no model is served" if repository.settled else "models are loading")
        return Health(status="ready")

    @router.get("/models", responses={401: {"model": ErrorResponse}})
    async def list_models(request: Request) -> ModelList:
        require_key(request, repository.settings)
        return ModelList(models=[describe(slot) for slot in repository.slots.values()])

    @router.get("/models/{model}", responses={401: {"model": ErrorResponse}, 404: {"model": ErrorResponse}})
    async def get_model(model: str, request: Request) -> ModelStatus:
        require_key(request, repository.settings)
        return describe(repository.find(model))

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(repository.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def describe(slot: Slot) -> ModelStatus:
    entry, model = slot.entry, slot.model
    if model is None:
        stage = None if slot.error else slot.stage
        return ModelStatus(
            name=entry.name,
            state="failed" if slot.error else "loading",
            default=entry.config.default,
            task=entry.config.task,
            stage=stage,
            error=slot.error,
        )
    loaded, manifest = model.loaded, model.loaded.bundle.manifest
    return ModelStatus(
        name=entry.name,
        state="ready",
        default=entry.config.default,
        version=model.version,
        source=manifest.source,
        task=manifest.task,
        inputs=list(manifest.inputs),
        outputs=[InputSpec(name=spec.name, dtype=spec.dtype, shape=spec.shape) for spec in manifest.outputs],
        max_length=manifest.settings.get("max_length"),
        execution=loaded.engine.session.execution,
        skipped=loaded.skipped,
        verification=loaded.verification,
        batching=Batching(
            max_size=min(model.limits.max_rows, model.limits.max_tokens),
            max_tokens=model.limits.max_tokens,
            max_wait_ms=entry.config.batching.max_wait_ms,
            padding=loaded.verification.padding,
        ),
        tuning=loaded.plan,
    )
