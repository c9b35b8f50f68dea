"""Triton's model repository calls: the index, and with `--allow-control`, load and unload."""

import asyncio
from typing import Any, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel

from ortserve.errors import ForbiddenError, InvalidInputError, TooLargeError, quoted
from ortserve.models.control import Control, not_in_folders
from ortserve.models.routes import ModelState
from ortserve.pipeline.memory import Reservation
from ortserve.protocols.native.status import without_folders
from ortserve.service import Service
from ortserve.web.access import Access, WithAccess
from ortserve.web.json_body import parse_as
from ortserve.web.protocol import QUICK_BODY_BYTES
from ortserve.web.upload import receive_body

_STATES = {"ready": "READY", "unloaded": "READY", "loading": "LOADING", "failed": "UNAVAILABLE"}

Body = TypeVar("Body", bound=BaseModel)


class IndexRequest(BaseModel, strict=True):
    ready: bool = False


class ControlRequest(BaseModel, strict=True, extra="forbid"):
    parameters: dict[str, Any] | None = None


def repository_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Open Inference Protocol"])

    async def read(request: Request, schema: type[Body]) -> Body:
        memory = Reservation(service.memory)
        try:
            body = await receive_body(request.receive, dict(request.headers.raw), memory, service.settings)
            if len(body) > QUICK_BODY_BYTES:
                raise TooLargeError("the body is far too large for this route, which takes no model or config")
            return parse_as(schema, body or b"{}", service.settings, memory)
        finally:
            memory.release()

    async def control_for(request: Request, model: str, access: Access) -> Control:
        if not service.control:
            raise InvalidInputError(
                "this server does not load or unload models by request; start it with --allow-control, or change "
                "their folders under --watch"
            )
        if not access.caller.may_use(model):
            raise not_in_folders(model)
        if not access.caller.control:
            raise ForbiddenError("this key may not load or unload models; that needs `control: true` in the keys file")
        if unknown := ((await read(request, ControlRequest)).parameters or {}).keys() - {"unload_dependents"}:
            raise InvalidInputError(
                f"parameters: {quoted(min(unknown))} is not supported; a model comes only from its folder"
            )
        return service.control

    @router.post("/v2/repository/index")
    async def repository_index(request: Request, access: WithAccess) -> list[dict[str, str]]:
        only_ready = (await read(request, IndexRequest)).ready
        rows = [row for model in access.routes().models.values() for row in _rows(model)]
        for name in await asyncio.to_thread(service.control.not_loaded) if service.control else ():
            if access.caller.may_use(name):
                rows.append({"name": name, "version": "", "state": "UNAVAILABLE", "reason": "unloaded"})
        return [row for row in rows if row["state"] == "READY" or not only_ready]

    @router.post("/v2/repository/models/{model}/load", include_in_schema=service.settings.allow_control)
    async def load_model(request: Request, model: str, access: WithAccess) -> dict[str, Any]:
        """Answers once the model is served, or once a guarded reload has begun to compare."""
        if problem := await (await control_for(request, model, access)).load(model):
            raise InvalidInputError(f"the model {model!r} failed to load: {without_folders(problem)}")
        return {"name": model, "load": True}

    @router.post("/v2/repository/models/{model}/unload", include_in_schema=service.settings.allow_control)
    async def unload_model(request: Request, model: str, access: WithAccess) -> dict[str, Any]:
        """The model's requests in progress are still answered."""
        await (await control_for(request, model, access)).unload(model)
        return {"name": model, "unload": True}

    return router


def _rows(model: ModelState) -> list[dict[str, str]]:
    shared = {"name": model.entry.name, "reason": without_folders(model.error or "")}
    states = {
        version: "UNAVAILABLE" if each.entry.version in model.device_errors else "READY"
        for version, each in model.by_pin.items()
    }
    return [shared | {"version": x, "state": state} for x, state in (states or {"": _STATES[model.state]}).items()]
