"""Serve PyTorch models on ONNX Runtime. The names in `__all__` are the whole public Python API."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from ortserve.errors import ConversionError

if TYPE_CHECKING:
    from ortserve.convert.module import ORTInferenceModule
    from ortserve.convert.options import CUDAProviderOptions, DebugOptions, LogLevel, OpenVINOProviderOptions

__version__ = version("ortserve")
__all__ = [
    "CUDAProviderOptions",
    "ConversionError",
    "DebugOptions",
    "LogLevel",
    "ORTInferenceModule",
    "OpenVINOProviderOptions",
]


def __getattr__(name: str) -> Any:
    # Lazy, because the server imports this package and must not import torch.
    if name not in __all__:
        raise AttributeError(f"module 'ortserve' has no attribute {name!r}")
    home = "module" if name == "ORTInferenceModule" else "options"
    return getattr(import_module(f"ortserve.convert.{home}"), name)
