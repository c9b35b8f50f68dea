"""Health, model status and metrics."""

import re
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ortserve.api.schemas import Batching, ErrorResponse, Health, ModelList, ModelStatus
from ortserve.bundle.manifest import InputSpec
from ortserve.errors import NotReadyError
from ortserve.serving.repository import Repository
from ortserve.serving.slot import Slot

_FOLDERS = re.compile(r"(?<![\w:/.])/(?!dev/)(?:[^\s/]+/)+")  # of absolute paths, which only the log shows


def status_routes(repository: Repository) -> APIRouter:
    router = APIRouter(tags=["status"])

    @router.get("/health/live", responses={503: {"model": ErrorResponse}})
    async def live() -> Health:
        """200, while models load too, unless a stream is stuck or dead."""
        if fault := repository.fault:
            raise NotReadyError(fault)
        return Health(status="live")

    @router.get("/health/ready", responses={503: {"model": ErrorResponse}})
    async def ready() -> Health:
        """200 once every model is checked and warm. An optional model may have failed, as long as one is served."""
        if reason := repository.unreadiness:
            raise NotReadyError(reason)
        return Health(status="ready")

    @router.get("/models", responses={401: {"model": ErrorResponse}})
    async def list_models() -> ModelList:
        return ModelList(models=[describe(slot) for slot in repository.slots.values()])

    @router.get("/models/{model}", responses={401: {"model": ErrorResponse}, 404: {"model": ErrorResponse}})
    async def get_model(model: str) -> ModelStatus:
        status = describe(slot := repository.find(model))
        status.example = served.task.example() if (served := slot.model) else None
        return status

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(repository.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def describe(slot: Slot) -> ModelStatus:
    entry, model = slot.entry, slot.model
    common: dict[str, Any] = {"name": entry.name, "default": entry.config.default, "stage": slot.stage}
    common["error"] = slot.error and _FOLDERS.sub("", slot.error)
    if model is None:
        return ModelStatus(**common, state="loading" if slot.stage else "failed", task=entry.config.task)
    loaded, manifest = model.loaded, model.loaded.bundle.manifest
    return ModelStatus(
        **common,
        state="ready",
        version=model.version,
        source=manifest.source,
        task=manifest.task,
        hooks=manifest.hooks,
        inputs=list(manifest.inputs),
        outputs=[InputSpec(name=spec.name, dtype=spec.dtype, shape=spec.shape) for spec in manifest.outputs],
        max_length=manifest.settings.get("max_length"),
        execution=loaded.engine.session.execution,
        skipped=[_FOLDERS.sub("", reason) for reason in loaded.skipped],
        verification=loaded.verification,
        batching=Batching(
            max_size=min(model.limits.max_rows, model.limits.max_tokens),
            max_tokens=model.limits.max_tokens,
            max_wait_ms=entry.config.batching.max_wait_ms,
            padding=loaded.verification.padding,
        ),
        tuning=loaded.plan,
    )
