"""Health, metadata and statistics."""

from typing import Any

from fastapi import APIRouter, Request

from ortserve.bundle.manifest import TensorSpec
from ortserve.errors import NotReadyError
from ortserve.loading.version import Version
from ortserve.protocols.v2.calls import pinned_version
from ortserve.protocols.v2.statistics import has_only_numbered_versions, statistics
from ortserve.protocols.v2.wire import datatype
from ortserve.release import __version__
from ortserve.service import Service
from ortserve.tasks.common.signature import BYTES
from ortserve.web.access import Access, WithAccess


def status_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Open Inference Protocol"])

    @router.get("/v2")
    async def server_metadata(access: WithAccess) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration", "model_repository"]
        extensions += ["statistics"] if has_only_numbered_versions(access.routes()) else []
        return {"name": "ortserve", "version": __version__, "extensions": extensions}

    @router.get("/v2/health/live")
    async def server_live() -> dict[str, bool]:
        if fault := service.routes().fault:
            raise NotReadyError(fault)
        return {"live": True}

    @router.get("/v2/health/ready")
    async def server_ready() -> dict[str, bool]:
        if reason := service.routes().why_not_ready:
            raise NotReadyError(reason)
        return {"ready": True, "live": True}  # the specification names one, and KServe's client reads the other

    @router.get("/v2/models")
    async def model_names(access: WithAccess) -> dict[str, list[str]]:
        return {"models": list(access.routes().models)}

    @router.get("/v2/models/stats")
    async def all_statistics(request: Request, access: WithAccess) -> dict[str, Any]:
        counts = {"model_stats": [statistics(service.metrics, each) for each in access.routes().all_versions()]}
        # This is also the address of a model named `stats`.
        return counts | (await model_metadata(request, "stats", access) if "stats" in access.routes().models else {})

    async def model_statistics(request: Request, model: str, access: WithAccess) -> dict[str, Any]:
        pinned = await _served(request, model, access)
        versions = [pinned] if _version(request) else access.routes().find(model).versions.values()
        return {"model_stats": [statistics(service.metrics, each) for each in versions]}

    async def model_ready(request: Request, model: str, access: WithAccess) -> dict[str, Any]:
        access.require_able(model, pinned_version(access.routes().find(model), _version(request)))
        return {"name": model, "ready": True}

    async def model_metadata(request: Request, model: str, access: WithAccess) -> dict[str, Any]:
        return _metadata(await _served(request, model, access), list(access.routes().find(model).by_pin))

    async def model_config(request: Request, model: str, access: WithAccess) -> dict[str, Any]:
        return _config(await _served(request, model, access), service.settings.max_inputs)

    by_ending = {"": model_metadata, "/ready": model_ready, "/config": model_config, "/stats": model_statistics}
    for path, shown in (("/v2/models/{model}", True), ("/v2/models/{model}/versions/{version}", False)):
        for end, endpoint in by_ending.items():
            router.add_api_route(path + end, endpoint, include_in_schema=shown)
    return router


async def _served(request: Request, name: str, access: Access) -> Version:
    return (model := await access.loaded(name)).ready(pinned_version(model, _version(request)))


def _version(request: Request) -> str | None:
    return request.path_params.get("version") or request.query_params.get("version") or None


def _metadata(model: Version, versions: list[str]) -> dict[str, Any]:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "datatype": datatype(spec.dtype), "shape": signature.shape_of(spec)}

    signature = model.task.signature
    return {
        "name": model.id.model,
        "versions": versions,
        "platform": "onnx_onnxv1",
        "inputs": list(map(tensor, signature.inputs)),
        "outputs": list(map(tensor, signature.outputs)),
    }


def _config(model: Version, most_rows: int) -> dict[str, Any]:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        kind = "STRING" if spec.dtype == BYTES else datatype(spec.dtype)
        return {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": spec.shape}

    signature = model.task.signature
    return {
        "name": model.id.model,
        "platform": "onnxruntime_onnx",
        "backend": "onnxruntime",
        "max_batch_size": 0 if signature.whole else most_rows,  # of a request; the server forms its own batches
        "input": [tensor(spec) | {"optional": spec.name in signature.optional} for spec in signature.inputs],
        "output": list(map(tensor, signature.outputs)),
    } | ({} if signature.whole else {"dynamic_batching": {}})
