from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from tests.support.server import error_of
from tests.support.zoo import linear_model, sequence_model


def test_the_digits_example_reads_digits(server):
    images, labels = load_digits(return_X_y=True)
    assert np.mean(np.argmax(server.predict("digits", images.tolist()), axis=1) == labels) > 0.98


def test_named_inputs_and_outputs_with_a_variable_dimension(server, zoo):
    model = sequence_model(zoo / "sequence")
    rows = [
        {"ids": [(3 * step + length) % 10 for step in range(length)], "gain": [1, -2, 0.5]} for length in (4, 1, 37, 4)
    ]
    rows.append({"ids": [1, 2], "gain": [0, 0, 0]})  # NaN if the exporter drops the `+ 1e-8`
    for row, prediction in zip(rows, server.predict("sequence", rows), strict=True):
        expected = model(torch.tensor([row["ids"]]), torch.tensor([row["gain"]]).float())
        assert list(prediction) == list(expected)
        for name, tensor in expected.items():
            np.testing.assert_allclose(prediction[name], tensor[0].detach(), atol=1e-5)
    verification = server.status("sequence")["verification"]
    assert (verification["batching"], verification["padding"]) == (True, False)


def test_a_row_that_fails_in_the_model_hurts_only_its_own_request(server):
    requests = [[{"ids": [99 if number == 7 else 1], "gain": [1, 1, 1]}] * 5 for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        statuses = [response.status_code for response in pool.map(lambda rows: server.post("sequence", rows), requests)]
    assert statuses == [422 if number == 7 else 200 for number in range(16)]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_pt2_exported_at_one_batch_size_serves_any(server, count):
    rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    np.testing.assert_allclose(server.predict("fixed", rows.tolist()), linear_model()(rows).detach(), atol=1e-6)


def test_an_onnx_file_is_checked_against_the_unoptimised_run(server):
    assert server.predict("double", [[1, 2, 3.5], {"x": [0, 0, -1]}]) == [[2, 4, 7], [0, 0, -2]]
    assert "unoptimised" in server.status("double")["verification"]["reference"]


def test_a_model_that_mixes_rows_runs_each_alone(server):
    assert server.predict("mixes", [[1, 2], [3, 4], [5, 6]] * 10) == [[1, 1]] * 30
    assert "batching changes this model's answers" in server.status("mixes")["verification"]["note"]


def test_a_model_that_mixes_rows_only_beyond_any_probe_runs_each_alone(server):
    assert server.predict("peak", [[1e9], [4e9]] * 10) == [[1]] * 20
    assert "from all the rows" in server.status("peak")["verification"]["note"]


@pytest.mark.parametrize(("x", "d"), [(7, 0), (-(2**63), -1)])
def test_an_integer_division_that_would_kill_the_process_is_an_error(server, x, d):
    good = {"x": [7], "d": [4]}
    assert "inputs[1]: " in error_of(server.post("remainder", [good, {"x": [x], "d": [d]}]), 422)
    assert server.predict("remainder", [good]) == [[3]]
    assert server.status("remainder")["verification"]["batching"]


def test_an_output_that_is_not_batch_first_is_never_split(server):
    assert server.predict("columns", [[1, 2], [3, 4]] * 4) == [[[1], [2]], [[3], [4]]] * 4
    assert "first axis" in server.status("columns")["verification"]["note"]


def test_a_result_that_json_cannot_hold_is_an_error(server):
    assert "inputs[1]: the model's 'y' is NaN" in error_of(server.post("log", [[1], [-1]]), 422)


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=4), min_size=1, max_size=6))
def test_integers_keep_all_their_bits(server, rows):
    assert server.predict("echo", rows) == rows


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "z"]), inner, max_size=2),
    max_leaves=6,
)


@given(json_values)
def test_any_json_row_is_echoed_exactly_or_refused(server, row):
    response = server.post("echo", [row])
    if response.status_code == 200:
        assert response.json()["predictions"] == [row["x"] if isinstance(row, dict) else row]
    else:
        assert error_of(response, 422).startswith("inputs[0]: ")


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("double", [1, 2, 3], "wrap one row"),
        ("double", {"x": [1, 2, 3]}, "list of rows"),
        ("double", [[1, 2]], "has shape [2], but must have [3]"),
        ("double", [[1, [2], 3]], "unequal"),
        ("double", [[1, "2", 3]], "not '2'"),
        ("double", [[1, None, 3]], "takes no missing values"),
        ("double", [[1, True, 3]], "not True"),
        ("double", [[1, 1e39, 3]], "float32 cannot hold"),
        ("echo", [[1.5]], "int64 cannot hold"),
        ("echo", [[2**63]], "int64 cannot hold"),
        ("echo", [[-(2**63) - 1]], "int64 cannot hold"),
        ("echo", [[]], "has shape [0]"),
        ("sequence", [{"ids": [1]}], "expected the keys ['gain', 'ids']"),
    ],
)
def test_bad_rows_are_refused_and_not_coerced(server, model, inputs, message):
    assert message in error_of(server.post(model, inputs), 422)
