"""A 1x3x224x224 tensor over gRPC and over binary HTTP, from the same clients to the same server. A scenario."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import tritonclient.grpc
import tritonclient.http

from benchmarks import contenders
from benchmarks.alternating import median_ms
from benchmarks.process import free_port, running
from benchmarks.workloads import MODELS

_AVERAGE = "g (float[N, 3, 224, 224] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
_READY = b"GET /health/ready HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
_PIXELS = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
_RUNS = 5


def grpc_and_http(texts: list[str]) -> None:
    """A model that only averages the tensor shows the transport alone."""
    with tempfile.TemporaryDirectory() as folder:
        header = '<ir_version: 10, opset_import: ["": 20]>'
        onnx.save(onnx.parser.parse_model(f"{header} {_AVERAGE}"), average := Path(folder, "average.onnx"))
        _compare("an average", average, requests=1000)
    _compare("ResNet-50", MODELS["images"][1], requests=100)


def _compare(title: str, source: object, requests: int) -> None:
    grpc_port = free_port()
    flags = ["--task", "tensor", "--name", "m", "--grpc-port", grpc_port]
    with running(contenders.ortserve(source, flags=flags).command, _READY) as server:
        addresses = {"http": f"127.0.0.1:{server.port}", "grpc": f"127.0.0.1:{grpc_port}"}
        http_ms, grpc_ms = median_ms(*(_caller(*each) for each in addresses.items()), rounds=requests)
        print(f"{title}, tritonclient: {http_ms:.2f} ms by HTTP, {grpc_ms:.2f} by gRPC: ratio {http_ms / grpc_ms:.2f}")
        for clients in (1, 8) if shutil.which("perf_analyzer") else ():
            rates = [[_rate(*each, clients, requests) for each in addresses.items()] for _ in range(_RUNS)]
            by_http, by_grpc = np.array(rates).T
            print(f"{title}, perf_analyzer with {clients}: {median(by_http):.0f}/s by HTTP, ", end="")
            print(f"{median(by_grpc):.0f}/s by gRPC: ratio {median(by_grpc / by_http):.2f}")


def _caller(transport: str, address: str):
    library = getattr(tritonclient, transport)
    client = library.InferenceServerClient(address)
    metadata = client.get_model_metadata("m", **({"as_json": True} if transport == "grpc" else {}))
    tensor = library.InferInput(metadata["inputs"][0]["name"], _PIXELS.shape, "FP32").set_data_from_numpy(_PIXELS)
    return lambda: client.infer("m", [tensor])


def _rate(transport: str, address: str, clients: int, requests: int) -> float:
    """From the mean latency, since perf_analyzer rounds the time of a counted run up to whole seconds."""
    flags = ["--concurrency-range", str(clients), "--request-count", str(requests), "--input-data", "zero"]
    flags += ["--shape", "x:3,224,224", "--shape", "pixel_values:3,224,224"]
    command = ["perf_analyzer", "-m", "m", "-i", transport, "-u", address, *flags]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return clients * 1e6 / float(re.search(r"Avg latency: (\d+) usec", report)[1])
