"""OpenAI's APIs for embeddings and transcriptions."""

import time
from typing import Any

from fastapi import APIRouter

from ortserve.protocols.openai.embeddings import Embeddings
from ortserve.protocols.openai.transcriptions import Transcriptions, Translations
from ortserve.service import Service
from ortserve.statuses import BAD_VALUE_IS_400
from ortserve.web.access import WithAccess
from ortserve.web.errors import ErrorFormat
from ortserve.web.protocol import Protocol

_ERROR_TYPES = {"overloaded": "rate_limit_error"} | dict.fromkeys(
    ("not_ready", "device_failed", "deadline_passed", "internal_error"), "server_error"
)


def _error_body(status: int, code: str, message: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(code, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def protocol(service: Service) -> Protocol:
    router = APIRouter(tags=["OpenAI"])
    started = int(time.time())

    def entry(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "ortserve"}

    @router.get("/v1/models")
    async def list_openai_models(access: WithAccess) -> dict[str, Any]:
        return {
            "object": "list",
            "data": [entry(name) for name, model in access.routes().models.items() if model.main or model.can_answer],
        }

    @router.get("/v1/models/{model}")
    async def get_openai_model(model: str, access: WithAccess) -> dict[str, Any]:
        access.require_able(model)
        return entry(model)

    errors = ErrorFormat(_error_body, BAD_VALUE_IS_400)
    endpoints = (Embeddings(service), Transcriptions(service), Translations(service))
    return Protocol("OpenAI", errors, endpoints, router, prefixes=("/v1",))
