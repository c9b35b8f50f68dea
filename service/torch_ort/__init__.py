"""The import names of torch-ort and torch-ort-infer, for programs written against them."""

from ortserve import (
    ConversionError,
    CUDAProviderOptions,
    DebugOptions,
    LogLevel,
    OpenVINOProviderOptions,
    ORTInferenceModule,
    __version__,
)
from ortserve.training.module import ORTModule, set_seed

__all__ = [
    "CUDAProviderOptions",
    "ConversionError",
    "DebugOptions",
    "LogLevel",
    "ORTInferenceModule",
    "ORTModule",
    "OpenVINOProviderOptions",
    "__version__",
    "set_seed",
]
