"""The import names of torch-ort-infer, for programs written against it."""

from ortserve import (
    ConversionError,
    CUDAProviderOptions,
    DebugOptions,
    LogLevel,
    OpenVINOProviderOptions,
    ORTInferenceModule,
    __version__,
)

__all__ = [
    "CUDAProviderOptions",
    "ConversionError",
    "DebugOptions",
    "LogLevel",
    "ORTInferenceModule",
    "OpenVINOProviderOptions",
    "__version__",
]
