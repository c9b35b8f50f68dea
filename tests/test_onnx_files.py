"""ONNX files as their exporters and the hub's cache leave them."""

import json
from itertools import product

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import skl2onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import ortserve
from ortserve.errors import InvalidInputError, RunError
from ortserve.runtime.providers import CPU, PROVIDERS
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session
from tests.support import tiny
from tests.support.server import serving

pytestmark = pytest.mark.usefixtures("own_cache")

IRIS = load_iris()


def as_served(model, rows):
    return [
        {
            "output_label": label,
            "output_probability": pytest.approx(dict(zip(map(str, model.classes_), scores, strict=True)), abs=1e-5),
        }
        for label, scores in zip(model.predict(rows).tolist(), model.predict_proba(rows), strict=True)
    ]


@pytest.mark.parametrize("labels", [IRIS.target, IRIS.target_names[IRIS.target]], ids=["numbers", "strings"])
def test_scikit_learns_default_export(tmp_path, labels):
    classifier = LogisticRegression(max_iter=500).fit(IRIS.data, labels)
    onnx.save(skl2onnx.to_onnx(classifier, IRIS.data[:1].astype(np.float32)), tmp_path / "iris.onnx")
    with ortserve.load(tmp_path / "iris.onnx") as model:
        assert model.predict(IRIS.data.tolist()) == as_served(classifier, IRIS.data)


def test_named_features_with_strings_on_both_protocols(tmp_path, cache):
    rows = np.array([["Paris", "bus", 30], ["Oslo", "bike", 20], ["Paris", "bike", 50], ["Rome", "bus", 41]], object)
    columns = make_column_transformer((OneHotEncoder(), [0, 1]), ("passthrough", [2]))
    classifier = make_pipeline(columns, LogisticRegression()).fit(rows, ["yes", "no", "no", "yes"])
    types = [
        ("city", StringTensorType([None, 1])),
        ("travel", StringTensorType([None, 1])),
        ("age", FloatTensorType([None, 1])),
    ]
    onnx.save(skl2onnx.to_onnx(classifier, initial_types=types), tmp_path / "m.onnx")
    with serving(tmp_path / "m.onnx", prepared=True, cache=cache) as server:
        named = [{"age": age, "city": city, "travel": travel} for city, travel, age in rows]
        assert server.predict("m", named) == as_served(classifier, rows)
        assert server.post("m", server.status("m")["example"]).status_code == 200
        assert "city must hold string values" in server.post("m", [named[0] | {"city": 7}]).text
        tensors = [
            {"name": name, "shape": [4, 1], "datatype": kind, "data": column.tolist()}
            for (name, _), kind, column in zip(types, ("BYTES", "BYTES", "FP32"), rows.T, strict=True)
        ]
        labels, scores = server.http.post("/v2/models/m/infer", json={"inputs": tensors}).json()["outputs"]
    assert labels["data"] == classifier.predict(rows).tolist()
    np.testing.assert_allclose(scores["data"], classifier.predict_proba(rows).ravel(), atol=1e-5)


def test_a_graph_and_its_weights_behind_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    tiny.save_heavy_scaler(blobs / "whole.onnx", 3)
    onnx.save(
        onnx.load(blobs / "whole.onnx"), blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data"
    )
    for name, blob in {"model.onnx": "a1", "model.onnx_data": "b2"}.items():
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    with ortserve.load(snapshot / "model.onnx", provider="cpu") as model:
        assert model.predict([[1, 2, 3]]) == [[3, 6, 9]]
    graph = onnx.load(blobs / "a1", format="protobuf", load_external_data=False)
    graph.graph.initializer[-1].external_data[0].value = "../blobs/b2"
    (snapshot / "escaping.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(ortserve.OrtserveError, match="outside its folder"):
        ortserve.load(snapshot / "escaping.onnx")


@pytest.mark.openvino
def test_an_unused_input_does_not_shift_the_others_on_openvino(tmp_path):
    graph = "g (float[N, 1] a, float[N, 1] b, float[N, 1] c) => (float[N, 1] y) { y = Sub(a, c) }"
    with ortserve.load(tiny.save_onnx(tmp_path / "m.onnx", graph), provider="openvino") as model:
        assert model.predict([{"a": 10, "b": 1, "c": 3}]) == [[7]]


@pytest.mark.parametrize(
    ("size", "index", "is_valid"),
    [
        (250_002, 70_000, True),
        (250_002, 250_001, True),
        (250_002, 250_002, False),
        (30_522, 30_521, True),
        (30_522, 30_530, False),
    ],
)
def test_the_alarms_are_exact_on_a_device_that_computes_floats_in_fp16(tmp_path, size, index, is_valid):
    """The alarms run alone here, with every float in FP16, as OpenVINO has them on a GPU or an NPU."""
    body = "t = ConstantOfShape(n)  j = Cast<to = 6>(i)  k = Add(j, zero)  y = Gather(t, k)"
    graph = f"g (int64[N] i) => (float[N] y) <int64[1] n = {{{size}}}, int32 zero = {{0}}> {{ {body} }}"
    model = ir.load(tiny.save_onnx(tmp_path / "m.onnx", graph))
    PROVIDERS["openvino"].make_safe(model, Target("openvino", "GPU", "fp16"))
    del model.graph.outputs[0]
    ir.passes.common.RemoveUnusedNodesPass()(model)
    for node in list(model.graph):
        if node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT:
            half = ir.node("Cast", node.inputs, {"to": ir.DataType.FLOAT16.value})
            model.graph.insert_before(node, half)
            node.replace_input_with(0, half.outputs[0])
    ir.save(model, tmp_path / "half.onnx")
    session = Session(tmp_path / "half.onnx", CPU, Resources(1), optimize=False)
    if is_valid:
        assert session.run({"i": np.array([index])}) == {}
    else:
        with pytest.raises(InvalidInputError, match="out of range"):
            session.run({"i": np.array([index])})


def with_gaps():
    rows = IRIS.data.astype(np.float32)
    rows[np.random.default_rng(0).random(rows.shape) < 0.2] = np.nan
    return rows


@pytest.mark.parametrize(
    "steps",
    [(SimpleImputer(), LogisticRegression(max_iter=500)), (HistGradientBoostingClassifier(max_iter=5),)],
    ids=["imputer", "tree"],
)
def test_missing_values_reach_a_model_that_takes_them(tmp_path, steps):
    rows = with_gaps()
    classifier = make_pipeline(*steps).fit(rows, IRIS.target)
    onnx.save(skl2onnx.to_onnx(classifier, rows[:1]), file := tmp_path / "m.onnx")
    expected = classifier.predict(rows).tolist()
    with ortserve.load(file) as model:
        for sent in (rows, [[None if np.isnan(x) else float(x) for x in row] for row in rows]):
            assert [each["output_label"] for each in model.predict(sent)] == expected
        with pytest.raises(InvalidInputError, match="infinity"):
            model.predict([[np.inf, None, 1, 1]])


def test_a_tree_whose_export_lost_its_branches_for_missing_values_refuses_them(tmp_path):
    rows = with_gaps()
    tree = DecisionTreeClassifier(random_state=0).fit(rows, IRIS.target)
    onnx.save(skl2onnx.to_onnx(tree, rows[:1]), file := tmp_path / "m.onnx")
    with ortserve.load(file) as model, pytest.raises(InvalidInputError, match="takes no missing values"):
        model.predict([[None, 1, 1, 1]])


def test_missing_values_on_every_protocol(tmp_path, cache):
    rows = with_gaps()
    classifier = make_pipeline(SimpleImputer(), LogisticRegression(max_iter=500)).fit(rows, IRIS.target)
    onnx.save(skl2onnx.to_onnx(classifier, rows[:1]), tmp_path / "m.onnx")
    rows = np.tile(rows, (12, 1))  # a large body is parsed in another way
    with serving(tmp_path / "m.onnx", prepared=True, cache=cache) as server:
        for count, word in product((9, len(rows)), ("NaN", "null")):
            text = json.dumps(rows[:count].tolist()).replace("NaN", word)
            answer = server.http.post("/predict", content=f'{{"inputs": {text}}}').json()
            assert answer["predictions"] == as_served(classifier, rows[:count])
            tensor = f'{{"name": "X", "shape": [{count}, 4], "datatype": "FP32", "data": {text}}}'
            labels, _ = server.http.post("/v2/models/m/infer", content=f'{{"inputs": [{tensor}]}}').json()["outputs"]
            assert labels["data"] == classifier.predict(rows[:count]).tolist()


@pytest.mark.parametrize("gap", [None, float("nan")])
def test_other_models_refuse_missing_values(tmp_path, gap):
    graph = "g (float[N, 2] x) => (bool[N, 2] y) <float k = {0}> { y = Greater(x, k) }"
    with (
        ortserve.load(tiny.save_onnx(tmp_path / "m.onnx", graph), provider="cpu") as model,
        pytest.raises(InvalidInputError, match=r"missing values|NaN"),
    ):
        model.predict([[1, gap]])


@pytest.mark.parametrize("width", [3, 17])  # the build's own probes reach a row of only gaps, or do not
def test_a_neighbours_imputer_outlives_a_row_of_only_missing_values(tmp_path, width):
    rows = np.random.default_rng(0).normal(size=(20, width)).astype(np.float32)
    imputer = KNNImputer().fit(rows)
    onnx.save(skl2onnx.to_onnx(imputer, rows[:1]), file := tmp_path / "m.onnx")
    with ortserve.load(file, provider="cpu") as model:
        with pytest.raises(RunError):  # ONNX Runtime fails on it after the TopK
            model.predict([[None] * width])
        rows[:, 1] = np.nan
        np.testing.assert_allclose(model.predict(rows), imputer.transform(rows), atol=1e-5)


@pytest.mark.parametrize("selected", [0, 1, 3])
def test_top_k_of_selected_rows_may_have_no_rows(tmp_path, selected):
    graph = """g (float[N, 3] x, bool[N] keep) => (float[M, 2] y, int64[M, 2] i) <int64[1] k = {2}> {
        kept = Compress <axis = 0> (x, keep)
        y, i = TopK <largest = 0> (kept, k) }"""
    model = ir.load(tiny.save_onnx(tmp_path / "m.onnx", graph))
    PROVIDERS["cpu"].make_safe(model, CPU)
    ir.save(model, tmp_path / "safe.onnx")
    x = np.array([[3, 1, 2], [4, 6, 5], [9, 8, 7]], np.float32)
    found = Session(tmp_path / "safe.onnx", CPU, Resources(1)).run({"x": x, "keep": np.arange(3) < selected})
    np.testing.assert_array_equal(found["y"], np.sort(x)[:selected, :2], strict=True)
    np.testing.assert_array_equal(found["i"], np.argsort(x)[:selected, :2], strict=True)


def with_function(tmp_path, dtype, body):
    text = f"""<ir_version: 10, opset_import: ["": 20, "local": 1]>
        g ({dtype}[N, 2] x) => ({dtype}[N, 2] y) {{ y = local.f(x) }}
        <domain: "local", opset_import: ["": 20]> f (x) => (y) {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    return ortserve.load(tmp_path / "m.onnx", provider="cpu")


def test_a_division_inside_a_local_function_is_guarded(tmp_path):
    with with_function(tmp_path, "int64", "k = Constant <value_int = 6> () y = Div(k, x)") as model:
        assert np.array_equal(model.predict([[2, 3]]), [[3, 2]])
        with pytest.raises(InvalidInputError, match="divi"):
            model.predict([[0, 3]])


def test_the_lowest_integer_divided_by_a_constant_minus_one_is_an_error_and_not_a_crash(tmp_path):
    with with_function(tmp_path, "int64", "k = Constant <value_int = -1> () y = Div(x, k)") as model:
        assert np.array_equal(model.predict([[2, -3]]), [[-2, 3]])
        with pytest.raises(InvalidInputError, match="divi"):
            model.predict([[-(2**63), 3]])


def test_a_graph_that_is_served_whole_may_return_its_input(tmp_path):
    file = tiny.save_onnx(tmp_path / "m.onnx", "g (float[3] x) => (float[3] y, float[3] x) { y = Neg(x) }")
    with ortserve.load(file, provider="cpu", batching={"enabled": False}) as model:
        assert model.predict({"x": [1, 2, 3]}) == [{"y": [-1, -2, -3], "x": [1, 2, 3]}]


def test_missing_values_reach_a_local_function(tmp_path):
    body = "k = Constant <value_float = 7.0> () gaps = IsNaN(x) y = Where(gaps, k, x)"
    with with_function(tmp_path, "float", body) as model:
        assert np.array_equal(model.predict([[None, 3]]), [[7, 3]])


@pytest.mark.parametrize("width", [2, 64])  # the larger weights go to the data file, and are packed
def test_a_branch_may_hold_its_own_weights(tmp_path, width):
    weights = np.arange(width * width, dtype=np.float32).reshape(width, width) % 7
    rows, values = f"float[N, {width}]", ", ".join(map(str, weights.ravel()))
    graph = f"""g ({rows} x) => ({rows} y) <float zero = {{0}}> {{
        total = ReduceSum <keepdims = 0> (x)
        is_positive = Greater(total, zero)
        y = If (is_positive) <
            then_branch = a () => ({rows} p) <float[{width}, {width}] w = {{{values}}}> {{ p = MatMul(x, w) }},
            else_branch = b () => ({rows} q) {{ k = Constant <value_float = 2.0> () q = Mul(x, k) }}> }}"""
    x = np.ones((1, width), np.float32)
    with ortserve.load(tiny.save_onnx(tmp_path / "m.onnx", graph), provider="cpu") as model:
        np.testing.assert_allclose(model.predict(x), x @ weights)
        np.testing.assert_allclose(model.predict(-x), -2 * x)
