"""Which provider, device and precision a model is asked to run on."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from ortserve.config.fields import LOWER, Section, one_of
from ortserve.errors import quoted
from ortserve.runtime.providers import AUTO, PROVIDER_OF_BACKENDS, PROVIDERS


def canonical_backend(written: Any) -> str:
    """One device, or several GPUs between commas."""
    words = written if isinstance(written, list | tuple) else str(written).split(",")
    names = [_device_name(word) for word in words if str(word).strip()] or [_device_name(written)]
    if len(names) > 1 and not all(name.startswith("GPU.") for name in names):
        raise ValueError(f"several devices must be numbered GPUs, as in GPU.0,GPU.1, not {quoted(written)}")
    if len(set(names)) < len(names):
        raise ValueError(f"{quoted(written)} names a device twice")
    return ",".join(names)


def _device_name(word: Any) -> str:
    name = str(word).strip().upper()
    if name in ("VPU", "MYRIAD"):
        return "NPU"
    if not re.fullmatch(r"CPU|NPU|GPU(\.\d+)?", name):
        raise ValueError(f"{quoted(word)} is not a backend; use CPU, GPU, GPU.<number> or NPU (also VPU, MYRIAD)")
    return name


ProviderName = Annotated[str, one_of(lambda: [AUTO, *PROVIDERS]), LOWER]
Precision = Annotated[Literal["fp32", "fp16", "bf16", "int8", "auto"], LOWER]
Backend = Annotated[str, BeforeValidator(canonical_backend)]


class DeviceChoice(Section):
    """Anything may be left open."""

    provider: ProviderName | None = None
    backend: Backend | None = None
    precision: Precision | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        provider = PROVIDERS.get(self.provider or AUTO)
        if provider and self.backend and not self.backend.startswith(provider.device_kinds):
            raise ValueError(
                f"provider {self.provider} has no backend {self.backend}; use provider {PROVIDER_OF_BACKENDS} for it"
            )
        return self

    @classmethod
    def on_torch(cls) -> Self:
        return cls(provider=next(name for name, provider in PROVIDERS.items() if provider.runs_original))

    @property
    def implied_provider(self) -> str:
        if self.provider in (None, AUTO):
            return PROVIDER_OF_BACKENDS if self.backend else AUTO
        return str(self.provider)

    @property
    def implied_precision(self) -> str:
        if self.precision or not self.backend:
            return self.precision or "fp32"
        return PROVIDERS[self.implied_provider].default_precision(self.backend.partition(".")[0])

    @property
    def runs_original(self) -> bool:
        """Whether the PyTorch model itself runs, and not a converted graph."""
        return self.provider in PROVIDERS and PROVIDERS[self.provider].runs_original

    def overridden_by(self, stronger: "DeviceChoice") -> "DeviceChoice":
        """Takes each key that `stronger` sets. Replacing the provider drops the backend, which belongs to it."""
        provider = self.provider
        backend = self.backend
        if stronger.backend:
            # A backend alone implies OpenVINO. A model on torch stays there, since it runs on nothing else.
            stays = self.runs_original and stronger.backend.startswith(PROVIDERS[self.implied_provider].device_kinds)
            provider = stronger.provider or (provider if stays else None)
            backend = stronger.backend
        elif stronger.provider and stronger.provider != self.implied_provider:
            provider = stronger.provider
            backend = None
        return DeviceChoice(provider=provider, backend=backend, precision=stronger.precision or self.precision)
