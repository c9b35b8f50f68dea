"""Execution providers that come in a wheel of their own, and are registered with ONNX Runtime when first wanted."""

import threading
from functools import cache
from importlib import import_module
from typing import Any

from ortserve.errors import DeviceError, first_line
from ortserve.runtime.ort import installed_wheels, onnxruntime

_registering = threading.Lock()  # a second registration of a plugin is an error


def plugin_devices(wheel: str, ort_name: str) -> list[Any]:
    """The plugin's `OrtEpDevice`s, or none if it is not installed. Raises `DeviceError` if it cannot be loaded."""
    if wheel not in installed_wheels():
        return []
    with _registering:
        _register(wheel)
    return [device for device in onnxruntime().get_ep_devices() if device.ep_name == ort_name]


@cache
def _register(wheel: str) -> None:
    ort = onnxruntime()
    try:
        ort.register_execution_provider_library(wheel, import_module(wheel.replace("-", "_")).get_library_path())
    except Exception as error:  # ORT's exceptions share no narrower base
        raise DeviceError(f"ONNX Runtime {ort.__version__} cannot load {wheel}: {first_line(error)}") from error
