import os
import re
import signal
import socket
import subprocess

import pytest
from typer.testing import CliRunner

from ortserve.batching.queue import Limits
from ortserve.cli import app
from ortserve.runtime.providers.base import Target
from ortserve.tuning.plan import Candidate, Setup
from ortserve.tuning.tuner import choose
from tests.support import tiny
from tests.support.devices import is_present
from tests.support.in_process import fill_cache
from tests.support.server import COMMAND, environment, ortserve, serving, wait_until
from tests.support.zoo import ROOT


def refusal(*arguments, cache, **options):
    result = ortserve(*arguments, cache=cache, **options)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "provider", "backend"),
    [("--backend GPU", "openvino", "GPU"), ("--backend myriad", "openvino", "NPU"), ("--provider cuda", "cuda", "GPU")],
)
@pytest.mark.slow
def test_a_missing_device_fails_at_load_and_says_what_is_available(tmp_path, cache, flags, provider, backend):
    if is_present(provider, backend):
        pytest.skip("this machine has the device")
    log = refusal("serve", tiny.save_scaler(tmp_path / "m.onnx"), *flags.split(), "--port", "0", cache=cache)
    assert re.search(
        f"(?i){provider} on the {backend} is not available: .*Available here: ONNX Runtime on the CPU", log
    )


@pytest.mark.openvino
def test_a_precision_that_the_device_lacks_fails_at_load(tmp_path, cache):
    flags = ["--backend", "CPU", "--precision", "fp16", "--port", "0"]
    assert "does not run fp16" in refusal("serve", tiny.save_scaler(tmp_path / "m.onnx"), *flags, cache=cache)


@pytest.mark.slow
def test_mistakes_end_the_process_with_one_line(tmp_path, cache):
    assert "./models does not exist" in refusal("serve", cache=cache, cwd=tmp_path)
    assert "--provider" in refusal("serve", "--provider", "tpu", cache=cache)
    (tmp_path / "m.onnx").write_text("not a model")
    assert "is not an ONNX model" in refusal("serve", tmp_path / "m.onnx", "--port", "0", cache=cache)
    assert "ORTSERVE_CACHE_DIR" in refusal("build", tmp_path / "m.onnx", cache=tmp_path / "m.onnx")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal("serve", tmp_path / "m.onnx", "--port", taken.getsockname()[1], cache=cache)


@pytest.mark.slow
def test_a_crash_in_the_converter_is_reported(tmp_path, cache):
    tiny.write_model(tmp_path, "source: model.py:build\ninputs: {x: {shape: [1]}}", model="import os; os.abort()")
    assert "killed by SIGABRT" in refusal("serve", tmp_path, "--port", "0", cache=cache)


@pytest.mark.slow
def test_without_the_hub_the_examples_still_serve_digits(tmp_path):
    fill_cache(ROOT / "models/digits", cache=tmp_path)
    with serving(ROOT / "models", cache=tmp_path, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}) as offline:
        assert offline.http.get("/health/ready").status_code == 200
        assert len(offline.predict("digits", [[0] * 64])[0]) == 10
        assert "the hub cannot supply it" in offline.status("sentiment")["error"]
        offline.wait_for_log(r"curl \S+/predict/digits")


def test_devices_explains_what_is_missing(cache):
    output = ortserve("devices", cache=cache).stdout
    assert re.search(r"cpu +CPU .* works", output)
    assert is_present("openvino", "NPU") or re.search(r"openvino +NPU .* missing: \w+", output)


@pytest.mark.slow
def test_tune_prints_the_candidates_and_the_winner(tmp_path, cache):
    output = ortserve("tune", tiny.save_scaler(tmp_path / "m.onnx"), cache=cache).stdout
    assert "ONNX Runtime on the CPU, FP32" in output
    assert output.count("chosen") == 1


@pytest.mark.parametrize(("large_rate", "winner"), [(105, "cpu"), (130, "openvino")])
def test_a_near_tie_goes_to_the_candidate_that_needs_less_memory(large_rate, winner):
    def candidate(provider, rate, memory):
        setup = Setup(target=Target(provider), streams=1, threads=1, limits=Limits(1, 1))
        return Candidate(target=setup.target, setup=setup, rows_per_second=rate, memory_mb=memory)

    assert choose([candidate("openvino", large_rate, 900), candidate("cpu", 100, 300)]).setup.target.provider == winner


@pytest.mark.parametrize("moment", ["importing", "converting"])
def test_ctrl_c_ends_the_start_quietly(tmp_path, cache, moment):
    mark, file = tmp_path / "mark", tiny.save_scaler(tmp_path / "m/m.onnx")
    # Short sleeps, because Python handles a signal that arrives just before a sleep only after it.
    hang = f"open({str(mark)!r}, 'w')\nimport time\nfor _ in range(1000): time.sleep(0.1)"
    tiny.write_model(file.parent, "source: m.onnx", hooks=hang)
    if moment == "importing":
        (tmp_path / "uvicorn.py").write_text(hang)
    env = environment(cache, {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])})
    command = [*COMMAND, "serve", file.parent, "--port", "0"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            wait_until(mark.exists)
        finally:
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert not re.search("Traceback|failed|KeyboardInterrupt", process.communicate(timeout=30)[1])


@pytest.mark.parametrize("command", ["", "serve", "predict", "build", "tune", "cache prune"])
def test_help_has_an_example_and_no_python_types(command):
    text = CliRunner().invoke(app, [*command.split(), "--help"]).output
    assert re.search(r"Examples?:\s+ortserve ", text)
    assert not re.search(r"<(bool|str|int|float|path|list)", text, re.IGNORECASE)
