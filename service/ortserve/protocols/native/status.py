"""Health, model status and metrics."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

import orjson
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ortserve.errors import NotReadyError
from ortserve.loading.version import Version
from ortserve.models.comparison import ComparisonReport
from ortserve.models.differences import differences
from ortserve.models.routes import ModelState
from ortserve.protocols.native.schemas import (
    Batching,
    ErrorResponse,
    Health,
    MemoryUse,
    ModelList,
    ModelStatus,
    VersionStatus,
)
from ortserve.service import Service
from ortserve.web.access import WithAccess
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
    async def list_models(access: WithAccess) -> ModelList:
        used = service.model_memory.used() if service.model_memory else {}
        models = [describe(each, used.get(name)) for name, each in access.routes().models.items()]
        if access.caller.models is not None:  # the log and the totals tell of other models
            return ModelList(models=models, warnings=[])
        warnings = [x.model_copy(update={"message": without_folders(x.message)}) for x in service.warnings.recent()]
        memory = {
            device: MemoryUse(used_bytes=sum(each[device] for each in used.values()), limit_bytes=limit)
            for device, limit in (service.model_memory.limits if service.model_memory else {}).items()
        }
        return ModelList(models=models, warnings=warnings, memory=memory)

    @router.get("/models/{model}", responses={401: {"model": ErrorResponse}, 404: {"model": ErrorResponse}})
    def get_model(model: str, access: WithAccess, version: str | None = None) -> ModelStatus:
        state = access.routes().find(model)
        served = state.choose(version) if version and not state.is_loadable else state.main
        status = describe(state, service.model_memory.used().get(model) if service.model_memory else None, served)
        status.example = small_example(served) if served else None
        return status

    @router.get("/models/{model}/comparison", responses={401: {"model": ErrorResponse}, 404: {"model": ErrorResponse}})
    async def get_comparison(model: str, access: WithAccess) -> dict[str, ComparisonReport]:
        """By name, each version that has run as a shadow or in a guarded reload."""
        return {version: each.report() for version, each in access.routes().find(model).comparisons.items()}

    @router.get("/models/{model}/example", responses={status: {"model": ErrorResponse} for status in (401, 404, 503)})
    async def get_example(model: str, access: WithAccess, version: str | None = None) -> Response:
        """A body for /predict/{model}, however large. Its `inputs` is null if no example is known."""
        served = (await access.loaded(model)).ready(version or None)
        body = await asyncio.to_thread(lambda: orjson.dumps({"inputs": served.example()}))
        return Response(body, media_type="application/json")

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics(access: WithAccess) -> Response:
        """Of the models that the key may use. Without `control`, it sees no other caller's usage."""
        caller = access.caller
        models = access.routes().models

        def shows(labels: Mapping[str, str]) -> bool:
            is_own = caller.control or labels.get("caller", caller.name) == caller.name
            return is_own and (caller.models is None or "model" not in labels or labels["model"] in models)

        sees_all = caller.control and caller.models is None
        return Response(service.metrics.render(None if sees_all else shows), media_type=CONTENT_TYPE_PLAIN_0_0_4)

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


def describe(model: ModelState, sizes: Mapping[str, int] | None = None, served: Version | None = None) -> ModelStatus:
    entry = model.entry
    served = served or model.main
    common: dict[str, Any] = {"name": entry.name, "default": entry.config.default, "stage": model.stage}
    common["error"] = model.error and without_folders(model.error)
    common |= {"load": "on-demand" if model.is_on_demand else "at-start", "memory_bytes": sizes or {}}
    if not served and (known := model.summary):
        facts: dict[str, Any] = {"version": known.entry.version or known.bundle, "source": known.source_name}
        return ModelStatus(**common, **facts, state=model.state, task=known.task, view=known.view)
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
