"""Models whose first axis is their own: `batching.enabled: false`, and Triton's `max_batch_size: 0`."""

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http

import ortserve
from ortserve.config.discovery import Selection
from tests.support import saved, tiny
from tests.support.server import error_of, serving
from tests.support.triton import tensors

pytestmark = pytest.mark.usefixtures("own_cache")

NODES, SHARES = np.log([[1], [2], [5]], dtype=np.float32), [[0.125], [0.25], [0.625]]
SOFTMAX = "g (float[N, 1] x) => (float[N, 1] y) { y = Softmax<axis = 0>(x) }"
# Its inputs share no axis, one is a scalar, and so is an output.
MESSAGES = """g (float[N, 2] x, int64[E] senders, float gain) => (float[E, 2] sent, float total) {
    picked = Gather(x, senders)  sent = Mul(picked, gain)  total = ReduceSum<keepdims = 0>(sent) }"""
WHOLE = {"batching": {"enabled": False}}


def triton_model(folder, graph, config):
    tiny.save_onnx(folder / "1/model.onnx", graph)
    (folder / "config.pbtxt").write_text(config)
    return folder


@pytest.fixture(scope="module")
def triton(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("triton")
    triton_model(folder / "softmax", SOFTMAX, "max_batch_size: 0")
    triton_model(folder / "messages", MESSAGES, "max_batch_size: 0")
    triton_model(folder / "words", "g (string[N, 2] x) => (string[N, 2] y) { y = Identity(x) }", "max_batch_size: 8")
    flags = "--provider", "cpu", "--grpc-port", 0
    with serving(folder, *flags, prepared=True, cache=cache, env={"ORTSERVE_MAX_INPUTS": "2"}) as server:
        yield server


def infer(server, transport, model, **arrays):
    if transport == "grpc":
        return tritonclient.grpc.InferenceServerClient(server.grpc_address).infer(model, tensors(**arrays))
    inputs = [tritonclient.http.InferInput(x.name(), list(x.shape()), x.datatype()) for x in tensors(**arrays)]
    for each in inputs:
        each.set_data_from_numpy(arrays[each.name()], binary_data=transport == "binary")
    return tritonclient.http.InferenceServerClient(server.url.removeprefix("http://")).infer(model, inputs)


@pytest.mark.parametrize("transport", ["json", "binary", "grpc"])
class TestWithTritonsClient:
    def test_a_softmax_over_the_first_axis(self, triton, transport):
        np.testing.assert_allclose(infer(triton, transport, "softmax", x=NODES).as_numpy("y"), SHARES, rtol=1e-6)

    def test_tensors_of_any_shapes(self, triton, transport):
        x, senders = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([2, 0, 0, 2, 1])
        result = infer(triton, transport, "messages", x=x, senders=senders, gain=np.array(2, np.float32))
        np.testing.assert_array_equal(result.as_numpy("sent"), x[senders] * 2)
        assert result.as_numpy("total").item() == 50

    def test_several_strings_in_a_row(self, triton, transport):
        words = np.array([["a", "é"], ["", "d d"]], object)
        answer = infer(triton, transport, "words", x=words).as_numpy("y")
        assert [[x.decode() if isinstance(x, bytes) else x for x in row] for row in answer] == words.tolist()


def test_nested_strings_in_json(triton):
    tensor = {"name": "x", "shape": [2, 2], "datatype": "BYTES", "data": [["a", "b"], ["c", "d"]]}
    (output,) = triton.http.post("/v2/models/words/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert (output["shape"], output["data"]) == ([2, 2], list("abcd"))


def test_the_declared_shapes_are_shown(triton):
    metadata, config = (triton.http.get(f"/v2/models/messages{end}").json() for end in ("", "/config"))
    assert [each["shape"] for each in metadata["inputs"] + metadata["outputs"]] == [[-1, 2], [-1], [], [-1, 2], []]
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 2])


def test_predict_answers_a_bare_tensor_with_one(triton):
    np.testing.assert_allclose(triton.predict("softmax", NODES.tolist()), SHARES, rtol=1e-6)


def test_predict_runs_each_input_of_a_list_on_its_own(triton):
    assert triton.predict("softmax", [[[0], [0]], {"x": [[3]]}]) == [[[0.5], [0.5]], [[1]]]


def test_predict_takes_one_object_of_tensors(triton):
    asked = {"x": [[1, 2]], "senders": [0, 0], "gain": 3}
    assert triton.predict("messages", asked) == [{"sent": [[3, 6], [3, 6]], "total": 18}]


def test_the_example_is_answered(triton):
    assert triton.predict("messages", triton.status("messages")["example"])


def test_a_wrong_shape_is_named(triton):
    assert "must have [-1, 1]" in error_of(triton.post("softmax", [[1, 2]]), 422)


@pytest.mark.parametrize(
    ("pbtxt", "yaml", "is_batched"),
    [
        ("max_batch_size: 0", None, False),
        ('input [{name: "x", dims: [-1, 1]}]', None, False),
        ("max_batch_size: 4", None, True),
        ("", None, True),
        ("max_batch_size: 0", "Batching: {max_wait_ms: 1}", False),
        ("max_batch_size: 0", "batching: {Enabled: true}", True),
    ],
)
def test_tritons_config_decides_unless_model_yaml_does(tmp_path, pbtxt, yaml, is_batched):
    folder = triton_model(tmp_path / "m", SOFTMAX, pbtxt)
    if yaml:
        tiny.write_model(folder, yaml)
    (entry,) = Selection([str(folder)]).entries()
    assert entry.versions()["1"].config.batching.enabled == is_batched


def python_source(folder):
    code = "import torch\ndef build():\n    return torch.nn.Softmax(0)"
    return tiny.write_model(folder, "source: model.py:build\ninputs: {x: {shape: [-1, 1]}}", model=code)


def pt2_source(folder):
    program = torch.export.export(
        torch.nn.Softmax(0), (torch.ones(4, 1),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    torch.export.save(program, folder / "m.pt2")
    return folder / "m.pt2"


@pytest.mark.parametrize(
    ("save", "provider"),
    [
        (python_source, "cpu"),
        (python_source, "torch"),
        (pt2_source, "cpu"),
        (lambda folder: tiny.save_onnx(folder / "m.onnx", SOFTMAX, opset=11), "cpu"),
        pytest.param(lambda folder: tiny.save_onnx(folder / "m.onnx", SOFTMAX), "openvino", marks=pytest.mark.openvino),
    ],
)
def test_any_source_of_tensors(tmp_path, save, provider):
    with ortserve.load(save(tmp_path), provider=provider, **WHOLE) as model:
        np.testing.assert_allclose(model.predict(NODES), SHARES, rtol=1e-5)


@pytest.mark.parametrize("graph", [MESSAGES, SOFTMAX.replace("N", "3")], ids=["no shared axis", "a fixed axis"])
def test_a_model_that_cannot_take_rows_is_told_what_to_set(tmp_path, graph):
    file = tiny.save_onnx(tmp_path / "m.onnx", graph)
    assert "`batching: {enabled: false}`" in saved.refusal(file)
    ortserve.load(file, provider="cpu", **WHOLE).close()


def test_other_tasks_refuse_the_key(tmp_path):
    assert "`batching.max_size: 1`" in saved.refusal(saved.classifier(tmp_path), **WHOLE)
