"""What every request gets, whatever its transport: the key check, an id, a model, metrics, a span and a log line.

with service.request(headers, client) as request:
    request.admit(model)
    result = await request.predict(call)
    request.status = 200
"""

import asyncio
import logging
import math
import pickle
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from ortserve.callers import NOBODY, Caller, Callers
from ortserve.config.server import Settings
from ortserve.errors import (
    NotLoadedError,
    NotReadyError,
    OverloadedError,
    RequestError,
    UnauthorizedError,
)
from ortserve.loading.version import Version
from ortserve.models.control import Control
from ortserve.models.demand import Demand, Holds
from ortserve.models.memory import ModelMemory
from ortserve.models.routes import ModelState, Routes
from ortserve.models.shadow import MOST_WAITING_BYTES, Sample, SampleSink
from ortserve.pipeline.call import Call, Member, Result, VersionId
from ortserve.pipeline.chain import ChainPipeline
from ortserve.pipeline.memory import MemoryBudget, Reservation
from ortserve.pipeline.pipeline import Pipeline
from ortserve.statuses import CLIENT_GONE, explained
from ortserve.telemetry.failures import log_failure
from ortserve.telemetry.metrics import Metrics
from ortserve.telemetry.warning_log import WarningLog

if TYPE_CHECKING:  # it needs the otel extra
    from ortserve.telemetry.spans import Tracer

log = logging.getLogger("ortserve.requests")

_USABLE_ID = re.compile(rb"[\w.:=+/-]{1,128}")
_REQUEST_BYTES = 16_384  # a waiting request's connection, task and bookkeeping

Headers = Mapping[bytes, bytes]  # by name, in lower case
Value = TypeVar("Value")


class Service:
    """Use it from one event loop."""

    def __init__(
        self,
        settings: Settings,
        routes: Callable[[], Routes],
        demand: Demand,
        callers: Callers,
        memory: MemoryBudget,
        metrics: Metrics,
        tracer: "Tracer | None" = None,
        control: Control | None = None,
        warnings: WarningLog | None = None,
        model_memory: ModelMemory | None = None,
    ) -> None:
        """A worker has none of the last three."""
        self.model_memory = model_memory
        self.settings = settings
        self.routes = routes  # all of them; a request has those of its caller
        self.demand = demand
        self.callers = callers
        self.memory = memory
        self.metrics = metrics
        self.tracer = tracer
        self.control = control
        self.warnings = warnings or WarningLog()
        self.logs_requests = settings.logs_requests
        self.random = random.Random()  # its own, since a hook may seed the global one

    def request(self, headers: Headers, client: tuple[str, int] | None = None) -> "ServiceRequest":
        return ServiceRequest(self, headers, client)

    def authorize(self, headers: Headers) -> Caller:
        if (caller := self.callers.identify(headers)) is NOBODY:
            raise UnauthorizedError("send the API key in the header `Authorization: Bearer <key>`")
        return caller


class ServiceRequest:
    """Leaving its block counts it, frees its memory and hands it to any shadows. Set its outcome before that."""

    __slots__ = (
        "_client",
        "_headers",
        "_holds",
        "_result",
        "_samples",
        "_service",
        "_span",
        "_started",
        "caller",
        "error",
        "id",
        "memory",
        "model",
        "routing_key",
        "status",
        "version",
    )

    def __init__(self, service: Service, headers: Headers, client: tuple[str, int] | None) -> None:
        given_id = headers.get(b"x-request-id")
        is_usable = given_id and _USABLE_ID.fullmatch(given_id)  # safe to log and to send back
        self.id = given_id.decode() if given_id and is_usable else f"{service.random.getrandbits(64):016x}"
        self.routing_key = headers.get(b"x-routing-key") or service.random.randbytes(8)
        self.memory = Reservation(service.memory)
        self.caller = service.callers.stranger
        self._holds: Holds | None = None
        self.model = ""  # only ever a name from the config, since it becomes a metric's label
        self.version = ""  # that answered or refused it
        self.status = CLIENT_GONE  # the HTTP status that the caller gets, or the one that corresponds to it
        self.error: BaseException | None = None
        self._service = service
        self._headers = headers
        self._client = client
        self._started = time.perf_counter()
        self._result: Result | None = None
        self._samples: tuple[tuple[SampleSink, Sample], ...] = ()
        self._span: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.memory.release()
        if self._holds:
            self._holds.release()
        self._count()
        if self.error:
            _drop_tracebacks(self.error)
        elif self.status == 200:
            for shadow, sample in self._samples:  # once the reply is on its way
                asyncio.get_running_loop().call_soon(shadow.add, sample)
        self._result = None
        self._samples = ()

    def trace(self, name: str, attributes: Mapping[str, str]) -> None:
        if tracer := self._service.tracer:
            self._span = tracer.start(name, attributes, self._headers)

    def routes(self) -> Routes:
        return self._service.routes().seen_by(self.caller.models)

    def admit(self, model: str | None, any_model: bool = False) -> ModelState | None:
        """Checks the key, and the model if that is known. `any_model` says that a lone model would be chosen."""
        service = self._service
        self.caller = service.authorize(self._headers)
        if service.settings.keys_file:
            self.memory.caller = self.caller.name
        routes = self.routes()
        is_known = model is not None or (any_model and len(routes.models) == 1)
        state = self.count_for(routes.find(model)) if is_known else None
        self.memory.grow(_REQUEST_BYTES)
        return state

    def require_room(self, model: ModelState, is_large: bool) -> None:
        """Spares the upload of a body that would be refused. Of several versions it may pin any, so those wait."""
        if model.is_loadable:
            return
        version = model.choose()
        if len(model.versions) == 1:
            try:
                model.require_working(version)
                version.pipeline.admission.require_room(is_large, self.memory.caller)
            except RequestError:
                self.version = version.id.version
                raise

    def count_for(self, model: ModelState) -> ModelState:
        self.model = model.entry.name
        self.memory.count_for(self.model)
        return model

    async def when_loaded(self, read: Callable[[], Awaitable[Value]]) -> Value:
        """For a wire format that cannot be read without its model."""
        try:
            return await read()
        except NotLoadedError as error:
            name = error.model
        self.count_for(self.routes().find(name))
        await self._hold([name])
        return await read()

    async def predict(self, call: Call) -> Result:
        routes = self.routes()
        model = self.count_for(routes.find_capable(call.model, call.needs) if call.needs else routes.find(call.model))
        if model.is_on_demand:
            del routes, model
            holds = await self._hold([self.model], call.timeout_ms)
            if call.timeout_ms:  # otherwise the server's own limit starts afresh, and follows a recording's length
                call.timeout_ms = holds.time_left(call.timeout_ms)
            routes = self.routes()
            model = routes.find(self.model)
        version = model.choose(call.version, self.routing_key)
        self.version = version.id.version
        if call.needs:
            routes.require_capable(version, call.needs)
        chosen = _Chosen.of(model, version)
        uses = version.entry.config.uses
        del routes, model, version  # which would keep every replaced version in memory for as long as this waits
        if not uses:
            return await self.answer_with(chosen, call)
        with ExitStack() as leases:
            leases.enter_context(chosen.pipeline.leases)
            members: dict[str, _ChainMember] = {}
            await self._hold_members(uses, call)
            call.members = self._lease_members(uses, members, leases)
            for each in (chosen, *(member.chosen for member in members.values())):
                each.pipeline.admission.require_room(False, self.memory.caller)
            return await self.answer_with(chosen, call)

    async def answer_with(self, chosen: "_Chosen", call: Call) -> Result:
        call.caller = self.memory.caller
        if not self.caller.inputs_per_second:
            return await self._answer_with(chosen, call)
        callers = self._service.callers
        inputs = min(len(chosen.pipeline.task.split(call.inputs)), self._service.settings.max_inputs)
        callers.charge(self.caller, inputs, may_refuse=not call.is_admitted)
        try:
            return await self._answer_with(chosen, call)
        except OverloadedError:
            callers.refund(self.caller, inputs)
            raise

    async def _hold(self, models: Sequence[str], timeout_ms: float | None = None) -> Holds:
        """Keeps these on-demand models loaded until the request ends."""
        service = self._service
        holds = self._holds = self._holds or Holds(service.demand, service.routes)
        if holds.unloaded_among(models):
            service.callers.charge(self.caller, 0)  # a caller that is over its rate gets nothing loaded
        await holds.add(models, self.model, min(timeout_ms or math.inf, service.settings.timeout_ms))
        return holds

    async def _hold_members(self, uses: Sequence[str], call: Call) -> None:
        """The wait for a chain's on-demand members is part of its one deadline."""
        holds = await self._hold(self.routes().on_demand_among(uses), call.timeout_ms)
        if holds.waited_ms:
            call.timeout_ms = holds.time_left(min(call.timeout_ms or math.inf, self._service.settings.timeout_ms))

    async def _answer_with(self, chosen: "_Chosen", call: Call) -> Result:
        original_inputs = pickle.dumps(call.inputs) if chosen.shadows and chosen.may_change_inputs else None
        result = self._result = await chosen.pipeline.predict(call, self.memory)
        for shadow in chosen.shadows:
            if self.version in shadow.follows and self._service.random.random() < shadow.share:
                size_bytes = self.memory.size_bytes
                if shadow.has_room and size_bytes <= MOST_WAITING_BYTES:
                    sample = Sample(call, result.predictions, sum(result.timings), size_bytes, original_inputs)
                    self._samples += ((shadow, sample),)
                else:
                    shadow.note_skipped(1)
        return result

    def step(self, identity: VersionId) -> "ServiceRequest":
        """A chain's call of one of its members, which is counted and traced as a request of that model."""
        service = self._service
        step = ServiceRequest(service, self._headers, self._client)
        step.id = self.id
        step.caller = self.caller
        step.model, step.version = identity
        step.memory = Reservation(service.memory, identity.model, is_admitted=True)
        step.memory.caller = self.memory.caller
        if service.tracer and self._span:
            step._span = service.tracer.start_step(identity.model, self._span)
        return step

    def _lease_members(
        self, uses: Sequence[str], leased: dict[str, "_ChainMember"], leases: ExitStack
    ) -> dict[str, Member]:
        """Also those of any chains among them, so that the whole request has one version of each model."""
        for name in uses:
            if name in leased:
                continue
            if not (model := self.routes().models.get(name)):
                raise NotReadyError(f"the chain uses the model {name!r}, which is not served now")
            version = model.choose(None, self.routing_key)
            member = leased[name] = _ChainMember(self, _Chosen.of(model, version))
            leases.enter_context(version.pipeline.leases)
            member.members = self._lease_members(version.entry.config.uses, leased, leases)
        return {name: leased[name] for name in uses}

    def _count(self) -> None:
        service = self._service
        seconds = time.perf_counter() - self._started
        status = self.status
        error = self.error
        result = self._result if status == 200 else None
        labels = (self.model, self.version) if self.model in service.routes().models else ("", "")
        service.metrics.count_request(*labels, status, seconds, result)
        if result and self.caller.name:
            service.metrics.usage.add(self.caller.name, self.model, len(result.predictions), result.tokens)
        if service.tracer and self._span:
            attributes = {
                "http.response.status_code": status,
                "ortserve.request_id": self.id,
                "ortserve.model": self.model,
                "ortserve.version": self.version,
            }
            service.tracer.end(
                self._span, attributes, type(error).__name__ if error and status >= 500 else None, result
            )
        if error and not isinstance(error, RequestError):
            log_failure(error, self._log_fields())
        if service.logs_requests:
            ms = round(seconds * 1000, 2)
            fields = self._log_fields() | {"status": status, "ms": ms, "client": self._client and self._client[0]}
            inputs, tokens = (len(result.predictions), result.tokens) if result else (0, 0)
            fields |= {"caller": self.caller.name or None, "inputs": inputs, "tokens": tokens}
            message = "request %s for %r, version %r: %d after %.1f ms, with %d inputs and %d tokens%s"
            by = f" for {self.caller.name}" if self.caller.name else ""
            log.info(
                message, self.id, self.model, self.version, status, ms, inputs, tokens, by, extra={"fields": fields}
            )

    def _log_fields(self) -> dict[str, Any]:
        fields = {"request_id": self.id, "model": self.model, "version": self.version}
        ids = self._span and self._span.get_span_context()
        return fields | ({"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"} if ids else {})


class _Chosen(NamedTuple):
    """What a request keeps of the version that answers it."""

    id: VersionId
    pipeline: Pipeline | ChainPipeline
    shadows: tuple[SampleSink, ...]
    may_change_inputs: bool

    @classmethod
    def of(cls, model: ModelState, version: Version) -> "_Chosen":
        if model.device_errors:
            model.require_working(version)
        return cls(version.id, version.pipeline, model.shadows, version.manifest.hooks)


@dataclass
class _ChainMember:
    request: ServiceRequest  # the chain's
    chosen: _Chosen
    members: Mapping[str, Member] | None = None  # its own, if it is a chain too

    @property
    def token_seconds(self) -> float:
        return self.chosen.pipeline.token_seconds

    async def predict(self, inputs: Any, parameters: Mapping[str, Any]) -> Result:
        call = Call(inputs, parameters=parameters, members=self.members or None, is_admitted=True)
        with self.request.step(self.chosen.id) as step:
            try:
                # The chain's code has the inputs too, and goes on while a shadow waits.
                result = await step.answer_with(self.chosen._replace(may_change_inputs=True), call)
            except Exception as error:
                step.status, _, _ = explained(error)
                raise
            step.status = 200
            return result


def _drop_tracebacks(error: BaseException) -> None:
    """Their frames hold the request's data in reference cycles, which would wait for the garbage collector."""
    error.__traceback__ = None
    for other in (error.__cause__, error.__context__):
        if other and other.__traceback__:
            _drop_tracebacks(other)
