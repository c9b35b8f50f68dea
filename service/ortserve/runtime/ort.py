"""The one import of ONNX Runtime."""

import os
from functools import cache
from importlib import metadata
from typing import Any

from ortserve.errors import DeviceError

_WHEELS = ("onnxruntime", "onnxruntime-openvino", "onnxruntime-gpu")
PLUGIN_WHEEL = "onnxruntime-ep-openvino"


@cache
def installed_wheels() -> dict[str, str]:
    versions = {}
    for wheel in (*_WHEELS, PLUGIN_WHEEL):
        for distribution in metadata.distributions(name=wheel):
            versions[wheel] = distribution.version
    return versions


@cache
def onnxruntime() -> Any:
    wheels = [wheel for wheel in installed_wheels() if wheel in _WHEELS]
    if not wheels:
        raise DeviceError("ONNX Runtime is not installed: install ortserve with the extra [openvino], [cuda] or [cpu]")
    if len(wheels) > 1:
        raise DeviceError(
            f"{' and '.join(wheels)} overwrite each other: run `pip uninstall {' '.join(wheels)}`, "
            "then install ortserve with one of the extras [openvino], [cuda] or [cpu]"
        )
    # Official builds report to Microsoft unless this is set before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as module

    return module
