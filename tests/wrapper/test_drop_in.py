"""Programs written for torch-ort-infer."""

import runpy

import onnx
import pytest
from torch import nn

import ortserve
from tests.support.devices import is_present
from tests.support.wrapping import assert_runs_like, random
from torch_ort import CUDAProviderOptions, DebugOptions, LogLevel, OpenVINOProviderOptions, ORTInferenceModule


@pytest.mark.openvino
def test_the_old_argument_order_and_save_onnx(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTMODULE_SAVE_ONNX_PATH", str(tmp_path))
    model = nn.Linear(3, 2)
    wrapper = ORTInferenceModule(
        model, DebugOptions(LogLevel.WARNING, True, "mine"), OpenVINOProviderOptions("openvino", "CPU", "FP32")
    )
    assert ORTInferenceModule is ortserve.ORTInferenceModule
    assert not list(tmp_path.iterdir())
    assert_runs_like(wrapper, model, random(2, 3))
    (file,) = tmp_path.iterdir()
    graph = onnx.load(file).graph
    assert (file.name, graph.input[0].name, graph.output[0].name) == (
        "mine_torch_exported_inference.onnx",
        "input",
        "output-0",
    )


def test_options_read_back(monkeypatch):
    options = OpenVINOProviderOptions()
    assert (options.provider, options.backend, options.precision) == ("openvino", "CPU", "FP32")
    assert OpenVINOProviderOptions(backend="MYRIAD").precision == "FP16"
    assert DebugOptions(LogLevel.INFO).logging.log_level == 1
    monkeypatch.setenv("ORTMODULE_LOG_LEVEL", "ERROR")
    assert DebugOptions(LogLevel.INFO).logging.log_level is LogLevel.ERROR


def test_a_verbose_log_level_shows_the_exporter(capfd):
    ORTInferenceModule(nn.ReLU(), DebugOptions(LogLevel.INFO))(random(2))
    assert "[torch.onnx]" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: OpenVINOProviderOptions("GPU", "FP16"), ValueError),
        (lambda: OpenVINOProviderOptions(backend="TPU"), ValueError),
        (lambda: OpenVINOProviderOptions(backend="CPU", precision="FP16"), ValueError),
        (lambda: OpenVINOProviderOptions(backend="VPU", precision="FP32"), ValueError),
        (lambda: CUDAProviderOptions(precision="FP8"), ValueError),
        (lambda: CUDAProviderOptions(device_id=-1), ValueError),
        (lambda: DebugOptions(log_level=2), TypeError),
        (lambda: DebugOptions(save_onnx=True, onnx_prefix="a", save_path="/no/such/folder"), OSError),
        (lambda: DebugOptions(save_onnx=True, onnx_prefix=3), TypeError),
        (lambda: DebugOptions(save_onnx=True), ValueError),
        (lambda: ORTInferenceModule(nn.ReLU(), OpenVINOProviderOptions()), TypeError),
        (lambda: ORTInferenceModule(nn.ReLU(), fallback="cpu"), ValueError),
    ],
)
def test_invalid_options_are_errors(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize(
    ("options", "device"),
    [(OpenVINOProviderOptions(backend="MYRIAD"), ("openvino", "NPU")), (CUDAProviderOptions(), ("cuda", "GPU"))],
)
def test_a_missing_device_is_an_error_even_with_a_fallback(options, device):
    if is_present(*device):
        pytest.skip("this machine has the device")
    with pytest.raises(ortserve.ConversionError, match="Available here: ONNX Runtime on the CPU"):
        ORTInferenceModule(nn.ReLU(), provider_options=options, fallback="torch")(random(2))


def test_configure_checks_the_install_and_lists_the_devices(capsys):
    runpy.run_module("torch_ort.configure", run_name="__main__")
    output = capsys.readouterr().out
    assert "NPU" in output
    assert "a test model ran with" in output
