"""A span for each request, with its phases below it and a link to each batch that ran it.

The spans below a request are made when it ends, from the times that the pipeline takes anyway. No span holds an input,
nor the message of an error, which may quote one.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from cachetools import FIFOCache
from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from ortserve.batching.batcher import BatchRun
from ortserve.errors import ConfigError, quoted
from ortserve.pipeline.call import PHASES, Result, VersionId
from ortserve.release import __version__
from ortserve.telemetry.variables import exporter_names, otlp_setting

log = logging.getLogger(__name__)

_CLOSE_S = 2  # the longest that exporting the last spans may delay the exit
_REMEMBERED_BATCHES = 20_000
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)

OnBatch = Callable[[VersionId, BatchRun], None]


class _BatchIds(IdGenerator):
    """A batch's ids follow from its number, so a worker can link to a span that the server's process exports."""

    number = 0

    def generate_trace_id(self) -> int:
        return self.number

    def generate_span_id(self) -> int:
        return _span_id(self.number)


class Tracer:
    """Use it from one event loop. Exporting has its own thread, and drops spans when its queue is full."""

    def __init__(self, on_batch: OnBatch | None = None) -> None:
        """A worker gives `on_batch`, to have the server's process export the span of each batch."""
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "ortserve"}))
        self._batch_ids = _BatchIds()
        self._exported = FIFOCache[int, None](_REMEMBERED_BATCHES)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # A batch has no parent. It is exported exactly when a sampled request links to it.
        of_batches = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self._batch_ids)
        for exporter in _exporters():
            self._provider.add_span_processor(processor := BatchSpanProcessor(exporter))
            of_batches.add_span_processor(processor)
        self._requests, self._batches = (x.get_tracer("ortserve", __version__) for x in (self._provider, of_batches))
        self._on_batch = on_batch or self.export_batch

    def start(self, name: str, attributes: Mapping[str, str], headers: Mapping[bytes, bytes]) -> trace.Span:
        carrier = {key.decode("latin-1"): value.decode("latin-1") for key, value in headers.items()}
        return self._requests.start_span(name, propagate.extract(carrier, Context()), trace.SpanKind.SERVER, attributes)

    def start_step(self, model: str, chain: trace.Span) -> trace.Span:
        return self._requests.start_span(f"call {model}", trace.set_span_in_context(chain, Context()))

    def end(self, span: trace.Span, attributes: dict[str, Any], error_type: str | None, result: Result | None) -> None:
        """`error_type` is set only if the server failed, and not if it refused the request."""
        if not span.is_recording():
            return
        span.set_attributes(attributes)
        if error_type:
            span.set_attribute("error.type", error_type)
            span.set_status(trace.StatusCode.ERROR)
        if result:
            span.set_attributes({"ortserve.inputs": len(result.predictions), "ortserve.tokens": result.tokens})
            if result.steps is None:
                self._add_phases(span, result)
        span.end()

    def export_batch(self, identity: VersionId, batch: BatchRun) -> None:
        if batch.number not in self._exported:
            self._exported[batch.number] = None
            self._batch_ids.number = batch.number
            attributes = {
                "ortserve.model": identity.model,
                "ortserve.version": identity.version,
                "ortserve.batch.rows": batch.rows,
            }
            start = _in_epoch_ns(batch.started)
            span = self._batches.start_span("batch", Context(), attributes=attributes, start_time=start)  # type: ignore[arg-type]
            span.end(start + int(batch.run_s * 1e9))

    def close(self) -> None:
        """Does not wait long for a collector that is down."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSE_S)

    def _add_phases(self, span: trace.Span, result: Result) -> None:
        links = []
        for batch in dict.fromkeys(result.batches):
            self._on_batch(result.answered_by, batch)
            links.append(trace.Link(trace.SpanContext(batch.number, _span_id(batch.number), False, _SAMPLED)))
            span.add_link(links[-1].context)
        parent = trace.set_span_in_context(span, Context())
        start = _in_epoch_ns(result.started)
        for name, seconds in zip(PHASES, result.phase_seconds(), strict=True):
            phase = self._requests.start_span(name, parent, links=links * (name == "inference"), start_time=start)
            phase.end(start := start + max(int(seconds * 1e9), 0))


def _span_id(batch_number: int) -> int:
    return batch_number % 2**64 or 1


def _in_epoch_ns(monotonic_s: float) -> int:
    return time.time_ns() + int((monotonic_s - time.monotonic()) * 1e9)


def _exporters() -> list[SpanExporter]:
    """The exporters that the variables name. Raises `ConfigError` only if none of them can work."""
    exporters = []
    problems = []
    for name in exporter_names():
        try:
            exporters.append(_exporter(name))
        except ConfigError as error:
            problems.append(error)
    if not exporters:
        raise problems[0]
    for problem in problems:
        log.warning("OTEL_TRACES_EXPORTER: tracing goes on with the others, but %s", problem)
    return exporters


def _exporter(name: str) -> SpanExporter:
    """An exporter reads its own endpoint, headers and certificates from the variables."""
    if name == "console":
        return ConsoleSpanExporter()
    # The specification's default is HTTP, but Python's other tools take the usual port of gRPC to mean that.
    protocol = otlp_setting("PROTOCOL") or (
        "grpc" if otlp_setting("ENDPOINT").rstrip("/").endswith(":4317") else "http/protobuf"
    )
    if (name, protocol) == ("otlp", "grpc"):
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc()
    if (name, protocol) == ("otlp", "http/protobuf"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

        return OverHttp()
    raise ConfigError(
        f"the exporter may be console, or otlp by grpc or http/protobuf, not {quoted(name)} by {quoted(protocol)}"
    )
