"""The real whisper-tiny, on synthesised speech and on silence."""

import shutil
import subprocess

import numpy as np
import pytest
import transformers

import ortserve
from ortserve.tasks.common.audio import read_windows
from tests.support import media

pytestmark = [
    pytest.mark.hub,
    pytest.mark.xdist_group("test_docs"),  # a guide converts the same model
    pytest.mark.usefixtures("own_cache"),
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not on PATH"),
]


def spoken(text):
    wav = subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", text], capture_output=True, check=True)
    samples = next(read_windows(wav.stdout, 16_000, 2**30, 2**30, 100)).samples
    return (samples * 32767).astype(np.int16) / np.float32(32768)


def test_whisper_gives_the_pipelines_words_and_nothing_for_silence():
    short = spoken("Please call me back tomorrow, before twelve.")
    long = np.concatenate([spoken(f"The train to platform {each} leaves in a well-known way.") for each in range(10)])
    hiss = np.random.default_rng(0).normal(0, 0.001, 640_000).astype(np.float32)
    reference = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    expected = reference([short, long], return_timestamps="word", generate_kwargs={"num_beams": 1})
    with ortserve.load("openai/whisper-tiny") as model:
        heard = model.predict([media.sound_file(short), media.sound_file(long)], timestamps="word")
        quiet = model.predict(
            [media.sound_file(x) for x in (np.zeros(16_000, np.float32), hiss, np.append(hiss, short))]
        )
    assert [[(x["text"], x["start"], x["end"]) for x in each["chunks"]] for each in heard] == [
        [(x["text"].strip(), *x["timestamp"]) for x in each["chunks"]] for each in expected
    ]
    assert [each["text"] for each in quiet[:2]] == ["", ""]
    assert "call me back" in quiet[2]["text"]
    assert len(quiet[2]["text"]) < 60
