"""TEI's /health and /info."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ortserve.errors import NotReadyError
from ortserve.protocols.hugging_face.choice import TEI_MODELS, chosen_model
from ortserve.protocols.hugging_face.errors import WrongModelError
from ortserve.release import __version__
from ortserve.runtime.cpu import usable_cores
from ortserve.service import Service
from ortserve.tasks.common.base import Capability, Task
from ortserve.web.access import WithAccess

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def status_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Hugging Face"])
    settings = service.settings

    @router.get("/health", response_class=Response)
    @router.get("/hf/{model}/health", include_in_schema=False)
    async def tei_health(request: Request, access: WithAccess) -> Response:
        """Like /health/ready, with an empty body."""
        if model := request.path_params.get("model"):
            access.require_able(model)
        if (not model or service.routes().is_draining) and (reason := service.routes().why_not_ready):
            raise NotReadyError(reason)
        return Response()

    @router.get("/info")
    @router.get("/hf/{model}/info", include_in_schema=False)
    async def tei_info(request: Request, access: WithAccess, version: str | None = None) -> dict[str, Any]:
        """The model's type and limits."""
        model = chosen_model(access.routes(), request.path_params.get("model"), TEI_MODELS)
        served = (await access.loaded(model)).ready(version or None)
        if served.task.capabilities.isdisjoint(TEI_MODELS):
            raise WrongModelError(f"TEI has no models of this type; see /models/{model}")
        return {
            "model_id": served.manifest.source,
            "model_sha": served.manifest.version,
            "model_dtype": _DTYPES.get(served.execution.precision, served.execution.precision),
            "served_model_name": model,
            "model_type": _model_type(served.task),
            "max_concurrent_requests": settings.max_connections,
            "max_input_length": served.task.encoder.max_length,
            "max_batch_tokens": served.executor.main.limits.max_tokens,
            "max_batch_requests": None,
            "max_client_batch_size": settings.max_inputs,
            "auto_truncate": True,
            "tokenization_workers": usable_cores(),
            "version": __version__,
            "sha": None,
            "docker_label": None,
        }

    return router


def _model_type(task: Task[Any]) -> dict[str, Any]:
    stored = task.interface.settings
    if Capability.CLASSIFY_TEXT not in task.capabilities:
        pooling = "splade" if Capability.EMBED_SPARSE in task.capabilities else stored.get("pooling")
        return {"embedding": {"pooling": "last_token" if pooling == "lasttoken" else pooling}}
    labels = dict(enumerate(stored["labels"]))
    kind = "reranker" if Capability.RERANK in task.capabilities else "classifier"
    return {kind: {"id2label": labels, "label2id": {label: number for number, label in labels.items()}}}
