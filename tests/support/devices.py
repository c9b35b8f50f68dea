import pytest

from ortserve.graph.files import save_graph
from ortserve.runtime.ort import installed_wheels
from ortserve.runtime.providers import PROVIDERS, all_devices
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session, run_failure

# From this many queries on, WebGPU's fused attention shuffles values between lanes, which software adapters get wrong.
FLASH_QUERIES = 32
on_openvinos_wheel = pytest.mark.skipif("onnxruntime-openvino" not in installed_wheels(), reason="needs that wheel")
GPU_PROVIDERS = [pytest.param("webgpu", marks=pytest.mark.webgpu), pytest.param("cuda", marks=pytest.mark.gpu)]


def usual_target(provider, precision="fp32"):
    return Target(provider, PROVIDERS[provider].device_kinds[0], precision)


def run_on(target, model, folder, **inputs):
    """The first output of a graph, of which the device must have run a part."""
    save_graph(model, file := folder / f"{target.provider}.onnx", inline=True)
    session = Session(file, target, Resources(1))
    assert session.execution.provider == target.provider
    return next(iter(session.run(inputs).values()))


def is_present(provider, backend):
    return any(each.provider == provider and backend in each.backend and not each.problem for each in all_devices())


def failure(message):
    return run_failure(RuntimeError(message))


def scores(predictions):
    return [
        [each["score"] for each in sorted(prediction, key=lambda each: each["label"])] for prediction in predictions
    ]
