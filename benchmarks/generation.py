"""The rows of `make bench` for Whisper and T5. Each server gets the same requests from 8 clients."""

import argparse
import base64
import json
import random
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import cycle
from statistics import median

import numpy as np

from benchmarks import contenders
from benchmarks.contenders import WORK, Contender
from benchmarks.load import http_request
from benchmarks.media import timed_requests
from benchmarks.process import running
from benchmarks.workloads import read_texts
from ortserve.tasks.common.audio import as_wav, read_windows

MODELS = {"whisper": "openai/whisper-base", "t5": "google/flan-t5-small"}
_CLIENTS = 8
_RATE = 16_000
_CLIPS = 24
_LONG_S = 600
_SAMPLES = 24
_TEXTS = 96


def table(name: str, options: argparse.Namespace) -> str:
    sentences = [each for each in read_texts(options.texts) if each.isascii()]
    source = MODELS[name]
    if name == "whisper":
        source, sounds = _recordings(cycle(sentences))
        inputs, parameters = [base64.b64encode(each).decode() for each in sounds], {"language": "en"}
        title, unit, amount = "whisper-base", "Seconds of sound a second", sum(map(len, sounds)) / 2 / _RATE
        peers = [
            ("transformers pipeline", "pipeline"),
            ("faster-whisper FP32", "float32"),
            ("faster-whisper INT8", "int8"),
        ]
    else:
        inputs = [f"translate English to German: {each}" for each in random.Random(0).choices(sentences, k=_TEXTS)]
        title, unit, amount, parameters = "flan-t5-small", "Texts a second", _TEXTS, {"max_new_tokens": 64}
        peers = [("FastAPI + generate", "generate")]
    field = [contenders.ortserve(source, each) for each in ("fp32", "auto")]
    for family, engine in () if options.no_peers else peers:
        field += contenders.generating(family, engine, MODELS[name])
    bodies = [json.dumps({"inputs": each, "parameters": parameters}).encode() for each in inputs]
    rates, texts, memory = {}, {}, {}
    for each in field:
        with running(each.command, http_request("/predict", bodies[-1])) as server:
            runs = [timed_requests(server, bodies, _CLIENTS, len(bodies)) for _ in range(options.runs)]
            memory[each] = server.memory_mb()
        rates[each] = median(rate for rate, _ in runs) * amount / len(bodies)
        texts[each] = [prediction["text"] for prediction in runs[-1][1]]
        print(f"{name}: {each}: {rates[each]:.1f}", flush=True)
    reference = _best(rates, peers[0][0]) if not options.no_peers else field[0]
    lines = [[title, unit, "Ratio", "Word error rate", "MB"], ["---"] * 5]
    for each in (_best(rates, family) for family in dict.fromkeys(each.family for each in field)):
        errors = word_error_rate(texts[each], texts[reference])
        ratio = rates[each] / rates[reference]
        lines.append([str(each), f"{rates[each]:.1f}", f"{ratio:.2f}", f"{errors:.1%}", f"{memory[each]:.0f}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def word_error_rate(texts: list[str], references: list[str]) -> float:
    """Without case and punctuation."""
    edits = total = 0
    for pair in zip(texts, references, strict=True):
        words, expected = (re.findall(r"[\w']+", each.lower()) for each in pair)
        distances = list(range(len(expected) + 1))
        for word in words:
            before, distances = distances, [distances[0] + 1]
            for at, other in enumerate(expected):
                distances.append(min(before[at] + (word != other), before[at + 1] + 1, distances[at] + 1))
        edits, total = edits + distances[-1], total + len(expected)
    return edits / total


def _best(rates: dict[Contender, float], family: str) -> Contender:
    return max((each for each in rates if each.family == family), key=rates.get)


def _recordings(sentences: Iterator[str]) -> tuple[object, list[bytes]]:
    """A model folder with `samples` of other sentences, and the recordings to serve, the long one first."""
    if not shutil.which("espeak-ng"):
        sys.exit("the benchmark of Whisper needs the program espeak-ng, which reads its texts aloud")
    folder, chance = WORK / "whisper", random.Random(0)
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "samples").mkdir(parents=True)
    (folder / "model.yaml").write_text(f"source: {MODELS['whisper']}\nsamples: samples\n")
    for number in range(_SAMPLES):
        (folder / f"samples/{number}.wav").write_bytes(_spoken(sentences, 20))
    return folder, [_spoken(sentences, each) for each in (_LONG_S, *(chance.uniform(5, 30) for _ in range(_CLIPS)))]


def _spoken(sentences: Iterator[str], seconds: float) -> bytes:
    samples = np.empty(0)
    while len(samples) < seconds * _RATE:
        command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout"]
        wav = subprocess.run(command, input=next(sentences).encode(), capture_output=True, check=True).stdout
        samples = np.append(samples, next(read_windows(wav, _RATE, 2**30, 2**30, 2**30)).samples.clip(-1, 1))
    return as_wav(samples[: int(seconds * _RATE)], _RATE)
