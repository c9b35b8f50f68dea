"""OpenTelemetry's standard variables."""

import logging
import os
from importlib.metadata import entry_points

log = logging.getLogger(__name__)


def otlp_setting(name: str) -> str:
    """An OTLP exporter variable: the one for traces, or else the one for all signals."""
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def exporter_names() -> list[str]:
    """Empty if tracing is off."""
    names = _variable("OTEL_TRACES_EXPORTER") or ("otlp" if otlp_setting("ENDPOINT") else "none")
    return [] if names == "none" or _variable("OTEL_SDK_DISABLED") == "true" else [x.strip() for x in names.split(",")]


def drop_unknown_propagators() -> None:
    """Call it before importing FastAPI, whose import of OpenTelemetry fails on a name that is not installed.

    It edits the variable, so workers get the corrected one. With no name left, the library takes its default.
    """
    names = [name.strip() for name in _variable("OTEL_PROPAGATORS").split(",") if name.strip()]
    known = {"none", *entry_points(group="opentelemetry_propagator").names} if names else set()
    if unknown := [name for name in names if name not in known]:
        log.warning("OTEL_PROPAGATORS: going on without what is not installed: %s", ", ".join(unknown))
    if kept := [name for name in names if name in known]:
        os.environ["OTEL_PROPAGATORS"] = ",".join(kept)
    else:
        os.environ.pop("OTEL_PROPAGATORS", None)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
