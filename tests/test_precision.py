"""INT8, `precision: auto` and the accuracy budget, through a real server."""

import json

import numpy as np
import onnx
import pytest

from ortserve.batching.queue import Limits
from ortserve.runtime.providers.base import Target
from ortserve.tuning.plan import Candidate, Setup
from ortserve.tuning.tuner import choose
from tests.support import tiny
from tests.support.server import serving

RANDOM = np.random.default_rng(0)
DENSE = "g (float[N, 32] x) => (float[N, 4] y) { y = MatMul(x, w) }", RANDOM.standard_normal((32, 4), np.float32)
CONVOLUTION = (
    "g (float[N, 2, 4, 4] x) => (float[N, 4] y) { c = Conv(x, w)  r = Relu(c)  y = Flatten(r) }",
    RANDOM.random((4, 2, 4, 4), np.float32),
)
ROWS = RANDOM.random((240, 32)).round(3)
LENIENT = "accuracy: {same_label: 0.8, cosine: 0.9}"


def write(folder, network, config, rows=ROWS):
    graph, weights = network
    file = tiny.save_onnx(folder / "m.onnx", graph)
    model = onnx.load(file)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, file)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows.tolist())))
    tiny.write_model(folder, f"source: m.onnx\nsamples: rows.jsonl\noptional: true\nprovider: cpu\n{config}")


@pytest.fixture(scope="module")
def precise(zoo, cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    write(folder / "dense", DENSE, f"precision: int8\n{LENIENT}")
    write(folder / "strict", DENSE, "precision: INT8\naccuracy: {same_label: 0, cosine: 1}")
    write(folder / "few", DENSE, "precision: int8", ROWS[:199])
    write(folder / "auto", DENSE, "precision: auto\nbatching: {max_size: 2}", ROWS[:199])
    write(folder / "conv", CONVOLUTION, f"precision: int8\n{LENIENT}", ROWS.reshape(-1, 2, 4, 4))
    bert = zoo / "bert"
    tiny.write_model(folder / "text", f"source: {bert}\nprovider: cpu\nprecision: int8\n{LENIENT}")
    with serving(folder, prepared=True, cache=cache) as running:
        yield running


def chosen(server, model):
    status = server.status(model)
    assert status["state"] == "ready", status["error"]
    return status["execution"]["precision"], status["tuning"]["candidates"]


def test_int8_is_near_the_original_and_deaf_to_its_neighbours(precise):
    row = ROWS[0].tolist()
    alone, beside = precise.predict("dense", [row])[0], precise.predict("dense", [[1e4] * 32, row])[1]
    assert alone == beside
    assert 1e-4 < np.abs(alone - ROWS[0] @ DENSE[1]).max() < 0.2
    precision, (candidate,) = chosen(precise, "dense")
    assert (precision, candidate["accuracy"]["inputs"]) == ("int8", 240)


def test_a_convolutional_net_is_judged_on_inputs_that_did_not_calibrate_it(precise):
    precision, (candidate,) = chosen(precise, "conv")
    assert (precision, candidate["accuracy"]["inputs"]) == ("int8", 200)
    expected = CONVOLUTION[1].reshape(4, 32) @ ROWS[0]
    assert 1e-4 < np.abs(precise.predict("conv", [ROWS[0].reshape(2, 4, 4).tolist()])[0] - expected).max() < 0.5


def test_text_is_judged_on_built_in_texts_and_scores_the_same_in_any_batch(precise):
    assert chosen(precise, "text")[1][0]["accuracy"]["inputs"] >= 200
    assert precise.status("text")["verification"]["padding"]
    for text, batched in zip(tiny.TEXTS * 4, precise.predict("text", tiny.TEXTS * 4), strict=True):
        assert precise.predict("text", text)[0][0]["score"] == pytest.approx(batched[0]["score"], abs=1e-4)


def test_a_named_precision_that_misses_the_budget_fails_to_load_with_the_figures(precise):
    assert "mean cosine" in precise.status("strict")["error"]
    assert "accuracy.cosine is 1" in precise.status("strict")["error"]
    assert "at least 200 different `samples`, and there are 199" in precise.status("few")["error"]


def test_auto_without_enough_samples_stays_at_fp32_and_says_so(precise):
    precision, (_, int8) = chosen(precise, "auto")
    assert (precision, int8["rejected"]) == ("fp32", True)
    assert f"auto: not using cpu CPU int8: {int8['verdict']}" in precise.log


def test_precision_is_not_lowered_unasked(server):
    assert {each["target"]["precision"] for each in chosen(server, "digits")[1]} == {"fp32"}


@pytest.mark.parametrize(
    ("rate", "rejected", "winner"), [(105, False, "fp32"), (150, False, "int8"), (150, True, "fp32")]
)
def test_int8_wins_only_when_it_is_clearly_faster_and_inside_the_budget(rate, rejected, winner):
    def candidate(precision, **figures):
        setup = Setup(target=Target("cpu", precision=precision), streams=1, threads=1, limits=Limits(1, 1))
        return Candidate(target=setup.target, setup=setup, **figures)

    exact = candidate("fp32", rows_per_second=100, memory_mb=300)
    plan = choose([exact, candidate("int8", rows_per_second=rate, memory_mb=100, rejected=rejected)])
    assert plan.setup.target.precision == winner
