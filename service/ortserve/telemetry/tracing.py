"""Starts tracing if the variables ask for it. When they do not, nothing of OpenTelemetry's SDK is imported."""

import logging
from typing import TYPE_CHECKING

from ortserve.errors import ConfigError, message_of
from ortserve.extras import require_extra
from ortserve.telemetry.variables import drop_unknown_propagators, exporter_names

if TYPE_CHECKING:
    from ortserve.telemetry.spans import OnBatch, Tracer

log = logging.getLogger(__name__)


def open_tracer(on_batch: "OnBatch | None" = None) -> "Tracer | None":
    """A cluster may set these variables in every pod, so a problem with them is only a warning."""
    if not exporter_names():
        return None
    drop_unknown_propagators()
    try:
        require_extra("otel", "it", "opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto")
        from ortserve.telemetry.spans import Tracer

        return Tracer(on_batch)
    except (ConfigError, ImportError, OSError, ValueError) as error:
        log.warning("the OTEL_* variables ask for tracing, but it stays off: %s", message_of(error))
        return None
