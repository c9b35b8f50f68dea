"""A task, a provider and a protocol each plug in at one place."""

import ast
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import uvicorn

import ortserve
import ortserve.builder.tasks
import ortserve.tasks
from ortserve.plugins import plugin_names
from ortserve.runtime.ort import dlpack_object, onnxruntime, openvino_device_ids
from ortserve.runtime.providers import PROVIDERS
from ortserve.runtime.providers.cpu import CPUProvider
from tests.support import tiny
from tests.support.devices import on_openvinos_wheel

SOURCE = Path(ortserve.__file__).parent

TASK = """
    import numpy as np
    from ortserve.tasks.common.base import Encoded, Parameters, Task
    from ortserve.tasks.common.signature import Signature, column

    class Scale(Parameters):
        scale: float = 1

    class TASK(Task):
        parameters, signature = Scale, Signature((column("value"),), (column("result"),))

        def encode(self, value, parameters):
            if isinstance(value, str):
                return Encoded([{"codes": np.array([[ord(each) for each in value]] * 2, np.float32)}], graph="word")
            return Encoded([{"x": np.array([value], np.float32)}], graph="number")

        def decode(self, outputs, encoded, parameters):
            return outputs[0]["output"] * np.float32(parameters.scale)

        def example(self):
            return "a"
"""
LOADER = """
    import numpy as np, torch
    from ortserve.builder.originals.base import LoadedModel, SourceGraph
    from ortserve.builder.originals.torch_original import TorchOriginal
    from ortserve.bundle.manifest import GraphSpec, InputSpec


    def fits(checkpoint):
        return False

    def load(source, folder):
        def graph(spec, call, shapes):
            rows = [{spec.name: np.full(shape, n + 1, np.float32)} for n, shape in enumerate(shapes)]
            return SourceGraph(TorchOriginal(torch.nn.Identity(), call), GraphSpec(inputs=(spec,)), rows)

        x = InputSpec(name="x", dtype="float32", shape=(1,))
        codes = InputSpec(name="codes", dtype="float32", shape=(2, -1), length_axis=1, pad_value=0)
        return LoadedModel("two-towers", {
            "number": graph(x, lambda model, inputs: -inputs["x"], [1, 1]),
            "word": graph(codes, lambda model, inputs: inputs["codes"].sum(1).cumsum(1), [(2, 5), (2, 5), (2, 3)]),
        })
"""


@pytest.mark.usefixtures("own_cache")
def test_a_task_with_two_graphs_and_its_own_length_axis_is_two_files(tmp_path, monkeypatch):
    for package, code in ((ortserve.tasks, TASK), (ortserve.builder.tasks, LOADER)):
        (folder := tmp_path / package.__name__).mkdir()
        (folder / "two_towers.py").write_text(textwrap.dedent(code))
        for owner, attribute in ((package, "__path__"), (package.__spec__, "submodule_search_locations")):
            monkeypatch.setattr(owner, attribute, [*getattr(owner, attribute), str(folder)])
    (tmp_path / "config.json").write_text("{}")
    words = ["a" * length for length in range(20, 40)]
    with ortserve.load(tmp_path, task="two-towers", provider="cpu") as model:
        predictions = model.predict([3, *words, 4], scale=0.5)
    assert predictions == [[-1.5], *([97 * (n + 1) for n in range(len(word))] for word in words), [-2]]


@pytest.mark.usefixtures("own_cache")
def test_each_stream_gets_its_own_runner_from_the_provider(tmp_path, monkeypatch):
    class OwnBuffers:
        def __init__(self, session):
            self.session, self.target, self.execution, self.threads = session, session.target, session.execution, set()
            runners.append(self)

        def run(self, inputs):
            self.threads.add(threading.get_ident())
            return self.session.run(inputs)

    runners = []
    monkeypatch.setattr(CPUProvider, "stream_runner", lambda self, session: OwnBuffers(session))
    with ortserve.load(tiny.save_scaler(tmp_path / "m.onnx"), provider="cpu", batching={"max_size": 2}) as model:
        for runner in runners:
            runner.threads.clear()
        assert model.predict([[1, 2, 3]] * 400) == [[2, 4, 6]] * 400
    assert max(len(runner.threads) for runner in runners) == 1


def compared_or_listed_strings(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Compare) and not any(each in ast.unparse(node) for each in (".type ", "fallback")):
            yield from (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))


def test_no_file_but_its_own_names_a_task_or_compares_a_provider():
    tasks = set(plugin_names("ortserve.tasks")) - {"tensor"}  # which is also an ordinary word
    assert set(plugin_names("ortserve.builder.tasks")) == tasks - {"chain"} | {"tensor"}
    # The wrapper's options are named after their providers, and cgroups have a controller named cpu.
    exempt = {"convert/options.py", "runtime/cpu.py"}
    # `image` and `labels` are theirs.
    tasks_with_keys = {
        "own_images.py": {"image-classification", "image-embedding", "image-segmentation", "object-detection"}
    }
    for file in [*SOURCE.rglob("*.py"), *SOURCE.rglob("*.js"), *(SOURCE.parents[1] / "loadtests").glob("*.py")]:
        named = {task for task in tasks if "-" in task and f'"{task}"' in file.read_text()}
        assert named <= tasks_with_keys.get(file.name, {file.stem.replace("_", "-")}), file
        if file.suffix == ".py" and "/".join(file.parts[-2:]) not in exempt:
            assert not set(compared_or_listed_strings(file)) & set(PROVIDERS), file


def test_the_private_parts_of_onnx_runtime_are_where_runtime_ort_py_expects_them():
    value = onnxruntime().OrtValue.ortvalue_from_numpy(np.ones(2, np.float32))
    assert hasattr(dlpack_object(value), "__dlpack__")


@on_openvinos_wheel
def test_the_private_device_list_is_where_runtime_ort_py_expects_it():
    assert "CPU" in openvino_device_ids()


def test_the_internals_of_uvicorn_are_where_web_uvicorn_internals_py_expects_them():
    """Each attribute that our subclasses read or override, and do not define, must still be in uvicorn's source."""
    from uvicorn.protocols.http import flow_control, httptools_impl

    def names(*files):
        nodes = [node for file in files for node in ast.walk(ast.parse(Path(file).read_text()))]
        return {getattr(node, "attr", None) or getattr(node, "name", None) for node in nodes} - {None}

    theirs = names(*(each.__file__ for each in (httptools_impl, flow_control, uvicorn.server, uvicorn.config)))
    used = {
        *("app_state", "cycle", "flow", "headers", "parser", "pipeline", "transport", "url", "loop", "shutdown"),
        *("keep_alive", "response_complete", "response_started", "resume_reading", "send_400_response"),
        *("_should_upgrade", "handle_websocket_upgrade", "on_message_begin", "on_headers_complete"),
        *("on_message_complete", "handle_exit", "should_exit", "timeout_lame_duck"),
        *("connections", "scope", "pause_writing", "resume_writing", "on_response_complete", "_start_asgi_task"),
        *("more_body", "disconnected", "write_paused", "default_headers", "on_response", "timeout_keep_alive"),
        *("http_protocol_class", "lifespan_class", "server_state", "startup", "servers", "main_loop"),
    }
    assert used <= names(SOURCE / "web/uvicorn_internals.py")
    assert used - theirs == set(), "uvicorn has moved these; update web/uvicorn_internals.py"
