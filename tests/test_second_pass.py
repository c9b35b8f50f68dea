"""Margins, the fitted threshold, and the engine that runs both passes. test_precision.py serves such a model."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortserve.batching.engine import Engine
from ortserve.batching.second_pass import SecondOpinion, TwoPassEngine
from ortserve.bundle.folder import Probe
from ortserve.bundle.manifest import MAIN_GRAPH, Interface
from ortserve.config.model import AccuracyConfig
from ortserve.tasks import task_class
from ortserve.tuning.second_pass import AccuracyCheck, doubt_rule
from tests.support.fakes import SPEC, FakeRunner, fake_model


def interface(task="text-classification", **settings):
    return Interface(task=task, graphs={MAIN_GRAPH: SPEC}, settings=settings)


class Lookup:
    """An engine whose rows are numbers in a table of logits."""

    def __init__(self, logits):
        self.logits = logits

    def run(self, rows, alone=False):
        return [{"y": self.logits[row["x"]]} for row in rows]


def logits_and_rounded(random, count, noise):
    exact = random.normal(0, 4, (count, 3))
    return exact, exact + random.normal(0, noise, exact.shape)


def judge_of(exact, rounded, task="text-classification", **budget):
    held_out = [Probe({"x": number}, {"y": row}) for number, row in enumerate(exact)]
    return AccuracyCheck(Lookup(rounded), interface(task), held_out, AccuracyConfig(**budget))


def served(exact, rounded, threshold):
    is_doubtful = doubt_rule(interface(), threshold)
    return np.array([own if is_doubtful({"y": rough}) else rough for own, rough in zip(exact, rounded, strict=True)])


@pytest.mark.parametrize(
    ("task", "settings", "output", "margin"),
    [
        ("image-classification", {"activation": "softmax"}, [1, 5, 4.5], 0.5),
        ("text-classification", {"activation": "sigmoid"}, [-0.25, 5], 0.25),
        ("text-classification", {"activation": "sigmoid"}, [-2], math.inf),
        ("text-classification", {"activation": "none"}, [3], math.inf),
        ("token-classification", {}, [[0, 9], [2, 1], [7, 0]], 1),
        ("object-detection", {}, [[0.5, 0.5, 0.5, 0.5, 0.9, 0.375]], 0.125),
        ("tensor", {}, [1, 3], 2),
        ("tensor", {}, [[1, 3]], math.inf),
        ("embedding", {}, [1, 3], math.inf),
    ],
)
def test_each_task_has_its_own_margin(task, settings, output, margin):
    assert task_class(task).scoring(interface(task, **settings)).margin(np.array(output, float)) == margin


def test_an_output_that_is_not_a_number_runs_again():
    assert doubt_rule(interface(), 0.1)({"y": np.array([np.nan, 1, 9])})


@pytest.mark.parametrize("noise", [0.1, 0.2, 0.5])
def test_a_threshold_from_200_inputs_keeps_the_budget_on_new_ones(noise):
    """At the first noise, 1.2% of labels change, so 200 inputs often seem to be inside the budget."""
    random = np.random.default_rng(0)
    new, misses = logits_and_rounded(random, 3000, noise), 0
    for _ in range(20):
        judge = judge_of(*logits_and_rounded(random, 200, noise))
        threshold = judge.second_pass().threshold if judge.wants_second_pass else 0
        misses += (served(*new, threshold).argmax(1) == new[0].argmax(1)).mean() < 0.99
        assert judge.second_pass().expected_share < noise
    assert misses <= (5 if noise == 0.1 else 0)


def test_no_input_is_judged_under_a_threshold_that_it_set():
    exact, rounded = logits_and_rounded(np.random.default_rng(0), 200, 0.001)
    exact[7], rounded[7] = [9, 0, 0], [0, 3, 0]
    judge = judge_of(exact, rounded, same_label=1)
    assert judge.second_pass().threshold > 3
    assert judge.accuracy_with(Lookup(exact)).same_label == 199 / 200


def test_max_score_error_raises_the_threshold_until_scores_hold():
    exact, rounded = logits_and_rounded(np.random.default_rng(0), 500, 0.1)
    loose, strict = (judge_of(exact, rounded, **budget) for budget in ({}, {"max_score_error": 0.03}))
    assert (
        strict.accuracy_with(Lookup(exact)).max_score_error < 0.03 < loose.accuracy_with(Lookup(exact)).max_score_error
    )


@pytest.mark.parametrize(("task", "noise"), [("embedding", 3), ("text-classification", 0.001)])
def test_there_is_no_second_pass_without_a_margin_or_without_need(task, noise):
    assert not judge_of(*logits_and_rounded(np.random.default_rng(0), 200, noise), task).wants_second_pass


class Exact(FakeRunner):
    def run(self, inputs):
        return {"y": super().run(inputs)["y"] + 0.5}


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=12))
def test_a_batch_has_one_second_pass_of_just_its_doubtful_rows(numbers):
    second, counts = Exact(), []
    opinion = SecondOpinion(Engine(SPEC, second), lambda outputs: outputs["y"][0] < 0)
    engine = TwoPassEngine(Engine(SPEC, FakeRunner()), opinion, lambda *each: counts.append(each)).for_stream()
    results = engine.run([{"x": np.float32([number])} for number in numbers])
    doubtful = [number for number in numbers if number < 0]
    assert [each["y"][0] for each in results] == [2 * number + 0.5 * (number < 0) for number in numbers]
    assert (second.batches, counts) == ([doubtful] if doubtful else [], [(len(doubtful), len(numbers))])


@pytest.mark.anyio
async def test_admission_counts_what_second_passes_cost():
    with fake_model(row_s=0.01, runs_again=lambda outputs: outputs["y"][0] < 0) as model:
        await model.predict([1, 2, 3, -4] * 5)
        assert model.queue.token_seconds == pytest.approx(0.0125)
