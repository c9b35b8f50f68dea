"""What every request gets, whatever its transport: the key check, an id, a model, metrics, a span and a log line.

A transport calls `begin`, `admit`, `predict` and `finish`, then sends its reply, and then calls `shadow`, all from one
event loop.
"""

import hmac
import logging
import pickle
import random
import re
import time
import traceback
from dataclasses import dataclass
from typing import Any

from ortserve.errors import InvalidInputError, NotReadyError, RequestError, UnauthorizedError, UnknownModelError, quoted
from ortserve.serving.calls import Call, Result
from ortserve.serving.control import Control
from ortserve.serving.deployment import Deployment
from ortserve.serving.memory import Reservation
from ortserve.serving.repository import Repository
from ortserve.serving.served_model import ServedModel
from ortserve.serving.shadow import Listener, Sample
from ortserve.tasks.common.base import Capability

log = logging.getLogger("ortserve.requests")

_USABLE_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
_REQUEST_BYTES = 16_384  # a waiting request's connection, task and bookkeeping


@dataclass(slots=True)
class RequestContext:
    """One request, from its arrival until its reply is sent. The transport then releases `memory`."""

    request_id: str
    memory: Reservation
    started: float
    client: tuple[str, int] | None
    routing_key: bytes  # a random one if the caller sent none
    model: str = ""  # only ever a name from the config, since it becomes a metric's label
    version: str = ""  # of the deployment that answered or refused it
    samples: tuple[tuple[Listener, Sample], ...] = ()
    result: Result | None = None
    span: Any = None  # from `Tracer.start`, which a transport calls if the service has a tracer

    def trace_ids(self) -> dict[str, str]:
        ids = self.span and self.span.get_span_context()
        return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"} if ids else {}


class Service:
    def __init__(self, repository: Repository, control: Control | None = None) -> None:
        self.repository, self.settings, self.control = repository, repository.settings, control
        self.memory, self.tracer = repository.memory, repository.tracer
        self._key = self.settings.api_key and self.settings.api_key.get_secret_value().encode()
        self.logs_requests, self._ids = self.settings.logs_requests, random.Random()

    def begin(
        self, request_id: str = "", client: tuple[str, int] | None = None, routing_key: bytes = b""
    ) -> RequestContext:
        """Keeps the caller's `request_id` if it is safe to log and to send back."""
        if not (request_id and _USABLE_ID.fullmatch(request_id)):
            request_id = f"{self._ids.getrandbits(64):016x}"
        return RequestContext(
            request_id, Reservation(self.memory), time.perf_counter(), client, routing_key or self._ids.randbytes(8)
        )

    def authorize(self, authorization: bytes) -> None:
        if self._key:
            scheme, _, key = authorization.partition(b" ")
            if not hmac.compare_digest(key.strip(), self._key) or scheme.lower() != b"bearer":
                raise UnauthorizedError("send the API key in the header `Authorization: Bearer <key>`")

    def admit(
        self,
        context: RequestContext,
        authorization: bytes,
        model: str | None,
        any_model: bool = False,
        is_large: bool = False,
    ) -> None:
        """Refuses what can be refused before the body is read. `any_model` says that a lone model would be chosen."""
        self.authorize(authorization)
        if model is not None or (any_model and len(self.repository.models) == 1):
            self._require_room(context, self.named(context, model), is_large)
        context.memory.grow(_REQUEST_BYTES)

    def named(self, context: RequestContext, name: str | None) -> ServedModel:
        """From here on, the request counts for this model."""
        model = self.repository.find(name)
        context.model = model.entry.name
        context.memory.count_for(context.model)
        return model

    async def predict(self, context: RequestContext, call: Call) -> Result:
        model = self._able(context, call.model, call.needs) if call.needs else self.named(context, call.model)
        deployment = model.acquire(call.version, context.routing_key)
        context.version = version = deployment.id.version
        try:
            if call.needs and call.needs not in deployment.task.capabilities:
                cause = (
                    "has a hooks.py, which defines its own request format; call /predict"
                    if deployment.manifest.hooks
                    else f"is not {call.needs.value}"
                )
                raise InvalidInputError(f"model: {context.model!r} {cause}; {_offer(self._capable(call.needs))}")
            shadows = model.shadows
            original_inputs = pickle.dumps(call.inputs) if shadows and deployment.manifest.hooks else None
            result = context.result = await deployment.pipeline.predict(call, context.memory)
        finally:
            deployment.users -= 1
        for shadow in shadows:
            size_bytes = context.memory.size_bytes
            if version in shadow.follows and self._ids.random() < shadow.share and shadow.accepts(size_bytes):
                sample = Sample(call, result.predictions, sum(result.timings), size_bytes, original_inputs)
                context.samples += ((shadow, sample),)
        return result

    def shadow(self, context: RequestContext) -> None:
        """Hands an answered request to the versions that shadow it."""
        for shadow, sample in context.samples:
            shadow.add(sample)

    def finish(self, context: RequestContext, status: int, error: BaseException | None = None) -> None:
        """`status` is the HTTP status that the caller got, or the one that corresponds to it."""
        model, seconds = context.model, time.perf_counter() - context.started
        labels = (model, context.version) if model in self.repository.models else ("", "")
        result, context.result = context.result if status == 200 else None, None
        self.repository.metrics.count_request(*labels, status, seconds, result)
        if self.tracer and context.span:
            attributes = {
                "http.response.status_code": status,
                "ortserve.request_id": context.request_id,
                "ortserve.model": model,
                "ortserve.version": context.version,
            }
            self.tracer.end(context.span, attributes, type(error).__name__ if error and status >= 500 else None, result)
        if error and not isinstance(error, RequestError):
            log_failure(error, context)
        if error:
            context.samples = ()
            _drop_tracebacks(error)
        if self.logs_requests:
            fields = {
                "request_id": context.request_id,
                "model": model,
                "version": context.version,
                "status": status,
                "ms": round(seconds * 1000, 2),
            }
            log.info(
                "request %s for %r, version %r: %d after %.1f ms",
                *fields.values(),
                extra={"fields": fields | {"client": context.client and context.client[0]} | context.trace_ids()},
            )

    def _require_room(self, context: RequestContext, model: ServedModel, is_large: bool) -> None:
        """Of several versions, the body may pin any, so the choice and the refusal wait for it."""
        deployment = model.choose()
        if len(model.routing.deployments) == 1:
            try:
                deployment.pipeline.device.require_working()
                deployment.pipeline.admission.require_room(is_large)
            except RequestError:
                context.version = deployment.id.version
                raise

    def _able(self, context: RequestContext, name: str | None, needs: Capability) -> ServedModel:
        """Clients of such protocols often name a model by its hub id, or not at all."""
        if name in self.repository.models:
            return self.named(context, name)
        capable = self._capable(needs)
        fitting = [key for key, deployment in capable.items() if name in (None, deployment.manifest.source)]
        if len(fitting) == 1:
            return self.named(context, fitting[0])
        if not self.repository.settled:
            raise NotReadyError("models are loading; try again shortly")
        if name is None:
            raise InvalidInputError(f"model: name {needs.value}; {_offer(capable)}")
        raise UnknownModelError(f"there is no model {quoted(name)}; name {needs.value}: {_offer(capable)}")

    def _capable(self, needs: Capability) -> dict[str, Deployment]:
        return {each.id.model: each for each in self.repository.deployments() if needs in each.task.capabilities}


def log_failure(error: BaseException, context: RequestContext | None = None) -> None:
    """Messages may quote the input, so only the debug level has them."""
    if log.isEnabledFor(logging.DEBUG):
        trace = "".join(traceback.format_exception(error))
    else:
        trace = f"{_without_messages(error)}Set ORTSERVE_LOG_LEVEL=debug to log the messages, which may quote inputs."
    request_id = context.request_id if context else ""
    fields = {"request_id": request_id}
    fields |= {"model": context.model, "version": context.version} | context.trace_ids() if context else {}
    log.error("request %s failed with %s\n%s", request_id, type(error).__name__, trace, extra={"fields": fields})


def _drop_tracebacks(error: BaseException) -> None:
    """Their frames hold the request's data in reference cycles, which would wait for the garbage collector."""
    error.__traceback__ = None
    for other in (error.__cause__, error.__context__):
        if other and other.__traceback__:
            _drop_tracebacks(other)


def _without_messages(error: BaseException) -> str:
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return "caused by:\n".join(
        f"{''.join(traceback.format_tb(each.__traceback__))}{type(each).__name__}\n" for each in chain
    )


def _offer(capable: dict[str, Deployment]) -> str:
    return f"this server has {', '.join(capable) or 'none'}"
