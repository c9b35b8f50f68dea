"""INT8, `precision: auto` and the accuracy budget, through a real server."""

from contextlib import closing

import numpy as np
import pytest

from ortserve.batching.queue import Limits
from ortserve.config.server import Settings
from ortserve.errors import DeviceError
from ortserve.loading.load import Purpose
from ortserve.loading.loader import Loader
from ortserve.runtime.cpu import has_bfloat16
from ortserve.runtime.providers import openvino, targets_for
from ortserve.runtime.providers.base import Target
from ortserve.tuning.plan import Candidate, Setup
from ortserve.tuning.tuner import choose
from tests.support import tiny
from tests.support.devices import is_present
from tests.support.in_process import NoChildren
from tests.support.networks import CONVOLUTION, DENSE, MANY_ROWS, NEW_ROWS, ROWS, UNEVEN, write
from tests.support.server import serving

HAS_BF16 = is_present("openvino", "CPU") and has_bfloat16()
LENIENT = "accuracy: {same_label: 0.8, cosine: 0.9}"


@pytest.fixture(scope="module")
def precise(server, zoo, cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    write(folder / "dense", DENSE, f"precision: int8\n{LENIENT}")
    write(folder / "strict", DENSE, "precision: INT8\naccuracy: {same_label: 0, cosine: 1}")
    write(folder / "few", DENSE, "precision: int8", ROWS[:199])
    write(folder / "auto", DENSE, "precision: auto\nbatching: {max_size: 2}", ROWS[:199])
    write(folder / "conv", CONVOLUTION, f"precision: int8\n{LENIENT}", ROWS.reshape(-1, 2, 4, 4))
    write(folder / "unsure", DENSE, "precision: int8\naccuracy: {same_label: 0.998}", MANY_ROWS)
    write(folder / "hopeless", DENSE, "precision: int8\naccuracy: {max_score_error: 0.001}")
    write(folder / "uneven", UNEVEN, f"precision: int8\n{LENIENT}", MANY_ROWS.reshape(-1, 2, 4, 4))
    if HAS_BF16:
        write(folder / "bf16", CONVOLUTION, f"precision: BF16\n{LENIENT}", ROWS.reshape(-1, 2, 4, 4), "openvino")
    tiny.write_model(folder / "text", f"source: {zoo / 'bert'}\nprovider: cpu\nprecision: int8\n{LENIENT}")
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
    precision, (candidate, *_) = chosen(precise, "conv")
    assert (precision, candidate["accuracy"]["inputs"]) == ("int8", 200)
    expected = CONVOLUTION[1].reshape(4, 32) @ ROWS[0]
    assert 1e-4 < np.abs(precise.predict("conv", [ROWS[0].reshape(2, 4, 4).tolist()])[0] - expected).max() < 0.5


def test_first_layers_that_int8_would_ruin_stay_in_fp32(precise):
    precision, candidates = chosen(precise, "uneven")
    assert (precision, candidates[-1]["setup"]["first_layers_in_fp32"]) == ("int8", True)
    assert not chosen(precise, "conv")[1][0]["setup"]["first_layers_in_fp32"]
    images, (_, first, scales, last) = NEW_ROWS.reshape(-1, 2, 4, 4), UNEVEN
    hidden = np.einsum("nchw,oc->nohw", images, first.squeeze()).clip(0)
    exact = np.einsum("nohw,kohw->nk", hidden / scales, last)
    answers = np.array(precise.predict("uneven", images.tolist()))
    assert (answers.argmax(1) == exact.argmax(1)).mean() >= 0.9
    assert np.median(np.abs(answers - exact)) > 1e-3


def test_text_is_judged_on_built_in_texts_and_scores_the_same_in_any_batch(precise):
    assert chosen(precise, "text")[1][0]["accuracy"]["inputs"] >= 200
    assert precise.status("text")["verification"]["padding"]
    for text, batched in zip(tiny.TEXTS * 4, precise.predict("text", tiny.TEXTS * 4), strict=True):
        assert precise.predict("text", text)[0][0]["score"] == pytest.approx(batched[0]["score"], abs=1e-4)


def test_a_named_precision_that_misses_the_budget_fails_to_load_with_the_figures(precise):
    assert "mean cosine" in precise.status("strict")["error"]
    assert "accuracy.cosine is 1" in precise.status("strict")["error"]
    assert "at least 200 different `samples`, and there are 199" in precise.status("few")["error"]


def test_close_calls_run_again_in_fp32_whatever_their_batch_and_are_counted(precise):
    status, exact = precise.status("unsure"), NEW_ROWS @ DENSE[1]
    plain, with_second_pass = status["tuning"]["candidates"]
    assert plain["accuracy"]["same_label"] < 0.998 <= with_second_pass["accuracy"]["same_label"]
    assert with_second_pass["rows_per_second"] < plain["rows_per_second"]
    answers = np.array(precise.predict("unsure", NEW_ROWS.tolist()))
    assert (answers.argmax(1) == exact.argmax(1)).mean() >= 0.998

    ran_again, gaps = np.abs(answers - exact).max(1) < 1e-4, np.diff(np.sort(answers)[:, -2:]).ravel()
    assert gaps[~ran_again].min() >= status["second_pass"]["threshold"] > 0
    assert ran_again.mean() == pytest.approx(status["second_pass"]["expected_share"], abs=0.02)
    assert precise.metric("ortserve_second_pass_rows_total", model="unsure") == ran_again.sum() > 0
    assert precise.metric("ortserve_second_pass_share", model="unsure") == pytest.approx(ran_again.mean(), abs=0.01)
    for index in (ran_again.argmax(), ran_again.argmin()):
        assert precise.predict("unsure", [NEW_ROWS[index].tolist()])[0] == pytest.approx(answers[index], abs=1e-5)


def test_a_reload_keeps_the_timings_and_fits_the_threshold_to_the_new_weights(tmp_path):
    def load(factor, old=None):
        write(
            tmp_path / "m", (DENSE[0], DENSE[1] * factor), "precision: int8\naccuracy: {same_label: 0.998}", MANY_ROWS
        )
        (entry,), stages = settings.selection([str(tmp_path / "m")]).entries(), []
        deployment = loader.load(loader.prepare(entry, Purpose.EDIT, on_progress=stages.append, replaces=old))
        deployment.pipeline.close()
        return deployment, any(stage.startswith("timing") for stage in stages)

    settings = Settings(cache_dir=tmp_path / "cache")
    with closing(Loader(settings, children=NoChildren)) as loader:
        old, timed_first = load(1)
        new, timed_again = load(4, old)
    assert (timed_first, timed_again) == (True, False)
    before, after = (each.executor.main.plan.setup.second_pass.threshold for each in (old, new))
    assert after == pytest.approx(4 * before, rel=0.01)


def test_a_score_limit_that_most_rows_would_need_a_second_pass_for_fails_to_load(precise):
    assert "accuracy.max_score_error is 0.001" in precise.status("hopeless")["error"]
    assert "100% of rows would run again in fp32" in precise.status("hopeless")["error"]


@pytest.mark.skipif(not HAS_BF16, reason="needs OpenVINO and a processor with bfloat16")
def test_bf16_really_rounds_and_is_judged(precise):
    precision, (candidate, *_) = chosen(precise, "bf16")
    assert (precision, candidate["accuracy"]["inputs"]) == ("bf16", 240)
    answers = np.array(precise.predict("bf16", ROWS[:8].reshape(-1, 2, 4, 4).tolist()))
    assert 1e-3 < np.abs(answers - ROWS[:8] @ CONVOLUTION[1].reshape(4, 32).T).max() < 0.2


@pytest.mark.openvino
def test_bf16_is_not_offered_where_the_processor_lacks_it(monkeypatch):
    monkeypatch.setattr(openvino, "has_bfloat16", lambda: False)
    assert [target.precision for target in targets_for("openvino", None, "auto")] == ["fp32", "int8"]
    with pytest.raises(DeviceError, match="does not run bf16, only fp32 or int8"):
        targets_for("openvino", None, "bf16")


def test_auto_without_enough_samples_stays_at_fp32_and_says_so(precise):
    precision, (_, int8) = chosen(precise, "auto")
    assert (precision, int8["rejected"]) == ("fp32", True)
    assert f"auto: not using ONNX Runtime on the CPU, INT8: {int8['verdict']}" in precise.log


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
