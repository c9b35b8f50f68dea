"""The option objects of `ORTInferenceModule`. Names and argument order are torch-ort-infer's."""

import os
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from pydantic import ValidationError

from ortserve.config.device import DeviceChoice
from ortserve.config.fields import explain
from ortserve.runtime.agreement import JUDGED
from ortserve.runtime.providers import PROVIDERS
from ortserve.runtime.providers.base import Target


class LogLevel(IntEnum):
    VERBOSE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3
    FATAL = 4


@dataclass(frozen=True)
class _Logging:
    log_level: LogLevel


@dataclass(frozen=True)
class _SavedModels:
    save: bool
    name_prefix: str
    path: str


class DebugOptions:
    """`ORTMODULE_LOG_LEVEL` overrides `log_level`.

    With `save_onnx`, each export writes a file such as `<onnx_prefix>_torch_exported_inference.onnx` into
    `ORTMODULE_SAVE_ONNX_PATH`, else `save_path`, else the working directory.
    """

    def __init__(
        self,
        log_level: LogLevel = LogLevel.WARNING,
        save_onnx: bool = False,
        onnx_prefix: str = "",
        save_path: str = "",
    ) -> None:
        if not isinstance(log_level, LogLevel):
            raise TypeError(f"log_level must be a LogLevel, not {type(log_level).__name__}")
        if name := os.environ.get("ORTMODULE_LOG_LEVEL", "").strip().upper():
            if name not in LogLevel.__members__:
                raise ValueError(f"ORTMODULE_LOG_LEVEL is {name!r}; use one of {', '.join(LogLevel.__members__)}")
            log_level = LogLevel[name]
        folder = os.environ.get("ORTMODULE_SAVE_ONNX_PATH") or save_path or os.getcwd()
        if save_onnx:
            if not (Path(folder).is_dir() and os.access(folder, os.W_OK)):
                raise OSError(f"{folder} is not a writable directory; set ORTMODULE_SAVE_ONNX_PATH to one")
            if not isinstance(onnx_prefix, str):
                raise TypeError(f"onnx_prefix must be a string, not {type(onnx_prefix).__name__}")
            if not onnx_prefix:
                raise ValueError("save_onnx needs an onnx_prefix to name the file")
        self.logging = _Logging(log_level)
        self.save_onnx_models = _SavedModels(save_onnx, onnx_prefix, folder)


@dataclass(frozen=True)
class OpenVINOProviderOptions:
    """`provider="cpu"` selects ONNX Runtime's own CPU provider. `precision` defaults to FP32 on the CPU, else FP16."""

    provider: str = "openvino"
    backend: str = "CPU"
    precision: str | None = None

    def __post_init__(self) -> None:
        if str(self.provider).strip().lower() not in ("openvino", "cpu"):
            raise ValueError(
                f"provider must be 'openvino' or 'cpu', not {self.provider!r}. It is the first argument: name the "
                "others, as in OpenVINOProviderOptions(backend='GPU', precision='FP16')"
            )
        precision = self._target().precision
        object.__setattr__(self, "precision", self.precision or precision.upper())

    def _target(self) -> Target:
        return _valid_target(self.provider, self.backend, self.precision)


@dataclass(frozen=True, kw_only=True)
class CUDAProviderOptions:
    """`use_tf32` lets FP32 matrix products round to TF32, which is faster and keeps about three digits."""

    device_id: int = 0
    precision: str = "FP32"
    use_tf32: bool = False

    def __post_init__(self) -> None:
        if type(self.device_id) is not int or self.device_id < 0:
            raise ValueError(f"device_id must be 0 or a larger integer, not {self.device_id!r}")
        self._target()

    def _target(self) -> Target:
        return _valid_target("cuda", f"GPU.{self.device_id}", self.precision)


@dataclass(frozen=True, kw_only=True)
class WebGPUProviderOptions:
    """The plugin picks the GPU itself."""

    precision: str = "FP32"

    def __post_init__(self) -> None:
        self._target()

    def _target(self) -> Target:
        return _valid_target("webgpu", "GPU", self.precision)


ProviderOptions = OpenVINOProviderOptions | CUDAProviderOptions | WebGPUProviderOptions


def _valid_target(provider: str, backend: str, precision: str | None) -> Target:
    """Refuses what no machine can run; whether this one has the device shows at the first call."""
    try:
        choice = DeviceChoice.model_validate({"provider": provider, "backend": backend, "precision": precision})
    except ValidationError as error:
        raise ValueError(explain(error)) from None
    if "," in (choice.backend or ""):
        raise ValueError(f"a module runs on one device, not on {choice.backend}")
    target = Target(choice.implied_provider, choice.backend or "CPU", choice.implied_precision)
    # INT8 and BF16 are for the server, which has samples to judge them on.
    precisions = [each for each in PROVIDERS[target.provider].precisions(target.device_kind) if each not in JUDGED]
    if target.precision not in precisions:
        raise ValueError(f"{provider} {backend} runs {' or '.join(precisions).upper()}, not {precision}")
    return target
