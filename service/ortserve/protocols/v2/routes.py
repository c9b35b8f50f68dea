"""Health, metadata and the repository index."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from ortserve import __version__
from ortserve.bundle.manifest import TensorSpec
from ortserve.errors import InvalidInputError, NotReadyError, TooLargeError
from ortserve.protocols.native.status import describe
from ortserve.protocols.v2.infer import pinned_version
from ortserve.protocols.v2.wire import datatype
from ortserve.serving.deployment import Deployment
from ortserve.serving.service import Service
from ortserve.tasks.common.signature import BYTES
from ortserve.web.json_body import parse_as
from ortserve.web.protocol import QUICK_BODY_BYTES
from ortserve.web.upload import receive_body

_STATES = {"ready": "READY", "loading": "LOADING", "failed": "UNAVAILABLE"}


class IndexRequest(BaseModel, strict=True):
    ready: bool = False


def status_routes(service: Service) -> APIRouter:
    router, repository = APIRouter(tags=["Open Inference Protocol"]), service.repository

    def served(request: Request, name: str) -> Deployment:
        return repository.find(name).ready(pinned_version(request.path_params))

    @router.get("/v2")
    async def server_metadata() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration", "model_repository"]
        return {"name": "ortserve", "version": __version__, "extensions": extensions}

    @router.get("/v2/health/live")
    async def server_live() -> dict[str, bool]:
        if fault := repository.fault:
            raise NotReadyError(fault)
        return {"live": True}

    @router.get("/v2/health/ready")
    async def server_ready() -> dict[str, bool]:
        if reason := repository.why_not_ready:
            raise NotReadyError(reason)
        return {"ready": True, "live": True}  # the specification names one, and KServe's client reads the other

    @router.get("/v2/models")
    async def model_names() -> dict[str, list[str]]:
        return {"models": list(repository.models)}

    @router.post("/v2/repository/index")
    async def repository_index(request: Request) -> list[dict[str, str]]:
        memory = service.begin().memory
        try:
            body = await receive_body(request.receive, dict(request.headers.raw), memory, service.settings)
            if len(body) > QUICK_BODY_BYTES:
                raise TooLargeError('the body is far too large for {"ready": true}')
            only_ready = parse_as(IndexRequest, body or b"{}", repository.settings, memory).ready
        finally:
            memory.release()
        return [
            {"name": each.name, "version": each.version or "", "state": _STATES[each.state], "reason": each.error or ""}
            for each in map(describe, repository.models.values())
            if each.state == "ready" or not only_ready
        ]

    @router.post("/v2/repository/models/{model}/{action}", include_in_schema=False)
    async def load_or_unload() -> None:
        raise InvalidInputError("requests do not load or unload models; change their folders under --watch")

    async def model_ready(request: Request, model: str) -> dict[str, Any]:
        return {"name": served(request, model).id.model, "ready": True}

    async def model_metadata(request: Request, model: str) -> dict[str, Any]:
        return _metadata(served(request, model))

    async def model_config(request: Request, model: str) -> dict[str, Any]:
        return _config(served(request, model), repository.settings.max_inputs)

    for path, shown in (("/v2/models/{model}", True), ("/v2/models/{model}/versions/{version}", False)):
        for end, endpoint in (("", model_metadata), ("/ready", model_ready), ("/config", model_config)):
            router.add_api_route(path + end, endpoint, include_in_schema=shown)
    return router


def _metadata(model: Deployment) -> dict[str, Any]:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "datatype": datatype(spec.dtype), "shape": [-1, *spec.shape]}

    signature = model.task.signature
    return {
        "name": model.id.model,
        "versions": [model.id.version],
        "platform": "onnx_onnxv1",
        "inputs": list(map(tensor, signature.inputs)),
        "outputs": list(map(tensor, signature.outputs)),
    }


def _config(model: Deployment, most_rows: int) -> dict[str, Any]:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        kind = "STRING" if spec.dtype == BYTES else datatype(spec.dtype)
        return {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": spec.shape}

    signature = model.task.signature
    return {
        "name": model.id.model,
        "platform": "onnxruntime_onnx",
        "backend": "onnxruntime",
        "max_batch_size": most_rows,  # of a request; the server forms its own batches
        "input": [tensor(spec) | {"optional": spec.name in signature.optional} for spec in signature.inputs],
        "output": list(map(tensor, signature.outputs)),
        "dynamic_batching": {},
    }
