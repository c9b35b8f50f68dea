"""Serve PyTorch models on ONNX Runtime. The names in `__all__` are the whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortserve.errors import ConversionError, OrtserveError
from ortserve.release import __version__ as __version__

if TYPE_CHECKING:
    from ortserve.convert.module import ORTInferenceModule
    from ortserve.convert.options import (
        CUDAProviderOptions,
        DebugOptions,
        LogLevel,
        OpenVINOProviderOptions,
        WebGPUProviderOptions,
    )
    from ortserve.in_process import Model, load
    from ortserve.server import Server
    from ortserve.tasks.common.image import open_image

__all__ = [
    "CUDAProviderOptions",
    "ConversionError",
    "DebugOptions",
    "LogLevel",
    "Model",
    "ORTInferenceModule",
    "OpenVINOProviderOptions",
    "OrtserveError",
    "Server",
    "WebGPUProviderOptions",
    "load",
    "open_image",
]
_HOMES = {
    "ORTInferenceModule": "convert.module",
    "Model": "in_process",
    "load": "in_process",
    "Server": "server",
    "open_image": "tasks.common.image",
}


def __getattr__(name: str) -> Any:
    # Lazy, because the server imports this package and must not import torch.
    if name not in __all__:
        raise AttributeError(f"module 'ortserve' has no attribute {name!r}")
    return getattr(import_module(f"ortserve.{_HOMES.get(name, 'convert.options')}"), name)
