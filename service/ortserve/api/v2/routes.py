"""The Open Inference Protocol (KServe v2, Triton) over REST."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from ortserve import __version__
from ortserve.api.exchange import Front
from ortserve.api.json_body import parse_as
from ortserve.api.status import describe
from ortserve.api.v2.infer import InferRequest, infer, require_version
from ortserve.api.v2.signatures import Signature
from ortserve.api.v2.wire import BYTES, datatype
from ortserve.bundle.manifest import InputSpec
from ortserve.errors import InvalidInputError, NotReadyError
from ortserve.serving.model import ServedModel

_STATES = {"ready": "READY", "loading": "LOADING", "failed": "UNAVAILABLE"}


class IndexRequest(BaseModel, strict=True):
    ready: bool = False


def v2_routes(front: Front) -> APIRouter:
    router, repository = APIRouter(tags=["Open Inference Protocol"]), front.repository

    def served(request: Request, name: str) -> ServedModel:
        model = repository.find(name).ready_model()
        require_version(model, request.path_params.get("version"))
        return model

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
        if reason := repository.unreadiness:
            raise NotReadyError(reason)
        return {"ready": True, "live": True}  # the specification names one, and KServe's client reads the other

    @router.get("/v2/models")
    async def model_names() -> dict[str, list[str]]:
        return {"models": list(repository.slots)}

    @router.post("/v2/repository/index")
    async def repository_index(request: Request) -> list[dict[str, str]]:
        body = await front.uploads.receive(request)
        only_ready = parse_as(IndexRequest, body or b"{}", repository.settings).ready
        return [
            {"name": each.name, "version": each.version or "", "state": _STATES[each.state], "reason": each.error or ""}
            for each in map(describe, repository.slots.values())
            if each.state == "ready" or not only_ready
        ]

    @router.post("/v2/repository/models/{model}/{action}", include_in_schema=False)
    async def load_or_unload() -> None:
        raise InvalidInputError("requests do not load or unload models; change their folders under --watch")

    async def model_ready(request: Request, model: str) -> dict[str, Any]:
        return {"name": served(request, model).name, "ready": True}

    async def model_metadata(request: Request, model: str) -> dict[str, Any]:
        return _metadata(served(request, model))

    async def model_config(request: Request, model: str) -> dict[str, Any]:
        return _config(served(request, model), repository.settings.max_inputs)

    for path, shown in (("/v2/models/{model}", True), ("/v2/models/{model}/versions/{version}", False)):
        for end, endpoint in (("", model_metadata), ("/ready", model_ready), ("/config", model_config)):
            router.add_api_route(path + end, endpoint, include_in_schema=shown)
        front.add(router, f"{path}/infer", infer, InferRequest, include_in_schema=shown)
    return router


def _metadata(model: ServedModel) -> dict[str, Any]:
    def tensor(spec: InputSpec) -> dict[str, Any]:
        return {"name": spec.name, "datatype": datatype(spec.dtype), "shape": [-1, *spec.shape]}

    signature = Signature.of(model.loaded.bundle.manifest)
    return {
        "name": model.name,
        "versions": [model.version],
        "platform": "onnx_onnxv1",
        "inputs": list(map(tensor, signature.inputs)),
        "outputs": list(map(tensor, signature.outputs)),
    }


def _config(model: ServedModel, most_rows: int) -> dict[str, Any]:
    def tensor(spec: InputSpec) -> dict[str, Any]:
        kind = "STRING" if spec.dtype == BYTES else datatype(spec.dtype)
        return {"name": spec.name, "data_type": f"TYPE_{kind}", "dims": spec.shape}

    signature = Signature.of(model.loaded.bundle.manifest)
    return {
        "name": model.name,
        "platform": "onnxruntime_onnx",
        "backend": "onnxruntime",
        "max_batch_size": most_rows,  # of a request; the server forms its own batches
        "input": [tensor(spec) | {"optional": signature.is_optional(spec.name)} for spec in signature.inputs],
        "output": list(map(tensor, signature.outputs)),
        "dynamic_batching": {},
    }
