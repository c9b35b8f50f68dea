"""Which provider, device and precision a model is asked to run on."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from ortserve.config.fields import LOWER, Section
from ortserve.errors import quoted


def canonical_backend(word: Any) -> str:
    name = str(word).strip().upper()
    if name in ("VPU", "MYRIAD"):
        return "NPU"
    if not re.fullmatch(r"CPU|NPU|GPU(\.\d+)?", name):
        raise ValueError(f"{quoted(word)} is not a backend; use CPU, GPU, GPU.<number> or NPU (also VPU, MYRIAD)")
    return name


ProviderName = Annotated[Literal["auto", "openvino", "cuda", "cpu", "torch"], LOWER]
Precision = Annotated[Literal["fp32", "fp16", "int8", "auto"], LOWER]
Backend = Annotated[str, BeforeValidator(canonical_backend)]

_BACKENDS = {"cpu": ("CPU",), "cuda": ("GPU",), "torch": ("CPU", "GPU")}


class DeviceChoice(Section):
    """A wish, in which anything may be left open."""

    provider: ProviderName | None = None
    backend: Backend | None = None
    precision: Precision | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        only = _BACKENDS.get(self.provider or "")
        if only and self.backend and not self.backend.startswith(only):
            raise ValueError(f"provider {self.provider} has no backend {self.backend}; use provider openvino for it")
        return self

    @property
    def implied_provider(self) -> str:
        if self.provider in (None, "auto"):
            return "openvino" if self.backend else "auto"
        return self.provider

    @property
    def implied_precision(self) -> str:
        accelerator = self.implied_provider == "openvino" and self.backend not in (None, "CPU")
        return self.precision or ("fp16" if accelerator else "fp32")

    def overridden_by(self, stronger: "DeviceChoice") -> "DeviceChoice":
        """Takes each key that `stronger` sets. A backend belongs to its provider, and goes when that is replaced."""
        provider, backend = self.provider, self.backend
        if stronger.backend:
            # A backend alone implies OpenVINO; but a model is on torch because it runs on nothing else.
            provider = stronger.provider or ("torch" if provider == "torch" and stronger.backend != "NPU" else None)
            backend = stronger.backend
        elif stronger.provider and stronger.provider != self.implied_provider:
            provider, backend = stronger.provider, None
        return DeviceChoice(provider=provider, backend=backend, precision=stronger.precision or self.precision)
