"""The registry of providers, and which of their devices work on this machine."""

from dataclasses import replace

from ortserve.errors import DeviceError
from ortserve.runtime.providers.base import Device, Provider, Target
from ortserve.runtime.providers.cpu import CPUProvider
from ortserve.runtime.providers.cuda import CUDAProvider
from ortserve.runtime.providers.openvino import OpenVINOProvider
from ortserve.runtime.providers.pytorch import TorchProvider
from ortserve.runtime.providers.webgpu import WebGPUProvider

PROVIDERS: dict[str, Provider] = {
    provider.name: provider
    for provider in (CPUProvider(), OpenVINOProvider(), CUDAProvider(), WebGPUProvider(), TorchProvider())
}


AUTO = "auto"  # in place of a provider or a precision
CPU = Target(CPUProvider.name)  # every machine has it
PROVIDER_OF_BACKENDS = OpenVINOProvider.name  # the provider that is assumed when only a backend is named


def provider_of(target: Target) -> Provider:
    return PROVIDERS[target.provider]


def library_default() -> Target:
    """Where `ORTInferenceModule` runs when it is given no options."""
    devices = PROVIDERS[OpenVINOProvider.name].devices()
    return Target(OpenVINOProvider.name) if Device(OpenVINOProvider.name, "CPU") in devices else CPU


def all_devices() -> list[Device]:
    return [device for provider in PROVIDERS.values() for device in provider.devices()]


def targets_for(provider_name: str, backend: str | None, precision: str) -> list[Target]:
    """The targets that fit here: several for `auto`, else one. Raises `DeviceError` if none does."""
    if provider_name == AUTO:
        devices = [device for device in all_devices() if not (device.problem or device.is_software)]
        places = [Target(each.provider, each.backend) for each in devices if PROVIDERS[each.provider].automatic]
    else:
        provider = PROVIDERS[provider_name]
        place = Target(provider.name, backend or provider.device_kinds[0])
        places = [
            require(
                replace(place, precision=provider.precisions(place.device_kind)[0] if precision == AUTO else precision)
            )
        ]
    targets = [
        replace(place, precision=each)
        for place in places
        for each in PROVIDERS[place.provider].precisions(place.device_kind)
    ]
    if precision == AUTO:
        return [target for target in targets if (target.device_kind, target.precision) != ("CPU", "fp16")]
    if not any(target.precision == precision for target in targets):
        raise DeviceError(f"no device here runs {precision}. {_available()}")
    return [target for target in targets if target.precision == precision]


def require(target: Target) -> Target:
    """Returns `target` under its device's own name ("GPU" may be "GPU.0"), or says why it cannot be used.

    ONNX Runtime itself would fall back to the CPU without raising.
    """
    provider = PROVIDERS[target.provider]
    device = device_of(target)
    precisions = provider.precisions(target.device_kind)
    if target.precision not in precisions:
        raise DeviceError(
            f"{target.place} does not run {target.precision}, only {' or '.join(precisions)}. {_available()}"
        )
    return replace(target, backend=device.backend)


def device_of(target: Target) -> Device:
    """Returns the target's device. Raises `DeviceError` if it is missing or unusable."""
    devices = {device.backend: device for device in provider_of(target).devices()}
    spellings = (target.backend, f"{target.backend}.0", target.backend.removesuffix(".0"))
    device = next((devices[name] for name in spellings if name in devices), None)
    if device and not device.problem:
        return device
    nearest = device or devices.get(target.device_kind)
    problem = nearest.problem if nearest and nearest.problem else "there is no such device"
    raise DeviceError(f"{target.place} is not available: {problem}. {_available()}")


def _available() -> str:
    working = [
        f"{Target(x.provider, x.backend).place} (provider: {x.provider})" for x in all_devices() if not x.problem
    ]
    return f"Available here: {', '.join(working)}"
