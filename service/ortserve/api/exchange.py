"""What every prediction request gets, whatever its protocol: the key check, an id, timings, metrics and a log line."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fastapi import Request, Response

from ortserve.api.auth import require_key
from ortserve.api.connection import WAITING
from ortserve.api.errors import error_response
from ortserve.api.upload import Uploads
from ortserve.serving.model import Answer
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

    async def body(self) -> bytes:
        return await self.uploads.receive(self.request)


class Front:
    def __init__(self, repository: Repository) -> None:
        self._repository, self._uploads = repository, Uploads(repository.settings)
        self._logs_requests = repository.settings.logs_requests
        self._ids = random.Random()

    async def handle(
        self, request: Request, protocol: Callable[[Exchange, str | None], Awaitable[Response]], name: str | None
    ) -> Response:
        started, request_id = time.perf_counter(), self._request_id(request)
        exchange = Exchange(request, self._repository, self._uploads)
        waiting, task = request.scope["state"][WAITING], asyncio.current_task()
        waiting.add(task)
        try:
            require_key(request, self._repository.settings)
            response = await protocol(exchange, name)
        except asyncio.CancelledError:
            response = Response(status_code=_CLIENT_GONE)
        except Exception as error:
            response = error_response(error, request_id)
        finally:
            waiting.discard(task)
        response.raw_headers.append((b"x-request-id", request_id.encode()))
        if answer := exchange.answer:
            phases = (answer.encode_s * 1000, answer.queue_s * 1000, answer.inference_s * 1000)
            response.raw_headers.append(
                (b"server-timing", b"encode;dur=%.2f, queue;dur=%.2f, inference;dur=%.2f" % phases)
            )
        model, status, seconds = exchange.model, response.status_code, time.perf_counter() - started
        self._repository.metrics.count_request(model if model in self._repository.slots else "", status, seconds)
        if self._logs_requests:
            fields = {"request_id": request_id, "model": model, "status": status, "ms": round(seconds * 1000, 2)}
            log.info("request %s for %r: %d after %.1f ms", *fields.values(), extra={"fields": fields})
        return response

    def _request_id(self, request: Request) -> str:
        for name, value in request.scope["headers"]:
            if name == b"x-request-id" and _USABLE_ID.fullmatch(value):
                return str(value.decode())
        return f"{self._ids.getrandbits(64):016x}"
