"""`python -m benchmarks.accuracy`: what the served models score on labelled data, at FP32 and at `precision: auto`."""

import argparse
import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from scipy.stats import spearmanr

from benchmarks import contenders
from benchmarks.peers.pipeline import Pipeline
from benchmarks.process import running
from benchmarks.workloads import MODELS

_CLIENTS = 32
_ALONE = 200  # texts that are also sent one at a time


def served(model: str, precision: str, budget: str, texts: list[str]) -> tuple[str, list, list]:
    """What ran the model, its answers to many clients at once, and its answers to a lone client."""
    task, hub_id = MODELS[model]
    (folder := contenders.WORK / "accuracy" / model).mkdir(parents=True, exist_ok=True)
    (folder / "model.yaml").write_text(f"source: {hub_id}\naccuracy: {{{budget}}}\n")
    contender = contenders.ortserve(folder, precision)
    with (
        running(contender.command, contender.request(task, "a")) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=60) as client,
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):

        def predict(text: str) -> list:
            return client.post("/predict", json={"inputs": text}).raise_for_status().json()["predictions"][0]

        answers = list(pool.map(predict, texts)), list(map(predict, texts[:_ALONE]))
        status = client.get(f"/models/{model}").json()
        name = f"ortserve {precision} {budget}: {status['execution']['provider']}, {status['execution']['precision']}"
        second = status["second_pass"]
        return name + (f", second pass for {second['expected_share']:.0%}" if second else ""), *answers


def report(model: str, heading: str, texts: list[str], as_numbers, score) -> None:
    pipeline = Pipeline(*MODELS[model])
    reference = as_numbers([pipeline([text])[0] for text in texts])
    print(f"\n| {model} | {heading} | Largest difference from PyTorch | Between alone and batched |\n{'| --- ' * 4}|")
    print(f"| PyTorch | {score(reference)} | | |")
    score_limit = [("auto", "max_score_error: 0.05")] if model == "sentiment" else []
    for precision, budget in [("fp32", ""), ("auto", ""), *score_limit]:
        name, *answers = served(model, precision, budget, texts)
        batched, alone = map(as_numbers, answers)
        errors = np.abs(batched - reference).max(), np.abs(batched[: len(alone)] - alone).max()
        print(f"| {name} | {score(batched)} | {errors[0]:.2g} | {errors[1]:.1g} |", flush=True)


def sst2(file: Path) -> None:
    _, *rows = _rows(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    positive = np.array([int(label) for label, _ in rows], bool)

    def chances(answers: list) -> np.ndarray:
        return np.array([best["score"] if best["label"] == "POSITIVE" else 1 - best["score"] for best, *_ in answers])

    texts = [text for _, text in rows]
    report("sentiment", "SST-2 accuracy", texts, chances, lambda found: f"{np.mean((found > 0.5) == positive):.2%}")


def stsb(file: Path) -> None:
    rows = _rows(file)

    def spearman(vectors: np.ndarray) -> str:
        cosines = (vectors[::2] * vectors[1::2]).sum(axis=1)  # the model's vectors have length 1
        return f"{spearmanr(cosines, [float(row[2]) for row in rows]).statistic:.4f}"

    report("embeddings", "STS-B Spearman", [text for row in rows for text in row[:2]], np.array, spearman)


def _rows(file: Path, **dialect) -> list[list[str]]:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return [row for row in csv.reader(lines, **dialect) if "".join(row).strip()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sst2", type=Path, required=True, help="a heading line, then: 0 or 1, tab, text")
    parser.add_argument("--stsb", type=Path, required=True, help="CSV with no heading: text, text, similarity")
    options = parser.parse_args()
    sst2(options.sst2)
    stsb(options.stsb)
