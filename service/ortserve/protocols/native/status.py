"""Health, model status and metrics."""

import re
from typing import Any

import orjson
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ortserve.errors import NotReadyError
from ortserve.loading.version import Version
from ortserve.models.comparison import ComparisonReport
from ortserve.models.differences import differences
from ortserve.models.routes import ModelState
from ortserve.protocols.native.schemas import Batching, ErrorResponse, Health, ModelList, ModelStatus, VersionStatus
from ortserve.service import Service
from ortserve.web.protocol import small_example

_FOLDERS = re.compile(r"(?<![\w:/.])/(?!dev/)(?:[^\s/]+/)+")  # of absolute paths, which only the log shows


def status_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["status"])

    @router.get("/health/live", responses={503: {"model": ErrorResponse}})
    async def live() -> Health:
        """200, while models load too, unless a device has failed, or a thread is stuck or dead."""
        if fault := service.routes().fault:
            raise NotReadyError(fault)
        return Health(status="live")

    @router.get("/health/ready", responses={503: {"model": ErrorResponse}})
    async def ready() -> Health:
        """200 once every model is checked and warm. An optional model may have failed, as long as one is served."""
        if reason := service.routes().why_not_ready:
            raise NotReadyError(reason)
        return Health(status="ready")

    @router.get("/models", responses={401: {"model": ErrorResponse}})
    async def list_models() -> ModelList:
        warnings = [x.model_copy(update={"message": without_folders(x.message)}) for x in service.warnings.recent()]
        return ModelList(models=list(map(describe, service.routes().models.values())), warnings=warnings)

    @router.get("/models/{model}", responses={401: {"model": ErrorResponse}, 404: {"model": ErrorResponse}})
    def get_model(model: str, version: str | None = None) -> ModelStatus:
        state = service.routes().find(model)
        served = state.choose(version) if version else state.main
        status = describe(state, served)
        status.example = small_example(served) if served else None
        return status

    @router.get("/models/{model}/comparison", responses={401: {"model": ErrorResponse}, 404: {"model": ErrorResponse}})
    async def get_comparison(model: str) -> dict[str, ComparisonReport]:
        """By name, each version that has run as a shadow or in a guarded reload."""
        return {version: each.report() for version, each in service.routes().find(model).comparisons.items()}

    @router.get("/models/{model}/example", responses={status: {"model": ErrorResponse} for status in (401, 404, 503)})
    def get_example(model: str, version: str | None = None) -> Response:
        """A body for /predict/{model}, however large. Its `inputs` is null if no example is known."""
        example = service.routes().find(model).ready(version or None).example()
        return Response(orjson.dumps({"inputs": example}), media_type="application/json")

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def without_folders(message: str) -> str:
    return _FOLDERS.sub("", message)


def _versions(model: ModelState) -> dict[str, VersionStatus]:
    configs = model.entry.config.versions
    return {
        each.id.version: VersionStatus(
            bundle=each.manifest.version,
            source=each.manifest.source,
            execution=each.execution,
            runs_on=str(each.execution),
            traffic=model.traffic.get(name, 0),
            shadow=configs[name].shadow if name in configs else 0,
            changes=[difference.message for difference in differences(model.main or each, each)],
        )
        for name, each in model.versions.items()
    }


def describe(model: ModelState, served: Version | None = None) -> ModelStatus:
    entry = model.entry
    served = served or model.main
    common: dict[str, Any] = {"name": entry.name, "default": entry.config.default, "stage": model.stage}
    common["error"] = model.error and without_folders(model.error)
    if served is None:
        return ModelStatus(**common, state=model.state, task=entry.config.task)
    manifest = served.manifest
    return ModelStatus(
        **common,
        **(_graph_facts(served) if manifest.graphs else {}),
        uses=list(served.entry.config.uses),
        parameters=list(served.task.parameters.model_fields),
        state=model.state,
        warnings=list(map(without_folders, model.warnings)),
        version=served.id.version,
        versions=_versions(model),
        rollout=model.rollout and model.rollout(),
        source=manifest.source,
        task=manifest.task,
        hooks=manifest.hooks,
        view=served.task.view,
        prompts={name: prompt["text"] for name, prompt in manifest.settings.get("prompts", {}).items()},
        default_prompt=manifest.settings.get("default_prompt"),
        execution=served.execution,
        runs_on=str(served.execution),
        dropped_devices={name: without_folders(why) for name, why in served.executor.devices.dropped.items()},
        skipped=list(map(without_folders, served.skipped)),
    )


def _graph_facts(served: Version) -> dict[str, Any]:
    manifest = served.manifest
    main = served.executor.main
    return {
        "inputs": [spec.plain() for spec in manifest.graph.inputs],
        "outputs": [spec.plain() for spec in manifest.graph.outputs],
        "max_length": max(spec.max_length or 0 for spec in manifest.graphs.values()) or None,
        "verification": main.verification,
        "batching": Batching(
            max_size=min(main.limits.max_rows, main.limits.max_tokens),
            max_tokens=main.limits.max_tokens,
            max_wait_ms=served.entry.config.batching.max_wait_ms,
            padding=main.verification.padding,
        ),
        "second_pass": main.plan.setup.second_pass,
        "tuning": main.plan,
    }
