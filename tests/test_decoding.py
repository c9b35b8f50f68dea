"""The decoder's loop and searches against transformers' generate, and the streams that rows join between steps."""

import threading

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from ortserve.batching.batcher import Item
from ortserve.batching.queue import Limits
from ortserve.batching.stepping import SteppingBatcher
from ortserve.builder.originals.generating import GeneratingOriginal
from ortserve.builder.tasks._generation import rules_of
from ortserve.bundle.decoder import Options
from ortserve.bundle.manifest import GraphSpec, InputSpec, OutputSpec
from ortserve.errors import SourceError
from ortserve.generation.alignment import _first_columns_of_cheapest_path
from ortserve.generation.whisper import repeated_ending
from ortserve.protocols.openai.subtitles import as_srt, as_vtt
from tests.support import generators
from tests.support.server import wait_until

SOURCES = [np.random.default_rng(length).integers(5, 70, length) for length in (1, 7, 7, 40, 3)]


def ours_and_theirs(model, **settings):
    config = transformers.GenerationConfig(decoder_start_token_id=2, eos_token_id=3, pad_token_id=1)
    config.update(**{"max_length": 38} | settings)
    original = GeneratingOriginal(model, rules := rules_of(config))
    spec = GraphSpec(
        inputs=tuple(
            InputSpec(name=name, dtype="int64", shape=(-1,), length_axis=0, pad_value=0)
            for name in ("input_ids", "attention_mask")
        ),
        outputs=(OutputSpec(name="logits", graph_name="", dtype="float32", shape=(), batch_first=True),),
        decoder=original.decoder,
    )
    asked = Options(rules.max_new_tokens, rules.num_beams).with_start([2])
    rows = [{"input_ids": each, "attention_mask": np.ones_like(each), **asked} for each in SOURCES]
    ours = [each["tokens"].tolist() for each in original.generate(spec, rows)]
    return ours, [model.generate(torch.tensor(each)[None], generation_config=config)[0].tolist() for each in SOURCES]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.7, "min_length": 9, "bad_words_ids": [[3], [20], [31, 31]], "forced_eos_token_id": 3},
        {"num_beams": 3, "early_stopping": True, "no_repeat_ngram_size": 2, "forced_bos_token_id": 9},
        {"num_beams": 2, "length_penalty": 0.3, "renormalize_logits": True, "suppress_tokens": list(range(10, 40))},
        {"num_beams": 2, "early_stopping": "never", "max_new_tokens": 9, "min_new_tokens": 3, "eos_token_id": [3, 8]},
    ],
)
def test_each_setting_gives_the_tokens_of_generate(settings):
    ours, theirs = ours_and_theirs(generators.bart_model(), **settings)
    assert ours == theirs
    assert len(set(map(tuple, ours))) > 1


@pytest.mark.parametrize(
    "name", ["T5", *(pytest.param(each, marks=pytest.mark.slow) for each in ("MBart", "Pegasus", "M2M100"))]
)
def test_other_decoders_give_the_tokens_of_generate(name):
    model_class = getattr(transformers, f"{name}ForConditionalGeneration")
    ours, theirs = ours_and_theirs(generators.t5_model() if name == "T5" else generators.bart_model(model_class))
    assert ours == theirs
    assert len({token for each in ours for token in each}) > 3


@pytest.mark.parametrize(
    ("name", "value"), [("do_sample", True), ("num_return_sequences", 2), ("encoder_no_repeat_ngram_size", 3)]
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, value):
    config = transformers.GenerationConfig(decoder_start_token_id=2)
    vars(config).update({name: value, "temperature": 0.5})
    with pytest.raises(SourceError, match=f"{name}={value}"):
        rules_of(config)


@given(st.integers(1, 6), st.integers(1, 12), st.integers(0, 2**32))
def test_time_warping_takes_transformers_path(rows, columns, seed):
    costs = np.random.default_rng(seed).standard_normal((rows, columns), np.float32)
    tokens, frames = _dynamic_time_warping(costs)
    expected = frames[np.diff(tokens, prepend=-1) > 0].clip(0)
    assert _first_columns_of_cheapest_path(costs).tolist() == expected.tolist()


def test_a_loop_is_cut_back_to_its_first_round():
    assert repeated_ending([*range(50), *[7, 8, 9] * 60]) == 177
    assert repeated_ending([*range(150), *[7, 8, 9] * 30]) == 0


def test_subtitles_keep_their_text_apart_from_their_syntax():
    segments = [{"text": "a --> <b>\n\n2", "start": 0.5, "end": 3723.04}]
    assert as_srt(segments) == "1\n00:00:00,500 --> 01:02:03,040\na -> <b> 2\n\n"
    assert as_vtt(segments) == "WEBVTT\n\n00:00:00.500 --> 01:02:03.040\na --&gt; &lt;b&gt; 2\n\n"


class Countdown:
    """A row is its number of steps, and so is its result. A negative one fails. Each step waits for `allowed`."""

    def __init__(self, room=3):
        self.room, self.left, self.steps, self.allowed = room, {}, [], threading.Semaphore(0)
        self.is_waiting = False

    def __call__(self, rows, alone):
        if min(rows) < 0:
            raise ValueError("negative")
        return rows

    def new_loop(self):
        self.left = {}
        return self

    def room_for(self, row):
        return self.room - len(self.left)

    def join(self, keys, rows, alone):
        self.left |= {key: [row, row] for key, row in zip(keys, rows, strict=True)}

    def step(self, alone):
        self.is_waiting = True
        assert self.allowed.acquire(timeout=30)
        self.is_waiting = False
        self.steps.append(rows := [row for row, _ in self.left.values()])
        self(rows, alone)
        for state in self.left.values():
            state[1] -= 1
        return {key: self.left.pop(key)[0] for key, (_, left) in list(self.left.items()) if not left}

    def leave(self, key):
        del self.left[key]


def stepping(model, first):
    """Returns once the row `first` is in its first step."""
    batcher = SteppingBatcher(lambda: model, Limits(8, 8), lambda lengths, seconds: None, streams=1)

    def submit(*rows):
        job = batcher.submit([Item(row, most_rows=model.room) for row in rows])
        batcher.wake()
        return job

    job = submit(first)
    wait_until(lambda: model.is_waiting)
    return batcher, submit, job


def finish(model, batcher):
    model.allowed.release(1000)
    assert batcher.close(30)


def test_rows_join_and_leave_between_steps():
    batcher, submit, long = stepping(model := Countdown(room=2), 5)
    short = submit(1, 2)
    finish(model, batcher)
    assert model.steps == [[5], [5, 1], [5, 2], [5, 2], [5]]
    assert (long.results, short.results) == ([5], [1, 2])


def test_an_abandoned_row_leaves_at_the_next_step():
    batcher, submit, long = stepping(model := Countdown(), 500)
    submit(2)
    batcher.abandon(long)
    finish(model, batcher)
    assert (model.steps, batcher.work) == ([[500], [2], [2]], 0)


def test_a_row_that_fails_a_step_fails_alone():
    batcher, submit, good = stepping(model := Countdown(), 5)
    bad = submit(-1)
    finish(model, batcher)
    assert (good.results, good.error) == ([5], None)
    assert str(bad.error.__cause__) == "negative"


@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), max_size=6), st.integers(1, 4))
def test_every_row_gets_its_own_result_within_the_room(requests, room):
    model = Countdown(room)
    model.allowed.release(1000)
    batcher = SteppingBatcher(lambda: model, Limits(8, 8), lambda lengths, seconds: None, streams=1)
    jobs = []
    for rows in requests:
        jobs.append(batcher.submit([Item(row, most_rows=room) for row in rows]))
        batcher.wake()
    finish(model, batcher)
    assert [job.results for job in jobs] == requests
    assert all(len(rows) <= room for rows in model.steps)
