"""Asks the Vulkan loader for its adapters.

ONNX Runtime lists a GPU that it finds on the PCI bus, also one without a driver. WebGPU would then silently take
Mesa's software adapter, which Linux distributions install together with the real drivers.
"""

import ctypes
import struct
from functools import cache
from typing import NamedTuple

_INSTANCE_CREATE_INFO = 1
_CPU_TYPE = 4
_MOST_ADAPTERS = 32
_PROPERTIES_BYTES = 2048  # VkPhysicalDeviceProperties has 824
_PROPERTIES = struct.Struct("5I256s")  # its start: API version, driver version, vendor, device, type and name


class Adapter(NamedTuple):
    name: str
    driver_version: int
    is_software: bool


@cache
def adapters() -> list[Adapter]:
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    instance = ctypes.c_void_p()
    request = (ctypes.c_uint32 * 16)(_INSTANCE_CREATE_INFO)  # with no layers and no extensions
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    try:
        count = ctypes.c_uint32(_MOST_ADAPTERS)
        handles = (ctypes.c_void_p * _MOST_ADAPTERS)()
        if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return []
        return [_adapter(loader, ctypes.c_void_p(handle)) for handle in handles[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)


def _adapter(loader: ctypes.CDLL, handle: ctypes.c_void_p) -> Adapter:
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    loader.vkGetPhysicalDeviceProperties(handle, properties)
    _, driver_version, _, _, kind, name = _PROPERTIES.unpack_from(properties)
    return Adapter(name.partition(b"\0")[0].decode(errors="replace"), driver_version, kind == _CPU_TYPE)
