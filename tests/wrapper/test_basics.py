import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import ortserve
from ortserve import ConversionError, OpenVINOProviderOptions, ORTInferenceModule
from tests.support import tiny
from tests.support.wrapping import Function, assert_runs_like, counting_exports, wrap


def test_the_public_names_are_these_and_importing_them_is_lazy():
    assert sorted(ortserve.__all__) == [
        "CUDAProviderOptions",
        "ConversionError",
        "DebugOptions",
        "LogLevel",
        "Model",
        "ORTInferenceModule",
        "OpenVINOProviderOptions",
        "OrtserveError",
        "Server",
        "WebGPUProviderOptions",
        "load",
        "open_image",
    ]
    assert all(getattr(ortserve, name) for name in ortserve.__all__)
    subprocess.run([sys.executable, "-c", "import ortserve, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.slow
def test_one_export_from_a_batch_of_one_serves_every_batch_and_length():
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**tiny.ENCODER))
    tokenizer, wrapper = tiny.wordpiece_tokenizer(), ORTInferenceModule(model)
    assert wrapper.execution is None
    with counting_exports() as export:
        for texts in (tiny.TEXTS[:1], tiny.TEXTS, tiny.TEXTS[1:3]):
            output = assert_runs_like(wrapper, model, **tokenizer(texts, padding=True, return_tensors="pt"))
            assert output.logits.shape == (len(texts), 2)
    assert export.call_count == 1


@pytest.mark.openvino
def test_the_default_is_openvino_on_the_cpu_in_fp32():
    model = nn.Linear(3, 2)
    wrapper = ORTInferenceModule(model)
    assert_runs_like(wrapper, model, torch.randn(2, 3))
    execution = wrapper.execution
    assert (execution.provider, execution.backend, execution.precision) == ("openvino", "CPU", "FP32")
    assert list(execution.nodes) == ["openvino"]


@pytest.mark.parametrize("options", [None, OpenVINOProviderOptions("cpu")])
def test_nearly_neutral_constants_survive(options):
    model = Function(lambda x: (x / (x.norm() + 1e-8), x * 0.999995))
    wrapper = wrap(model, provider_options=options)
    _, scaled = assert_runs_like(wrapper, model, torch.full((2, 3), 2.0))
    assert (scaled < 2).all()
    assert_runs_like(wrapper, model, torch.zeros(2, 3))


def test_a_graph_that_differs_from_pytorch_is_refused():
    wrapper = wrap(lambda x: x * (1.01 if torch.compiler.is_exporting() else 1))
    with pytest.raises(ConversionError, match="does not match PyTorch"):
        wrapper(torch.ones(2))
