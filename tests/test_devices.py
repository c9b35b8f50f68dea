"""Each provider's path: on its hardware where that exists, and as far as a CPU can take it elsewhere."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers

from ortserve import CUDAProviderOptions, OpenVINOProviderOptions, WebGPUProviderOptions, load
from ortserve.convert.tensor_io import run_in_place
from ortserve.runtime.providers import PROVIDERS
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session
from tests.support import tiny
from tests.support.devices import GPU_PROVIDERS, is_present, scores
from tests.support.server import error_of, ortserve, serving
from tests.support.wrapping import random, wrap

gpu, webgpu, intel_gpu, npu = pytest.mark.gpu, pytest.mark.webgpu, pytest.mark.intel_gpu, pytest.mark.npu
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2}


@pytest.mark.parametrize(
    ("provider", "backend", "precision"),
    [
        ("cpu", "CPU", "fp16"),
        pytest.param("cuda", "GPU", "fp32", marks=gpu),
        pytest.param("cuda", "GPU", "fp16", marks=gpu),
        pytest.param("webgpu", "GPU", "fp32", marks=webgpu),
        pytest.param("webgpu", "GPU", "fp16", marks=webgpu),
        pytest.param("openvino", "GPU", "fp32", marks=intel_gpu),
        pytest.param("openvino", "GPU", "fp16", marks=intel_gpu),
        pytest.param("openvino", "NPU", "fp16", marks=npu),
    ],
)
@pytest.mark.slow
def test_the_server_runs_on_the_device_asked_for(server, zoo, cache, provider, backend, precision):
    flags = ["--provider", provider, "--backend", backend, "--precision", precision, "--model", "bert,resnet"]
    with serving(zoo, *flags, prepared=True, cache=cache) as device:
        actual, expected = (scores(each.predict("bert", tiny.TEXTS)) for each in (device, server))
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE[precision])
        for model in ("bert", "resnet"):
            status = device.status(model)
            execution = status["execution"]
            assert (execution["provider"], execution["backend"][:3], execution["precision"]) == (
                provider,
                backend,
                precision,
            )
            assert status["verification"]["batching"]
            assert execution["software"] == any("software adapter" in each for each in status["warnings"])
            assert precision == "fp32" or status["verification"]["max_error"] > 1e-5


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(WebGPUProviderOptions(), marks=webgpu),
        pytest.param(WebGPUProviderOptions(precision="FP16"), marks=webgpu),
        pytest.param(CUDAProviderOptions(), marks=gpu),
        pytest.param(CUDAProviderOptions(precision="FP16"), marks=gpu),
        pytest.param(OpenVINOProviderOptions(backend="GPU"), marks=intel_gpu),
        pytest.param(OpenVINOProviderOptions(backend="VPU"), marks=npu),
    ],
    ids=str,
)
def test_the_wrapper_keeps_masks_epsilons_and_large_sums_safe(options):
    weight = random(8, 8)

    def attend(x, mask):
        hidden = x @ weight
        weights = (hidden @ hidden.T / 8 + (1 - mask) * torch.finfo(torch.float32).min).softmax(-1)
        return weights @ hidden, (hidden * 300).pow(2).mean(-1), hidden / (hidden.norm() + 1e-12)

    wrapper = wrap(attend, provider_options=options)
    for x, mask in [(random(4, 8), torch.tensor([1.0, 1, 0, 0])), (torch.zeros(3, 8), torch.zeros(3))]:
        torch.testing.assert_close(wrapper(x, mask), attend(x, mask), atol=2e-2, rtol=2e-2)
    assert wrapper.execution.precision == options.precision


def test_the_fp16_graph_has_fp16_products_and_fp32_softmax(server, cache):
    model = ir.load(cache / "bundles" / server.status("bert")["version"] / "model.onnx")
    PROVIDERS["cuda"].make_safe(model, Target("cuda", "GPU", "fp16"))
    watched = ("MatMul", "Softmax", "LayerNormalization")
    kinds = {(node.op_type, node.outputs[0].dtype.name) for node in model.graph if node.op_type in watched}
    assert kinds == {("MatMul", "FLOAT16"), ("Softmax", "FLOAT"), ("LayerNormalization", "FLOAT")}
    assert model.graph.outputs[-1].name == "ortserve.bad_index"  # CUDA reads zeros for an index out of range


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_io_binding_reads_tensors_in_place_and_leaves_outputs_on_the_device(tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch is built without CUDA")
    graph = "g (float[N, M] x, float z) => (float[N, M] y, bool[N, M] b) { y = Add(x, z)  b = Greater(x, z) }"
    session = Session(
        tiny.save_onnx(tmp_path / "m.onnx", graph), Target(device, "CPU" if device == "cpu" else "GPU"), Resources(1)
    )
    inputs = [[random(3, 2, seed=seed).to(device).T, torch.tensor(0.5)] for seed in (0, 1)]
    outputs = [run_in_place(session, ["x", "z"], tensors, tensors[0].device) for tensors in inputs]
    torch.testing.assert_close(outputs, [[x + z, x > z] for x, z in inputs])


@gpu
def test_cuda_tensors_stay_on_the_device():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch is built without CUDA")
    model = torch.nn.Linear(3, 2).cuda()
    wrapper, x = wrap(model, provider_options=CUDAProviderOptions()), random(4, 3).cuda()
    torch.testing.assert_close(wrapper(x), model(x))
    assert wrapper.execution.provider == "cuda"


@pytest.mark.openvino
@pytest.mark.slow
def test_buckets_give_the_same_answers_with_the_whole_graph_on_openvino(server, zoo, cache, tmp_path):
    for model in ("bert", "resnet", "sequence"):
        config = f"source: {cache}/bundles/{server.status(model)['version']}\nbackend: CPU\noptional: true"
        tiny.write_model(tmp_path / model, f"{config}\nbuckets: {{batch: [2, 4], length: [8]}}")
    with serving(tmp_path, prepared=True, cache=cache) as static:
        texts = [*tiny.TEXTS, "good " * 100]
        np.testing.assert_allclose(*(scores(each.predict("bert", texts)) for each in (static, server)), atol=1e-4)
        assert static.status("bert")["tuning"]["setup"]["buckets"] == [[2, 8], [2, 48], [4, 8], [4, 48]]
        for model in ("bert", "resnet"):
            execution = static.status(model)["execution"]
            assert (list(execution["nodes"]), execution["partitions"]) == (["openvino"], 1)
        assert "static shapes need rows of a fixed shape" in static.status("sequence")["error"]
    assert list((cache / "compiled").iterdir())


@pytest.mark.openvino
def test_attention_from_scaled_dot_product_stays_in_one_partition():
    torch.manual_seed(0)
    model = transformers.DistilBertModel(
        transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    ).eval()
    wrapper, ids, mask = wrap(model), torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    torch.testing.assert_close(wrapper(ids, mask)[0], model(ids, mask)[0], atol=1e-4, rtol=1e-4)
    assert (list(wrapper.execution.nodes), wrapper.execution.partitions) == (["openvino"], 1)


@pytest.mark.parametrize("provider", [pytest.param("openvino", marks=pytest.mark.openvino), *GPU_PROVIDERS])
def test_the_server_refuses_an_index_at_which_the_device_would_read_zeros(tmp_path, cache, provider):
    tiny.save_onnx(
        tmp_path / "pick.onnx",
        "g (int64[N, 1] i) => (float[N, 1] y) <float[2] t = {5, 7}> { g = Gather(t, i)  y = Neg(g) }",
    )
    with serving(tmp_path, "--provider", provider, prepared=True, cache=cache) as narrow:
        assert narrow.predict("pick", [[1], [0]]) == [[-7], [-5]]
        assert "inputs[1]: the model failed on this input: an index" in error_of(narrow.post("pick", [[1], [2]]), 422)
        cause = "2**24" if provider == "openvino" else "an index"
        assert cause in error_of(narrow.post("pick", [[2**32 + 1]]), 422)


def test_fallbacks_are_tried_in_order_and_each_skip_is_explained(tmp_path, cache):
    if is_present("openvino", "NPU"):
        pytest.skip("this machine has the device")
    tiny.save_scaler(tmp_path / "m.onnx")
    tiny.write_model(tmp_path, "source: m.onnx\nbackend: VPU\nfallbacks: [{provider: cpu}, {provider: openvino}]")
    with serving(tmp_path, prepared=True, cache=cache) as fallen:
        status = fallen.status(tmp_path.name)
        assert (status["execution"]["provider"], status["execution"]["precision"]) == ("cpu", "fp32")
        (reason,) = status["skipped"]
        assert reason.startswith("OpenVINO on the NPU is not available")
        assert reason in fallen.log


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["CPU", pytest.param("GPU", marks=gpu)])
def test_the_torch_provider_serves_a_model_that_does_not_convert(tmp_path, cache, backend):
    if not is_present("torch", backend):
        pytest.skip("PyTorch is built without CUDA")
    tiny.write_model(
        tmp_path / "branchy",
        f"source: model.py\ninputs: {{x: {{shape: [2]}}}}\nfallbacks: [{{provider: torch, backend: {backend}}}]",
        model="""
        import torch

        class build(torch.nn.Module):
            def forward(self, x):
                return x + 1 if x.sum() > 0 else x - 1
        """,
    )
    with serving(tmp_path, cache=cache) as served:
        assert served.predict("branchy", [[1, 1], [-9, 1]] * 8) == [[2, 2], [-10, 0]] * 8
        status = served.status("branchy")
        assert status["execution"]["provider"] == "torch"
        assert "data-dependent" in status["skipped"][0]
        assert "batching changes" in status["verification"]["note"]


@pytest.mark.parametrize("backend", ["CPU", pytest.param("GPU", marks=gpu)])
@pytest.mark.usefixtures("own_cache")
def test_the_torch_provider_runs_in_fp16(server, zoo, backend):
    if not is_present("torch", backend):
        pytest.skip("PyTorch is built without CUDA")
    digits = [[(number * step) % 17 for number in range(64)] for step in (1, 3, 7)]
    with load(zoo / "digits", provider="torch", backend=backend, precision="fp16") as model:
        difference = np.abs(np.array(model.predict(digits)) - server.predict("digits", digits)).max()
    assert 1e-5 < difference < 0.1


def test_two_runtime_wheels_get_one_clear_line(tmp_path, cache):
    for wheel in ("onnxruntime", "onnxruntime_gpu"):
        (info := tmp_path / f"{wheel}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {wheel}\nVersion: 1.0\n")
    result = ortserve("devices", cache=cache, env={"PYTHONPATH": str(tmp_path)})
    (line,) = result.stderr.splitlines()
    assert "overwrite each other" in line
