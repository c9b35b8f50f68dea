"""The search rows of `make bench`: ortserve's server against bare libraries, which all get every text at once."""

import argparse
import json
import random
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from operator import itemgetter
from statistics import median

import httpx
import numpy as np

from benchmarks import contenders
from benchmarks.contenders import WORK, Contender
from benchmarks.generated import save_qwen3_embedder
from benchmarks.load import http_request
from benchmarks.process import Running, running
from benchmarks.workloads import MODELS as SENTENCE_MODELS
from benchmarks.workloads import read_texts

GRANITE = "ibm-granite/granite-embedding-small-english-r2"
_MINILM = SENTENCE_MODELS["embeddings"][1]
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_QWEN3 = str(WORK / "qwen3-embedding")


@dataclass(frozen=True)
class Passages:
    title: str
    source: str
    words: tuple[int, int] | None  # None for the sentences as they are
    count: int  # for a run of a few seconds on two cores

    @property
    def route(self) -> str:
        return "/v1/rerank" if self.source == _RERANKER else "/v1/embeddings"

    def texts(self, sentences: list[str]) -> list[str]:
        generator = random.Random(0)
        if not self.words:
            return generator.choices(sentences, k=self.count)
        lengths = [generator.randint(*self.words) for _ in range(self.count)]
        return [" ".join(" ".join(generator.choices(sentences, k=words)).split()[:words]) for words in lengths]

    def body(self, texts: list[str]) -> dict:
        asked = {"query": "is the film worth seeing?", "documents": texts}
        return asked if self.source == _RERANKER else {"input": texts}


MODELS = {
    "granite": Passages("granite, 80 to 380 words", GRANITE, (80, 380), 32),
    "documents": Passages("granite, 3,200 to 3,400 words", GRANITE, (3200, 3400), 2),
    "passages": Passages("MiniLM, 80 to 190 words", _MINILM, (80, 190), 128),
    "sentences": Passages("MiniLM, sentences", _MINILM, None, 1000),
    "reranking": Passages("ms-marco reranker, 80 to 300 words", _RERANKER, (80, 300), 96),
    "qwen3": Passages("Qwen3-Embedding-0.6B, random weights, 80 to 190 words", _QWEN3, (80, 190), 6),
}


def table(name: str, options: argparse.Namespace) -> str:
    load = MODELS[name]
    sentences = read_texts(options.texts)
    texts = load.texts(sentences)
    if load.source == _QWEN3 and not (WORK / _QWEN3).exists():
        save_qwen3_embedder(WORK / _QWEN3, sentences)
    field = [contenders.ortserve(load.source, each) for each in ("fp32", "auto")]
    if not options.no_peers:
        field += contenders.libraries(load.source)
        field += contenders.ctranslate2(load.source) if load.source in (_MINILM, _RERANKER) else []
        field += contenders.llama_cpp(load.source) if load.source == _MINILM else []
    rates: dict[Contender, list[float]] = {each: [] for each in field}
    answers = {}
    with ExitStack() as stack:
        servers = {}
        for each in field:
            print(f"{name}: starting {each}", flush=True)
            first_request = http_request(load.route, json.dumps(load.body(sentences[:8])).encode())
            servers[each] = stack.enter_context(running(each.command, first_request))
            servers[each].pause()
        for _ in range(options.runs):
            for each, server in servers.items():
                server.resume()
                rate, answers[each] = _run(load, server, texts)
                rates[each].append(rate)
                server.pause()
    return _table(load, {each: median(runs) for each, runs in rates.items()}, answers)


def _run(load: Passages, server: Running, texts: list[str]) -> tuple[float, np.ndarray]:
    """Texts a second, and their scores or unit vectors."""
    started = time.perf_counter()
    response = httpx.post(f"http://127.0.0.1:{server.port}{load.route}", json=load.body(texts), timeout=600)
    rate = len(texts) / (time.perf_counter() - started)
    answer = response.raise_for_status().json()
    if "results" in answer:
        return rate, np.array([each["relevance_score"] for each in sorted(answer["results"], key=itemgetter("index"))])
    vectors = np.array([each["embedding"] for each in answer["data"]])
    return rate, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _table(load: Passages, rates: dict[Contender, float], answers: dict[Contender, np.ndarray]) -> str:
    """The ratio is to the best of sentence-transformers and the stock export. Agreement is with the first of those."""
    yardsticks = [each for each in rates if each.is_peer and each.is_yardstick]
    expected = answers[(yardsticks or list(rates))[0]]
    lines = [[load.title, "Texts a second", "Ratio", "Agreement"], ["---"] * 4]
    for each in sorted(rates, key=lambda each: (each.is_peer, -rates[each] * each.is_peer)):
        vectors = answers[each]
        agreement = (vectors * expected).sum(1).mean() if vectors.ndim > 1 else np.corrcoef(vectors, expected)[0, 1]
        if agreement < (0.9999 if each.exact else 0.97):
            sys.exit(f"{each} does not give the library's answers on {load.title}: their agreement is {agreement}")
        ratio = f"{rates[each] / max(map(rates.get, yardsticks)):.2f}" if yardsticks else ""
        lines.append([str(each), f"{rates[each]:#.3g}".rstrip("."), ratio, f"{agreement:.4f}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
