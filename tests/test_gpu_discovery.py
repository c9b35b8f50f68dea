"""Which GPUs count as working, with stand-ins for what their drivers and plugins report."""

from types import SimpleNamespace

import pytest

from ortserve.errors import DeviceError
from ortserve.runtime import nvidia, plugins, vulkan
from ortserve.runtime.ort import WEBGPU_PLUGIN
from ortserve.runtime.providers import PROVIDERS, cuda, openvino, require, targets_for, webgpu
from ortserve.runtime.providers.base import Target

REAL, SOFTWARE = vulkan.Adapter("Radeon", 1, is_software=False), vulkan.Adapter("llvmpipe", 1, is_software=True)


@pytest.fixture
def nvidia_gpus(monkeypatch):
    """Takes the driver's CUDA version, and each GPU's name and compute capability."""

    def install(version, *gpus, runtime=(1, 32)):
        def put(address, value):
            address._obj.value = value

        driver = SimpleNamespace(
            cuDeviceGetCount=lambda count: put(count, len(gpus)),
            cuDeviceGet=put,
            cuDriverGetVersion=lambda address: put(address, version),
            cuDeviceGetName=lambda name, size, device: setattr(name, "value", gpus[device.value][0].encode()),
            cuDeviceGetAttribute=lambda part, code, device: put(part, gpus[device.value][{75: 1, 76: 2}[code]]),
        )
        ort = SimpleNamespace(
            get_available_providers=lambda: ["CUDAExecutionProvider"], __version__="1.32.0", cuda_version="13.0"
        )
        monkeypatch.setattr(cuda, "platform", SimpleNamespace(machine=lambda: "x86_64"))
        monkeypatch.setattr(nvidia, "_driver", lambda: driver)
        monkeypatch.setattr(cuda, "onnxruntime", lambda: ort)
        monkeypatch.setattr(cuda, "runtime_version", lambda: runtime)

    return install


def test_a_gpu_that_the_wheel_has_no_code_for_is_named_and_left_out(nvidia_gpus):
    nvidia_gpus(13000, ("V100", 7, 0), ("H100", 9, 0), ("B200", 10, 0), ("T4", 7, 5))
    assert [each.backend for each in targets_for("auto", None, "fp32") if each.provider == "cuda"] == ["GPU.1", "GPU.3"]
    for backend, cause in (("GPU", "V100, whose compute capability is 7.0"), ("GPU.2", "B200")):
        with pytest.raises(DeviceError, match=f"no code for the {cause}"):
            require(Target("cuda", backend))


def test_a_later_wheel_may_have_code_for_a_newer_gpu(nvidia_gpus):
    nvidia_gpus(13010, ("V100", 7, 0), ("B200", 10, 0), runtime=(1, 40))
    assert [bool(each.problem) for each in PROVIDERS["cuda"].devices()] == [True, False]


def test_an_old_nvidia_driver_is_named(nvidia_gpus):
    nvidia_gpus(12080, ("H100", 9, 0))
    with pytest.raises(DeviceError, match=r"supports CUDA 12\.8, and CUDA 13 needs driver 580"):
        require(Target("cuda", "GPU"))


@pytest.mark.parametrize(
    ("adapters", "allowed", "works", "is_automatic"),
    [
        ([SOFTWARE, REAL], "", True, True),
        ([SOFTWARE, REAL], "1", True, True),
        ([SOFTWARE], "1", True, False),
        ([SOFTWARE], "", False, False),
        ([], "1", False, False),
    ],
)
def test_a_gpu_without_its_vulkan_driver_is_no_gpu(monkeypatch, adapters, allowed, works, is_automatic):
    monkeypatch.setattr(webgpu, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(webgpu, "installed_wheels", lambda: [WEBGPU_PLUGIN])
    monkeypatch.setattr(webgpu, "plugin_devices", lambda *names: ["a GPU on the PCI bus"])
    monkeypatch.setattr(vulkan, "adapters", lambda: adapters)
    monkeypatch.setenv(webgpu.ALLOW_SOFTWARE, allowed)
    (device,) = PROVIDERS["webgpu"].devices()
    assert (device.problem is None) == works
    assert (Target("webgpu", "GPU") in targets_for("auto", None, "fp32")) == is_automatic


@pytest.mark.webgpu
def test_the_vulkan_loader_and_the_plugin_agree_on_whether_there_is_a_real_gpu():
    (device,) = PROVIDERS["webgpu"].devices()
    kinds = {each.device.type.name for each in plugins.plugin_devices(WEBGPU_PLUGIN, PROVIDERS["webgpu"].ort_name)}
    assert device.is_software or "GPU" in kinds
    assert all(adapter.name.isprintable() and adapter.name for adapter in vulkan.adapters())
    assert (Target("webgpu", "GPU") in targets_for("auto", None, "fp32")) != device.is_software


def test_a_plugin_that_cannot_be_loaded_is_explained_and_stops_nothing_else(monkeypatch):
    for module in (plugins, webgpu):
        monkeypatch.setattr(module, "installed_wheels", lambda: ["a-broken-plugin"])
    monkeypatch.setattr(webgpu, "WEBGPU_PLUGIN", "a-broken-plugin")
    with pytest.raises(DeviceError, match="cannot load a-broken-plugin"):
        require(Target("webgpu", "GPU"))
    assert Target("cpu") in targets_for("auto", None, "fp32")


def test_an_intel_gpu_that_the_plugin_cannot_tell_from_its_twin_is_refused(monkeypatch):
    listed = [SimpleNamespace(ep_metadata={"ov_device": name}) for name in ("CPU", "GPU.0", "GPU.1", "GPU.1")]
    monkeypatch.setattr(openvino, "plugin_devices", lambda *names: listed)
    monkeypatch.setattr(openvino, "_wheel_devices", list)
    assert require(Target("openvino", "GPU.1")).backend == "GPU.1"
    with pytest.raises(DeviceError, match="identical GPU"):
        require(Target("openvino", "GPU.2"))
