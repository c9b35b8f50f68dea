"""Each server at each of its settings, and the environments that the peers run in."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.load import http_request
from ortserve.runtime.cpu import usable_cores

ROOT = Path(__file__).parents[1]
WORK = ROOT / ".bench"
_LLAMA_CPP = "llama.cpp=9222=cpu*"
_PEERS = ROOT / "benchmarks/peers"


@dataclass(frozen=True)
class Contender:
    family: str  # the best setting of each is measured in full
    setting: str
    command: Callable[[int], list]
    exact: bool = True
    is_yardstick: bool = True  # false for a peer that is shown, but that no ratio is to

    def __str__(self) -> str:
        return f"{self.family}, {self.setting}" if self.setting else self.family

    @property
    def is_peer(self) -> bool:
        return not self.family.startswith("ortserve")

    def request(self, task: str, value: object) -> bytes:
        if not self.family.startswith("infinity"):
            return http_request("/predict", json.dumps({"inputs": value}).encode())
        return http_request(
            "/embeddings" if task == "embedding" else "/classify", json.dumps({"input": [value]}).encode()
        )

    def prediction(self, body: bytes) -> list:
        answer = json.loads(body)
        if not self.family.startswith("infinity"):
            return answer["predictions"][0]
        first = answer["data"][0]
        return first["embedding"] if isinstance(first, dict) else first


def ortserve(source: object, precision: str = "fp32", flags: Sequence[object] = ()) -> Contender:
    command = [sys.executable, "-m", "ortserve", "serve", source, "--precision", precision, *flags, "--port"]
    return Contender(f"ortserve {precision}", "", lambda port: [*command, port], exact=precision == "fp32")


def plain(task: str, source: object) -> Contender:
    python = _venv("libraries") / "python"
    return Contender("FastAPI + PyTorch", "", lambda port: [python, _PEERS / "plain.py", task, source, port])


def litserve(task: str, hub_id: str) -> list[Contender]:
    python, cores, file = _venv("libraries") / "python", usable_cores(), WORK / f"litserve-{task}.onnx"
    if not file.exists():
        _run(python, _PEERS / "pipeline.py", task, hub_id, file)
    if not (int8_file := file.with_suffix(".int8.onnx")).exists():
        _run(python, _PEERS / "quantize.py", file, int8_file)

    def contender(family: str, batch: int, workers: int, *onnx_file: Path) -> Contender:
        command = [python, _PEERS / "lit.py", task, hub_id, batch, workers, cores // workers]
        setting, exact = f"batch {batch}, workers {workers}", int8_file not in onnx_file
        return Contender(family, setting, lambda port: [*command, port, *onnx_file], exact, is_yardstick=exact)

    many = min(cores, 8)  # each worker holds a copy of the model
    settings = dict.fromkeys([(1, 1), (8, 1), (1, many), (4, many), (16, many)])
    families = {"LitServe + PyTorch": [], "LitServe + ORT": [file], "LitServe + ORT INT8": [int8_file]}
    return [contender(family, *each, *files) for family, files in families.items() for each in settings]


def litserve_on_gpu(task: str, hub_id: str) -> list[Contender]:
    """PyTorch in FP16. With several workers, it also gets as many processes for HTTP."""
    python, cores = _venv("libraries") / "python", usable_cores()

    def contender(batch: int, workers: int) -> Contender:
        command = ["env", "PEER_DEVICE=cuda", python, _PEERS / "lit.py", task, hub_id, batch, workers]
        command.append(max(cores // workers, 1))
        setting = f"batch {batch}, workers {workers}"
        return Contender("LitServe + PyTorch FP16", setting, lambda port: [*command, port], exact=False)

    return [contender(*each) for each in ((1, 1), (8, 1), (32, 1), (8, 2), (16, 2), (4, 4), (8, 4), (4, 8))]


def infinity(task: str, hub_id: str) -> list[Contender]:
    if task == "image-classification":  # it has no such task
        return []
    programs, folder = _venv("infinity"), WORK / f"infinity-{task}"
    if not (folder / "model.onnx").exists():
        kind = "feature-extraction" if task == "embedding" else task
        export = ["export", "onnx", "--library-name", "transformers", "--task", kind, "--model", hub_id, folder]
        _run(programs / "optimum-cli", *export)

    def contender(family: str, engine: str, model: object, batch: int) -> Contender:
        command = [programs / "infinity_emb", "v2", "--model-id", model, "--engine", engine, "--batch-size", batch]
        # Its default pooling on ORT is not this model's, and BetterTransformer no longer imports.
        command += ["--pooling-method", "mean", "--no-bettertransformer", "--no-model-warmup", "--dtype", "float32"]
        command += ["--device", "cpu", "--host", "127.0.0.1", "--log-level", "warning", "--port"]
        if engine == "optimum":  # it finds a local ONNX file only in the working directory, and caches by that name
            command = ["sh", "-c", 'cd "$0" && HF_HUB_CACHE="$0.cache" exec "$@"', folder, *command]
        return Contender(family, f"batch {batch}", lambda port: [*command, port])

    engines = [("infinity + PyTorch", "torch", hub_id), ("infinity + ORT", "optimum", ".")]
    return [contender(*engine, batch) for engine in engines for batch in (8, 32)]


def libraries(source: str) -> list[Contender]:
    """sentence-transformers, and a stock ONNX export with a run on each core."""
    return [
        *(_library("sentence-transformers", "torch", source, tokens) for tokens in (1024, 4096)),
        _library("ONNX Runtime, stock export", "onnx", source),
    ]


def ctranslate2(source: str) -> list[Contender]:
    return [
        replace(_library(f"CTranslate2 {name}", kind, source), exact=name == "FP32", is_yardstick=False)
        for name, kind in (("FP32", "float32"), ("INT8", "int8"))
    ]


def _library(family: str, engine: str, source: str, batch_tokens: int = 256) -> Contender:
    folder = WORK / f"{Path(source).name}.{family.split()[0]}"
    command = [_venv("libraries") / "python", _PEERS / "library.py", engine, source, folder, batch_tokens]
    if engine != "torch" and not folder.exists():
        _run(*command, "prepare")
    return Contender(family, f"{batch_tokens} tokens" * (engine == "torch"), lambda port: [*command, port])


def generating(family: str, engine: str, hub_id: str) -> list[Contender]:
    """One request at a time on all the cores, and one on each core."""
    folder = WORK / f"faster-{Path(hub_id).name}"
    command = [_venv("libraries") / "python", _PEERS / "generating.py", engine, hub_id, folder]
    return [
        Contender(family, f"{count} at once", lambda port, count=count: [*command, count, port])
        for count in dict.fromkeys((1, usable_cores()))
    ]


def llama_cpp(source: str) -> list[Contender]:
    programs = WORK / "llama.cpp/bin"
    if not programs.exists():
        _run("micromamba", "create", "--yes", "--prefix", programs.parent, "--channel", "conda-forge", _LLAMA_CPP)
    files = {name: WORK / f"{Path(source).name}.{name}.gguf" for name in ("FP32", "Q8_0")}
    if not files["Q8_0"].exists():
        _run(_venv("libraries") / "python", _PEERS / "to_gguf.py", source, files["FP32"])
        _run(programs / "llama-quantize", *files.values(), "Q8_0")

    def contender(name: str) -> Contender:
        command = [programs / "llama-server", "--model", files[name], "--embeddings", "--threads", usable_cores()]
        command += ["--parallel", 8, "--ctx-size", 4096, "--offline", "--log-disable", "--host", "127.0.0.1", "--port"]
        return Contender(f"llama.cpp {name}", "", lambda port: [*command, port], exact=False, is_yardstick=False)

    return list(map(contender, files))


def _venv(name: str) -> Path:
    folder, wanted = WORK / name, _PEERS / f"{name}.txt"
    stamp = folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print(f"installing {name} into {folder}", flush=True)
        _run(sys.executable, "-m", "venv", "--clear", folder)
        _run(folder / "bin/pip", "install", "--requirement", wanted)
        stamp.write_text(wanted.read_text())
    return folder / "bin"


def _run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(result.stdout[-3000:])
