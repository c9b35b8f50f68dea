"""Any vendor's GPU, through the onnxruntime-ep-webgpu plugin, on Vulkan, Metal or Direct3D."""

import os
import platform
import sys
import threading
from typing import TYPE_CHECKING, Any

from ortserve.errors import DeviceError
from ortserve.runtime import vulkan
from ortserve.runtime.ort import WEBGPU_PLUGIN, installed_wheels
from ortserve.runtime.plugins import plugin_devices
from ortserve.runtime.providers.base import Device, FastPath, Layout, Provider, Resources, Target

if TYPE_CHECKING:
    from ortserve.graph.files import GraphModel

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_NOT_INSTALLED = "the WebGPU plugin is not installed; install ortserve with the [webgpu] extra, in its own venv"
_NO_GPU = "WebGPU finds no GPU; on Linux, install libvulkan1 and the GPU's Vulkan driver, and give this user /dev/dri"


class WebGPUProvider(Provider):
    name = "webgpu"
    ort_name = "WebGpuExecutionProvider"
    device_kinds = ("GPU",)  # the plugin drives one GPU in a process, and picks the fastest kind itself
    memory_type = "webgpu"
    gate = threading.RLock()  # all sessions share that device, and the plugin can crash if two use it at once

    def devices(self) -> list[Device]:
        try:
            return [Device(self.name, "GPU", is_software=self._is_software())]
        except DeviceError as error:
            return [Device(self.name, "GPU", str(error))]

    def _is_software(self) -> bool:
        """Raises `DeviceError` if there is no adapter that may be used."""
        if WEBGPU_PLUGIN not in installed_wheels():
            raise DeviceError(_NOT_INSTALLED)
        listed = self._listed()
        if sys.platform == "linux":
            in_software = [adapter.is_software for adapter in vulkan.adapters()]
        else:
            in_software = [each.device.type.name == "CPU" for each in listed]
        if in_software and all(in_software) and os.environ.get(ALLOW_SOFTWARE) != "1":
            raise DeviceError(f"{_NO_GPU}. To use the software adapter for tests, set {ALLOW_SOFTWARE}=1")
        if not (listed and in_software):
            raise DeviceError(_NO_GPU)
        return all(in_software)

    def _listed(self) -> list[Any]:
        return plugin_devices(WEBGPU_PLUGIN, self.ort_name)

    def precisions(self, device_kind: str) -> tuple[str, ...]:
        return ("fp32", "fp16")

    def identity(self, target: Target) -> list[str]:
        models = [f"{each.device.vendor_id} {each.device.device_id}" for each in self._listed()]
        return [*super().identity(target), platform.version(), *models, *map(str, vulkan.adapters())]

    def make_safe(self, model: "GraphModel", target: Target) -> None:
        from ortserve.graph.webgpu import broadcast_booleans_as_numbers

        super().make_safe(model, target)
        broadcast_booleans_as_numbers(model)

    def fast_paths(self, target: Target) -> tuple[FastPath, ...]:
        # From 32 tokens on, a software adapter gets fused attention wrong, by little enough to pass for FP16 rounding.
        return () if self._is_software() else (FastPath.FUSED,)

    def layouts(self, target: Target, thorough: bool) -> list[Layout]:
        return [Layout(1, 1)]  # see `gate`

    def configure(self, options: Any, target: Target, resources: Resources) -> None:
        options.intra_op_num_threads = 1
        # Products of FP16 numbers would otherwise be added up in FP16 too.
        options.add_provider_for_devices(self._listed()[:1], {"enableMatmulFp32Accumulation": "1"})
