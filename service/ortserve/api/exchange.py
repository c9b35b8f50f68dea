"""What every prediction request gets, whatever its protocol: the key check, an id, timings, metrics and a log line."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.routing import compile_path
from starlette.types import Scope

from ortserve.api.auth import require_key
from ortserve.api.connection import WAITING
from ortserve.api.errors import error_response
from ortserve.api.upload import Uploads
from ortserve.errors import InvalidInputError, NotReadyError, UnknownModelError, quoted
from ortserve.serving.model import Answer, ServedModel
from ortserve.serving.repository import Repository
from ortserve.serving.slot import Slot

log = logging.getLogger("ortserve.requests")

_CLIENT_GONE = 499  # nginx's convention; only metrics and logs see it
_USABLE_ID = re.compile(rb"[\w.:=+/-]{1,128}")


@dataclass(slots=True)
class Exchange:
    request: Request
    repository: Repository
    uploads: Uploads
    model: str = ""  # only ever a name from the config, since it becomes a metric's label
    answer: Answer | None = None

    def choose(self, name: str | None) -> Slot:
        slot = self.repository.find(name)
        self.model = slot.entry.name
        return slot

    def choose_among(self, name: str | None, fits: Callable[[ServedModel], bool], kind: str) -> Slot:
        """For a protocol that only one `kind` of model speaks, and whose clients often name a model by its hub id."""
        slots = self.repository.slots
        able = {key: model for key, slot in slots.items() if (model := slot.model) and fits(model)}
        named = [key for key, model in able.items() if name in (None, model.loaded.bundle.manifest.source)]
        offer = f"this server has {', '.join(able) or 'none'}"
        if name not in slots:
            if len(named) == 1:
                return self.choose(named[0])
            if not self.repository.settled:
                raise NotReadyError("models are loading; try again shortly")
            if name is None:
                raise InvalidInputError(f"model: name {kind}; {offer}")
            raise UnknownModelError(f"there is no model {quoted(name)}; name {kind}: {offer}")
        slot = self.choose(name)
        if not fits(chosen := slot.ready_model()):
            hooked = chosen.loaded.bundle.manifest.hooks
            cause = "has a hooks.py, and so JSON of its own" if hooked else f"is not {kind}"
            raise InvalidInputError(f"model: {name!r} {cause}; {offer}")
        return slot

    async def predict(
        self, model: ServedModel, inputs: Any, body_bytes: int, top_k: int = 1, timeout_ms: float | None = None
    ) -> Answer:
        self.answer = await model.predict(inputs, body_bytes, top_k, timeout_ms)
        return self.answer

    async def body(self) -> bytes:
        return await self.uploads.receive(self.request)


Protocol = Callable[[Exchange], Awaitable[Response]]


class Front:
    def __init__(self, repository: Repository) -> None:
        self.repository, self.uploads = repository, Uploads(repository.settings)
        self.bodies: dict[str, type[BaseModel]] = {}  # by path, for the OpenAPI document
        self._routes: list[tuple[re.Pattern[str], Protocol]] = []
        self._logs_requests = repository.settings.logs_requests
        self._ids = random.Random()

    def add(self, router: APIRouter, path: str, protocol: Protocol, body: type[BaseModel], **described: Any) -> None:
        """Makes POST `path` a prediction route."""

        async def endpoint(request: Request) -> Response:
            return await self.handle(request, protocol)

        operation = re.sub(r"\W+", "_", path).strip("_")
        described = {"name": protocol.__name__, "description": protocol.__doc__, "operation_id": operation} | described
        router.add_api_route(path, endpoint, methods=["POST"], **described)
        self.bodies[path] = body
        self._routes.append((compile_path(path)[0], protocol))

    def route(self, scope: Scope) -> Protocol | None:
        if scope["method"] == "POST":
            path = scope["path"].removesuffix("/")
            for pattern, protocol in self._routes:
                if match := pattern.match(path):
                    scope["path_params"] = match.groupdict()
                    return protocol
        return None

    async def handle(self, request: Request, protocol: Protocol) -> Response:
        started, request_id = time.perf_counter(), self._request_id(request)
        exchange = Exchange(request, self.repository, self.uploads)
        waiting, task = request.scope["state"][WAITING], asyncio.current_task()
        waiting.add(task)
        try:
            require_key(request, self.repository.settings)
            response = await protocol(exchange)
        except asyncio.CancelledError:
            response = Response(status_code=_CLIENT_GONE)
        except Exception as error:
            response = error_response(error, request.scope["path"], request_id)
        finally:
            waiting.discard(task)
        response.raw_headers.append((b"x-request-id", request_id.encode()))
        if answer := exchange.answer:
            phases = (answer.encode_s * 1000, answer.queue_s * 1000, answer.inference_s * 1000)
            response.raw_headers.append(
                (b"server-timing", b"encode;dur=%.2f, queue;dur=%.2f, inference;dur=%.2f" % phases)
            )
        model, status, seconds = exchange.model, response.status_code, time.perf_counter() - started
        self.repository.metrics.count_request(model if model in self.repository.slots else "", status, seconds)
        if self._logs_requests:
            fields = {"request_id": request_id, "model": model, "status": status, "ms": round(seconds * 1000, 2)}
            log.info("request %s for %r: %d after %.1f ms", *fields.values(), extra={"fields": fields})
        return response

    def _request_id(self, request: Request) -> str:
        for name, value in request.scope["headers"]:
            if name == b"x-request-id" and _USABLE_ID.fullmatch(value):
                return str(value.decode())
        return f"{self._ids.getrandbits(64):016x}"
