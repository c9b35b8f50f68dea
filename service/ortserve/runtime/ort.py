"""The one import of ONNX Runtime, the opening of graph files in it, and every use of its private parts."""

import os
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ortserve.errors import DeviceError
from ortserve.extras import MAIN_EXTRAS

_WHEELS = ("onnxruntime", "onnxruntime-openvino", "onnxruntime-gpu")
OPENVINO_PLUGIN = "onnxruntime-ep-openvino"
WEBGPU_PLUGIN = "onnxruntime-ep-webgpu"
_ERRORS_ONLY = 3


@cache
def installed_wheels() -> dict[str, str]:
    versions = {}
    for wheel in (*_WHEELS, OPENVINO_PLUGIN, WEBGPU_PLUGIN):
        for distribution in metadata.distributions(name=wheel):
            versions[wheel] = distribution.version
    return versions


@cache
def onnxruntime() -> Any:
    wheels = [wheel for wheel in installed_wheels() if wheel in _WHEELS]
    if not wheels:
        raise DeviceError(f"ONNX Runtime is not installed: install ortserve with {MAIN_EXTRAS}")
    if len(wheels) > 1:
        raise DeviceError(
            f"{' and '.join(wheels)} overwrite each other: run `pip uninstall {' '.join(wheels)}`, "
            f"then install ortserve with {MAIN_EXTRAS}"
        )
    # Official builds report to Microsoft unless this is set before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as module

    # A session's level does not reach this logger, which warns at each CUDA session that no plugin has its device.
    module.set_default_logger_severity(_ERRORS_ONLY)
    return module


def runtime_version() -> tuple[int, ...]:
    return tuple(map(int, onnxruntime().__version__.split(".")[:2]))


def open_session(graph: Path, options: Any, providers: list[Any] | None, unwanted_fusions: Sequence[str] = ()) -> Any:
    """Opens a session without Pad_Fusion.

    That fusion moves zero padding into a MaxPool, which ignores it, and so changes the result where border values are
    negative.
    """
    disabled = ["Pad_Fusion", *unwanted_fusions]
    return onnxruntime().InferenceSession(
        str(graph), options, providers=providers, enable_fallback=0, disabled_optimizers=disabled
    )


def openvino_device_ids() -> list[str]:
    """The devices that the onnxruntime-openvino wheel finds."""
    return list(onnxruntime().capi._pybind_state.get_available_openvino_device_ids())


def dlpack_object(ort_value: Any) -> Any:
    """The object inside an `OrtValue` that `from_dlpack` can read."""
    return ort_value._ortvalue
