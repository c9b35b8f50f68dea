"""On NaN, infinity and other edge values, every provider gives the CPU provider's answer or refuses the input."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from ortserve.errors import ConversionError, InvalidInputError
from ortserve.graph.files import save_graph
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session
from tests.support import tiny
from tests.support.devices import GPU_PROVIDERS, usual_target
from tests.support.networks import run

on_openvino = pytest.mark.openvino
on_every_other = pytest.mark.parametrize("provider", [pytest.param("openvino", marks=on_openvino), *GPU_PROVIDERS])

CONSTANTS = (
    "int64[1] last = {-1}, float zero = {0}, float one = {1}, float two = {2}, float low = {-inf}, "
    "float eps = {1e-6}, float[4] scale = {1, 0, 3, 4}, float[4, 2] w = {1, -2, 3, 4, -5, 6, 7, -8}"
)
ORDINARY = [0.5, 0.25, 0.75, 0.125]
EDGES = [np.nan, np.inf, -np.inf, 0, -1, 100, -100, 3e38]
ROWS = [[value] * 4 for value in EDGES] + [[value, 1, 2, 3] for value in EDGES]


def safe_graph(folder, provider, body, precision="fp32"):
    graph = f"g (float[N, 4] x) => (float[?, ?] y) <{CONSTANTS}> {{ {body} }}"
    model = ir.load(tiny.save_onnx(folder / "m.onnx", graph))
    target = usual_target(provider, precision)
    provider_of(target).make_safe(model, target)
    return model


def runner(folder, provider, body, precision="fp32"):
    save_graph(safe_graph(folder, provider, body, precision), file := folder / f"{provider}.onnx", inline=True)
    session = Session(file, usual_target(provider, precision), Resources(1))
    assert session.execution.provider == provider
    return lambda row: session.run({"x": np.float32([row])})["y"]


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {name}(x)" for name in ("Relu", "HardSigmoid", "Exp", "Softmax", "LogSoftmax", "Sigmoid", "Tanh")),
        *(f"y = {name}(x, one)" for name in ("Max", "Min", "Clip")),
        "y = ReduceMax(x, last)",
        "a = MatMul(x, w)  y = Relu(a)",
        "n = ReduceL2(x, last)  u = Div(x, n)  a = MatMul(u, w)  y = Relu(a)",
        "r = Relu(x)  n = ReduceL2(r, last)  y = Max(n, eps)",
        "u = Div(x, scale)  v = Sub(u, u)  c = Less(x, zero)  k = Where(c, v, one)  y = Relu(k)",
        "n = LayerNormalization(x, scale)  c = Less(x, zero)  k = Where(c, n, one)  s = Sqrt(k) y = Relu(s)",
        "c = Greater(x, zero)  m = Where(c, x, low)  p = Softmax(m)  a = MatMul(p, w)  y = Relu(a)",
    ],
)
@on_every_other
def test_an_edge_value_gets_the_cpus_answer_or_a_refusal(tmp_path, body, provider):
    cpu, device = (runner(tmp_path, each, body) for each in ("cpu", provider))
    np.testing.assert_allclose(device(ORDINARY), cpu(ORDINARY), rtol=1e-4)
    answers = {}
    for index, row in enumerate(ROWS):
        try:
            answers[index] = device(row)
        except InvalidInputError:
            assert not (np.isfinite(cpu(row)).all() and np.abs(row).max() < 1e19), row
    for index, answer in answers.items():
        np.testing.assert_allclose(answer, cpu(ROWS[index]), rtol=1e-4, atol=1e-6, err_msg=str(ROWS[index]))


@pytest.mark.parametrize(
    ("body", "row"),
    [
        ("c = Greater(x, zero)  y = Where(c, one, two)", [np.nan, 1, 0, -1]),
        ("c = GreaterOrEqual(zero, x)  y = Where(c, one, two)", [np.nan, 1, 0, -1]),
        ("c = IsNaN(x)  k = Where(c, zero, x)  a = MatMul(k, w)  y = Relu(a)", [np.nan, 1, 0, -1]),
        ("y = MatMul(x, w)", [np.nan, 1, 0, -1]),
        ("c = Less(zero, x)  m = Where(c, x, low)  y = ReduceMax(m, last)", [0, 0, 0, 0]),
        ("y = ReduceMin(x, last)", [np.inf] * 4),
        ("y = ReduceLogSumExp(x, last)", [100, 200, 0, 0]),
        ("y = ReduceLogSumExp(x, last)", [-200, -200, -300, -300]),
        ("y = LpNormalization(x)", [0, 0, 0, 0]),
        ("y = LpNormalization<p = 1>(x)", [3, 0, -1, 0]),
    ],
)
@on_every_other
def test_what_can_be_answered_rightly_is_answered(tmp_path, body, row, provider):
    np.testing.assert_allclose(runner(tmp_path, provider, body)(row), runner(tmp_path, "cpu", body)(row), rtol=1e-5)


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
@pytest.mark.parametrize("step", ["Relu(a)", "Softmax(a)", "HardSigmoid(a)", "Clip(a, zero, two)"])
def test_an_overflow_of_fp16_never_becomes_an_ordinary_number(tmp_path, provider, step):
    body = f"a = MatMul(x, w)  y = {step}"
    device = runner(tmp_path, provider, body, "fp16")
    np.testing.assert_allclose(device(ORDINARY), runner(tmp_path, "cpu", body)(ORDINARY), atol=1e-2)
    for row in ([1e5] * 4, [0, 0, 0, 3e4]):
        assert not np.isfinite(device(row)).all(), row


@pytest.mark.parametrize("opset", [7, 10, 11])
@pytest.mark.parametrize(("provider", "precision"), [("openvino", "fp32"), ("cuda", "fp32"), ("cuda", "fp16")])
def test_the_guards_suit_an_old_graph(provider, precision, opset):
    body = "a = MatMul(x, w)  r = Relu(a)  e = Exp(r)  u = Relu(x)  l = Log(u)  s = Softmax(l)  y = Mul(s, e)"
    graph = f"g (float[N, 2, 2] x) => (float[N, 2, 2] y) <float[2, 2] w = {{0.1, -0.2, 0.3, 0.4}}> {{ {body} }}"
    model = ir.from_onnx_text(f'<ir_version: 6, opset_import: ["": {opset}]> {graph}')
    expected = run(model, x=(x := np.float32([[[1, 2], [0, 0]]])))
    provider_of(target := usual_target(provider, precision)).make_safe(model, target)
    np.testing.assert_allclose(run(model, x=x), expected, rtol=1e-2)


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
def test_a_power_of_integers_is_exact(tmp_path, provider):
    body = "i = Cast<to = 6>(x)  p = Pow(i, two)  q = Mul(i, i)  d = Sub(p, q)  y = Cast<to = 1>(d)"
    assert runner(tmp_path, provider, body)([46_339, 30_001, -7, 0]).tolist() == [[0] * 4]


@on_openvino
def test_a_remainder_that_would_be_wrong_is_refused(tmp_path):
    openvino = runner(tmp_path, "openvino", "three = Add(one, two)  y = Mod<fmod = 1>(x, three)")
    assert openvino([1000, 5, -4, 0]).tolist() == [[1, 2, -1, 0]]
    with pytest.raises(InvalidInputError, match="fmod"):
        openvino([1e20, 5, -4, 0])


@pytest.mark.parametrize("row", [[1, np.nan, 2, 3], [1, np.inf, -np.inf, 3], ORDINARY])
@pytest.mark.parametrize(
    ("body", "reference"),
    [("y = ReduceMax(x, last)", torch.amax), ("y = ReduceMin(x, last)", torch.amin), ("y = Erf(x)", torch.erf)],
)
def test_the_cpu_provider_keeps_nan_as_pytorch_does(tmp_path, body, reference, row):
    np.testing.assert_allclose(runner(tmp_path, "cpu", body)(row)[0], reference(torch.tensor(row)), rtol=1e-5)


@on_openvino
def test_an_rms_norm_of_a_short_vector_does_not_crash(tmp_path):
    body = (
        "p = Pow(x, two)  m = ReduceMean(p, last)  e = Add(m, eps)  s = Sqrt(e)  r = Reciprocal(s)  n = Mul(x, r) "
        "y = Mul(n, scale)"
    )
    np.testing.assert_allclose(runner(tmp_path, "openvino", body)([2, 2, 2, 2]), [[1, 0, 3, 4]], rtol=1e-5)


def branches(step):
    return (
        "s = ReduceSum<keepdims = 0>(scale)  t = ReduceMax<keepdims = 0>(x)  c = Less(t, s) "
        f"y = If<then_branch = a () => (float[N, 4] p) {{ {step} }}, "
        "else_branch = b () => (float[N, 4] q) { q = Neg(x) }>(c)"
    )


@on_every_other
def test_a_branch_that_needs_no_alarm_runs(tmp_path, provider):
    assert runner(tmp_path, provider, branches("p = Relu(x)"))([1, -1, 2, 0]).tolist() == [[1, 0, 2, 0]]


@pytest.mark.parametrize(
    "step", ["l = Log(x)  p = Relu(l)", "i = ArgMax<axis = 1, keepdims = 0>(x)  p = Gather(x, i)"], ids=["NaN", "index"]
)
@pytest.mark.parametrize("provider", ["openvino", "webgpu", "cuda"])
def test_a_branch_whose_faults_would_go_unseen_is_refused(tmp_path, step, provider):
    with pytest.raises(ConversionError, match=r"branch or loop .*provider 'cpu'"):
        safe_graph(tmp_path, provider, branches(step))


def test_an_integer_divided_by_zero_in_a_branch_is_an_error_and_not_a_crash(tmp_path):
    cpu = runner(tmp_path, "cpu", branches("i = Cast<to = 7>(x)  d = Div(last, i)  p = Cast<to = 1>(d)"))
    assert cpu([1, -1, 2, 3]).tolist() == [[-1, 1, 0, 0]]
    with pytest.raises(InvalidInputError):
        cpu([1, -1, 2, 0])


def test_layers_and_normalisations_are_watched_only_at_the_input(tmp_path):
    body = (
        "a = MatMul(x, w)  r = Relu(a)  p = Pow(r, two)  m = ReduceMean(p, last)  e = Add(m, eps)  s = Sqrt(e) "
        "n = Div(r, s)  y = Relu(n)"
    )
    model = safe_graph(tmp_path, "openvino", body)
    read = [node.inputs[0].name for node in model.graph if node.op_type == "Cast"]
    assert [name for name in read if not name.startswith("ortserve.")] == ["x"]
