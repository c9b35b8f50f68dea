"""The bound on the memory that one row takes to run, for models whose callers choose a row's shape."""

import numpy as np
import onnx
import pytest
import torch

import ortserve
from ortserve.errors import TooLargeError
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("own_cache")

LIMIT_BYTES = 2**24  # far below the default, so that a bound which fails costs the test little
SHORT = 500  # its square is 1 MB of floats
LONG = 4000  # and this one's is 64 MB
ATTEND = "t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  p = Softmax(s)  z = MatMul(p, x)"
SIGNATURE = "g (float[N, L, 1] x) => (float[N, L, 1] y)"
BRANCHES = f"then_branch = a () => (float[N, L, 1] z) {{ {ATTEND} }}, else_branch = b () => (w) {{ w = Neg(x) }}"
RARELY = "most = ReduceMax<keepdims = 0>(x)  rare = Greater(most, hundred)"
CONSTANTS = "<float hundred = {100}, int64 two = {2}, bool yes = {1}>"
STEP = "step (int64 i, bool go, float[N, L, 1] old) => (bool on, float[N, L, 1] new)"

QUADRATIC_GRAPHS = {
    "a branch that no probe takes": f"{RARELY}  y = If<{BRANCHES}>(rare)",
    "a loop": f"y = Loop<body = {STEP} {{ on = Identity(go)  {ATTEND}  new = Add(z, old) }}>(two, yes, x)",
    "a branch in a loop": f"y = Loop<body = {STEP} {{ on = Identity(go)  {RARELY}  new = If<{BRANCHES}>(rare) }}>"
    "(two, yes, x)",
    "a scan": "y = Scan<num_scan_inputs = 1, scan_output_axes = [0], body = row (float[L, 1] r) => (float[L, 1] z) "
    "{ t = Transpose(r)  s = MatMul(r, t)  z = MatMul(s, r) }>(x)",
    "only odd lengths": "a = Constant<value_ints = [1]>()  b = Constant<value_ints = [9999999]>()  "
    "pairs = Constant<value_ints = [0, -1, 2]>()  rest = Slice(x, a, b, a)  cut = Reshape(rest, pairs)  "
    f"sum = ReduceSum<keepdims = 0>(cut)  {ATTEND}  zero = Sub(sum, sum)  y = Add(z, zero)",
}


@pytest.fixture(autouse=True)
def _low_limit(monkeypatch):
    monkeypatch.setenv("ORTSERVE_MAX_RUN_BYTES", str(LIMIT_BYTES))


def row(length, width=1):
    return np.full((1, length, width), 101, np.float32)


def assert_bounded(model, fits, too_large):
    assert len(model.predict(fits)) == 1
    with pytest.raises(TooLargeError, match="max_run_bytes"):
        model.predict(too_large)


def torch_model(folder, forward, layer="None", width=1):
    config = f"source: model.py:build\nprovider: torch\ninputs: {{x: {{shape: [-1, {width}]}}}}"
    code = f"""
        import torch
        from torch import nn

        class Model(nn.Module):
            def forward(self, x):
                return {forward}

        def build():
            torch.manual_seed(0)
            model = Model()
            model.layer = {layer}
            return model
    """
    return tiny.write_model(folder, config, model=code)


@pytest.mark.parametrize("nodes", QUADRATIC_GRAPHS.values(), ids=QUADRATIC_GRAPHS)
def test_a_graph_is_bounded_wherever_its_large_values_are(tmp_path, nodes):
    file = tiny.save_onnx(tmp_path / "m.onnx", f"{SIGNATURE} {CONSTANTS} {{ {nodes} }}")
    with ortserve.load(file, provider="cpu") as model:
        assert_bounded(model, row(SHORT + 1), row(LONG + 1))


def test_the_values_inside_a_function_count(tmp_path):
    header = '<ir_version: 10, opset_import: ["": 20, "own": 1]>'
    function = f'<domain: "own", opset_import: ["": 20]> attend (x) => (z) {{ {ATTEND} }}'
    onnx.save(onnx.parser.parse_model(f"{header} {SIGNATURE} {{ y = own.attend(x) }} {function}"), tmp_path / "m.onnx")
    with ortserve.load(tmp_path / "m.onnx", provider="cpu") as model:
        assert_bounded(model, row(SHORT), row(LONG))


def test_the_scores_inside_onnx_runtimes_own_attention_count(tmp_path):
    header = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>'
    node = "y = com.microsoft.MultiHeadAttention<num_heads = 1>(x, x, x)"
    onnx.save(onnx.parser.parse_model(f"{header} {SIGNATURE} {{ {node} }}"), tmp_path / "m.onnx")
    with ortserve.load(tmp_path / "m.onnx", provider="cpu") as model:
        assert_bounded(model, row(SHORT), row(LONG))


def test_the_gates_of_a_recurrent_layer_count(tmp_path):
    constants = "<int64[3] narrow = {1, 64, 1}, int64[3] wide = {1, 64, 16}>"
    nodes = "w = ConstantOfShape(narrow)  r = ConstantOfShape(wide)  t = Transpose<perm = [1, 0, 2]>(x)  "
    nodes += '"", h = LSTM<hidden_size = 16>(t, w, r)  y = Transpose<perm = [1, 0, 2]>(h)'
    file = tiny.save_onnx(tmp_path / "m.onnx", f"g (float[N, L, 1] x) => (float[N, 1, 16] y) {constants} {{ {nodes} }}")
    with ortserve.load(file, provider="cpu") as model:
        assert_bounded(model, row(20_000), row(100_000))


def test_a_graph_with_cheap_branches_takes_long_rows(tmp_path):
    branches = "then_branch = a () => (z) { z = Relu(x) }, else_branch = b () => (w) { w = Neg(x) }"
    file = tiny.save_onnx(tmp_path / "m.onnx", f"{SIGNATURE} {CONSTANTS} {{ {RARELY}  y = If<{branches}>(rare) }}")
    with ortserve.load(file, provider="cpu") as model:
        assert_bounded(model, row(LIMIT_BYTES // 16), row(LIMIT_BYTES // 2))


def test_a_graph_that_takes_one_length_refuses_a_long_row_before_it_runs(tmp_path):
    constants = "<float[7, 1] places = {1, 2, 3, 4, 5, 6, 7}, int64[3] seven = {0, 7, 1}>"
    nodes = f"{ATTEND}  r = Reshape(z, seven)  y = Add(r, places)"
    file = tiny.save_onnx(tmp_path / "m.onnx", f"{SIGNATURE} {constants} {{ {nodes} }}")
    with ortserve.load(file, provider="cpu") as model:
        assert_bounded(model, row(7), row(LONG))


@pytest.mark.parametrize(
    ("count", "nodes"),
    [
        ("int64", "n = ReduceMax<keepdims = 0>(count)  r = Range(zero, n, one)  y = Cast<to = 1>(r)"),
        ("float", "m = ReduceMax<keepdims = 0>(count)  k = Mul(m, ten)  y = Range(start, k, step)"),
    ],
    ids=["a length", "a scale"],
)
def test_a_size_that_an_inputs_value_sets_is_bounded(tmp_path, count, nodes):
    constants = "<int64 zero = {0}, int64 one = {1}, float start = {0}, float step = {1}, float ten = {10}>"
    graph = f"g ({count}[N, 1] count) => (float[M] y) {constants} {{ {nodes} }}"
    with ortserve.load(tiny.save_onnx(tmp_path / "m.onnx", graph), provider="cpu") as model:
        assert len(model.predict([[100_000]])) == 1
        with pytest.raises(TooLargeError, match="these values of count"):
            model.predict([[3_000_000]])


def test_a_length_that_must_fit_an_axis_is_bounded(tmp_path):
    inputs = "float[N, L] x, int64[N, 1] length"
    nodes = "n = ReduceMax<keepdims = 0>(length)  r = Range(zero, n, one)  m = Less(r, length)  y = Where(m, x, x)"
    graph = f"g ({inputs}) => (float[N, L] y) <int64 zero = {{0}}, int64 one = {{1}}> {{ {nodes} }}"
    with ortserve.load(tiny.save_onnx(tmp_path / "m.onnx", graph), provider="cpu") as model:
        assert_bounded(model, [{"x": [1] * LONG, "length": LONG}], [{"x": [1, 2], "length": 10**7}])


def test_large_values_that_set_no_size_are_taken(tmp_path):
    graph = "g (int64[N, L] ids) => (int64[N, L] y) <int64 seven = {7}> { y = Mod(ids, seven) }"
    with ortserve.load(tiny.save_onnx(tmp_path / "m.onnx", graph), provider="cpu") as model:
        assert np.array(model.predict([[2**62, 3]])).tolist() == [[2**62 % 7, 3]]


@pytest.mark.parametrize(
    ("forward", "layer", "width", "fits", "too_large"),
    [
        ("(x @ x.mT).softmax(-1) @ x", "None", 1, 1200, 1600),
        ("self.layer(x, x, x)[0]", "nn.MultiheadAttention(4, 2, batch_first=True)", 4, SHORT, LONG),
        ("self.layer(x.mT).relu().mean(-1)", "nn.Conv1d(1, 16, 3)", 1, 100_000, 200_000),
        ("self.layer(x)[0].mean(1)", "nn.LSTM(1, 256, batch_first=True)", 1, 1000, 8000),
        ("torch.stack([(x * each).sum(1) for each in x.unbind(1)[:20]], 1)", "None", 1, 1_000_000, 5_000_000),
    ],
    ids=["attention", "a layer of torch", "a convolution", "the gates of an LSTM", "a loop that frees its values"],
)
@pytest.mark.slow
def test_a_torch_model_is_bounded_by_what_it_allocates(tmp_path, forward, layer, width, fits, too_large):
    with ortserve.load(torch_model(tmp_path, forward, layer, width)) as model:
        assert_bounded(model, row(fits, width), row(too_large, width))


def test_the_values_inside_a_torch_cond_count(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.max() < 1000, lambda x: x @ x.transpose(1, 2) @ x, lambda x: -x, (x,))

    shapes = [{0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}]
    torch.export.save(torch.export.export(Model(), (torch.ones(2, 9, 2),), dynamic_shapes=shapes), tmp_path / "m.pt2")
    with ortserve.load(tmp_path / "m.pt2", provider="torch") as model:
        assert_bounded(model, row(SHORT, 2), row(LONG, 2))
