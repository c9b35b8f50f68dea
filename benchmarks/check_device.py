"""`make check-device`: tests and times this machine's GPUs and NPUs, offline, and writes a report for a bug."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import httpx
import numpy as np

from benchmarks import contenders
from benchmarks.generated import save_resnet_50, save_text_model
from benchmarks.load import run_load
from benchmarks.peers.pipeline import Pipeline
from benchmarks.process import running
from benchmarks.workloads import crops, image_inputs, read_photos, read_texts
from ortserve import __version__
from ortserve.runtime.cpu import processor_identity, usable_cores
from ortserve.runtime.ort import installed_wheels
from ortserve.runtime.providers import PROVIDERS, all_devices
from ortserve.runtime.providers.base import Target

TASKS = {"minilm": "embedding", "distilbert": "text-classification", "resnet-50": "image-classification"}
_CLIENTS = (1, 32, 128)
_COMPARED = 32  # inputs, whose answers under load are compared with PyTorch's
_TOLERANCE = {"fp32": 1e-3, "fp16": 5e-2}
_FAILED = "**FAILED**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seconds", type=float, default=3, help="for each number of clients")
    parser.add_argument("--out", type=Path, default=Path("device-report.md"))
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Line by line, so that a crash or Ctrl-C leaves what was found until then.
    with options.out.open("w", encoding="utf-8", buffering=1) as file:
        for line in _report(options):
            print(line, flush=True)
            print(line, file=file)
    failed = _FAILED in options.out.read_text("utf-8")
    print(f"{'Something failed' if failed else 'Nothing failed'}. The report is {options.out}")
    sys.exit(failed)


def _report(options: argparse.Namespace) -> Iterator[str]:
    targets = _accelerators()
    yield from _machine()
    yield "\n## Tests\n"
    if targets:
        yield from _tests()
    else:
        yield "No GPU or NPU works here, so their tests did not run, and the figures below are the CPU's."
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            yield f"\n## {name}, with random weights"
            folder, inputs = _generate(name, Path(scratch, name))
            reference = Pipeline(TASKS[name], folder)
            expected = [reference([each])[0] for each in inputs[:_COMPARED]]
            for target in targets or [Target("cpu")]:
                yield f"\n### {target}\n"
                try:
                    yield from _benchmark(folder, inputs, expected, target, options.seconds)
                except (RuntimeError, OSError, EOFError) as error:
                    yield f"{_FAILED}\n\n```\n{error}\n```"


def _accelerators() -> list[Target]:
    """The first device of each kind, in its lowest precision."""
    targets = {}
    for device in all_devices():
        target = Target(device.provider, device.backend, "fp16")
        if not (device.problem or device.is_software) and target.device_kind != "CPU":
            targets.setdefault((target.provider, target.device_kind), target)
    return list(targets.values())


def _machine() -> Iterator[str]:
    wheels = installed_wheels() | {"torch": metadata.version("torch")}
    processor = next((each.partition(": ")[2] for each in processor_identity() if "model name" in each), "")
    yield "# ortserve device report\n"
    yield f"- ortserve {__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield f"- {', '.join(f'{name} {version}' for name, version in wheels.items())}"
    yield f"- {usable_cores()} cores of {processor or platform.machine()}"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
        yield from (f"- {line}" for line in _output(query)[1].splitlines())
    for device in all_devices():
        precisions = ", ".join(PROVIDERS[device.provider].precisions(device.backend.partition(".")[0]))
        yield f"- {device.provider} {device.backend}: {device.problem or f'works, in {precisions}'}"


def _tests() -> Iterator[str]:
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-m", "gpu or webgpu or intel_gpu or npu"]
    status, output = _output([*command, "--ignore", "tests/deploy", "--ignore", "tests/vision"])
    yield f"{_FAILED if status else 'Passed'}\n\n```\n{output[-20_000:]}\n```"


def _generate(name: str, folder: Path) -> tuple[Path, list[str]]:
    if TASKS[name] == "image-classification":
        inputs = image_inputs(crops(read_photos(None), _COMPARED))
        save_resnet_50(folder)
    else:
        inputs = read_texts(None)
        save_text_model(name, folder, inputs)
    # Random weights leave many labels too close to call, so only the scores are judged.
    (folder / "model.yaml").write_text(f"source: .\ntask: {TASKS[name]}\naccuracy: {{same_label: 0}}\n")
    return folder, inputs


def _benchmark(folder: Path, inputs: list[str], expected: list, target: Target, seconds: float) -> Iterator[str]:
    flags = ["--provider", target.provider, "--backend", target.backend]
    ours = contenders.ortserve(folder, target.precision, flags=flags)
    requests = [ours.request(TASKS[folder.name], each) for each in inputs]
    # Long enough a queue for a slow device to refuse nothing.
    env = {"ORTSERVE_CACHE_DIR": str(folder.parent / "cache"), "ORTSERVE_MAX_QUEUE_SECONDS": "60"}
    with running(ours.command, requests[0], env) as server:
        status = httpx.get(f"http://127.0.0.1:{server.port}/models/{folder.name}", trust_env=False).json()
        yield f"Ready after {server.start_s:.0f} s. Nodes by provider: {json.dumps(status['execution']['nodes'])}\n"
        yield "| Fast paths | Streams | Rows/s | Alone, ms | Error | Verdict |\n| --- | --- | --- | --- | --- | --- |"
        for each in status["tuning"]["candidates"]:
            paths, streams = ", ".join(each["fast_paths"]) or "none", (each["setup"] or {}).get("streams", "")
            figures = f"{each['rows_per_second']:.0f} | {each['lone_ms'] or ''} | {each['max_error'] or 0:.1e}"
            yield f"| {paths} | {streams} | {figures} | {' '.join(each['verdict'].split())} |"
        yield "\n| Clients | Requests/s | p50, ms | p99, ms | Error |\n| --- | --- | --- | --- | --- |"
        for clients in _CLIENTS:
            load = run_load(server.port, requests, clients, seconds, warm_up_s=1)
            pairs = [(ours.prediction(body), expected[at]) for at, body in load.answers.items() if at < _COMPARED]
            if not pairs:
                raise RuntimeError(f"{clients} clients got no answer in {seconds:g} s; try ARGS='--seconds 10'")
            error = max(_difference(*pair) for pair in pairs)
            verdict = "" if error <= _TOLERANCE[target.precision] else f" {_FAILED}"
            latencies = f"{load.percentile_ms(50):.1f} | {load.percentile_ms(99):.1f}"
            yield f"| {clients} | {load.per_second:.0f} | {latencies} | {error:.1e}{verdict} |"


def _difference(ours: list, theirs: list) -> float:
    """Relative, of the top score; or the distance between two vectors of length 1."""
    if isinstance(ours[0], dict):
        return abs(ours[0]["score"] / theirs[0]["score"] - 1)
    return float(np.linalg.norm(ours / np.linalg.norm(ours) - theirs))


def _output(command: list[str]) -> tuple[int, str]:
    result = subprocess.run(command, cwd=contenders.ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode, result.stdout.strip()


if __name__ == "__main__":
    main()
