import re
import shutil

import pytest

from tests.support import tiny
from tests.support.server import error_of, ortserve, raw_post, serving, wait_until
from tests.support.zoo import MISBEHAVING

BOX = {"width": 1, "height": 2, "depth": 3}


def test_a_models_own_json_is_batched_like_any_other(server):
    before = server.metric("ortserve_batch_size_count", model="hooked")
    predictions = server.predict("hooked", [BOX | {"name": name, "depth": name} for name in range(50)])
    assert predictions == [{"name": name, "girth": 6 + 2 * name, "ratio": 0.5} for name in range(50)]
    assert server.metric("ortserve_batch_size_count", model="hooked") - before < 50
    assert server.predict("hooked", BOX) == [{"name": None, "girth": 12, "ratio": 0.5}]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"width": 1}, "KeyError: 'height'"),
        (BOX | {"depth": "3"}, "must hold float32"),
        (BOX | {"height": 0}, "infinity"),
    ],
)
def test_a_hook_that_fails_names_the_input(server, value, cause):
    message = error_of(server.post("hooked", [BOX, value]), 422)
    assert message.startswith("inputs[1]: ")
    assert cause in message


@pytest.mark.slow
def test_hooks_travel_in_the_bundle_and_an_edit_makes_a_new_one(tmp_path, cache):
    folder = tiny.save_scaler(tmp_path / "m/model.onnx").parent
    for name in ("min", "max"):
        tiny.write_model(folder, "source: model.onnx\nprovider: cpu", hooks=f"def decode(row): return {name}(row)")
        assert ortserve("build", folder, "--out", tmp_path / "built" / name, cache=cache).returncode == 0
    shutil.rmtree(folder)
    for name, expected in (("min", 2), ("max", 6)):
        with serving(tmp_path / "built" / name, prepared=True, cache=cache) as server:
            assert server.predict("m", [[1, 2, 3]]) == [expected]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import model", "not part of the bundle"),
        ("x = 1", "must define"),
        ("EXAMPLE = [1, 2, 3]\ndef decode(row): return row.nothing()", "decode fails on EXAMPLE: AttributeError"),
    ],
)
def test_hooks_that_could_not_serve_are_refused(tmp_path, cache, code, cause):
    folder = tiny.save_scaler(tmp_path / "m/model.onnx").parent
    result = ortserve("build", tiny.write_model(folder, "source: model.onnx", hooks=code, model=""), cache=cache)
    assert result.returncode == 1
    assert cause in result.stderr


def test_decode_with_a_default_a_dataclass_and_an_exhausted_iterator(tmp_path, cache):
    code = """
from dataclasses import dataclass
@dataclass
class First:
    root: float
def decode(row, over=2):
    return First((next(each for each in row if abs(each) > over)) ** 0.5)
"""
    folder = tiny.write_model(tiny.save_scaler(tmp_path / "m/model.onnx").parent, "source: model.onnx", hooks=code)
    with serving(folder, "--provider", "cpu", prepared=True, cache=cache) as server:
        assert server.predict("m", [[1, 2, 8]]) == [{"root": 2}]
        assert "NaN" in error_of(server.post("m", [[-2, 0, 0]]), 422)
        assert server.post("m", [[0, 0, 0]]).status_code == 500


@pytest.fixture
def misbehaving(tmp_path):
    return tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx", hooks=MISBEHAVING)


@pytest.mark.slow
def test_hooks_that_hang_leave_the_model_answering_fail_health_and_do_not_block_the_exit(misbehaving, cache):
    env = {"ORTSERVE_STUCK_SECONDS": "0.5", "ORTSERVE_PROVIDER": "cpu"}
    with serving(misbehaving, prepared=True, cache=cache, env=env) as server:
        for _ in range(8):
            error_of(server.post("m", "hang", timeout_ms=50), 504)
        assert server.predict("m", [[1, 1, 1]]) == ["two"]
        wait_until(lambda: server.http.get("/health/live").status_code == 503)
    assert server.process.returncode == 0


@pytest.mark.parametrize("level", ["info", "debug"])
def test_a_500_logs_its_causes_and_a_native_crash_logs_where_it_was(misbehaving, cache, level):
    env = {"ORTSERVE_LOG_LEVEL": level, "ORTSERVE_PROVIDER": "cpu", "ORTSERVE_WORKERS": "1"}
    with serving(misbehaving, prepared=True, cache=cache, env=env) as server:
        assert "no name" not in error_of(server.post("m", [[617, 1, 1]]), 500)
        assert ("KeyError" in server.log, "no name for 1234" in server.log) == (True, level == "debug")
        with server.send(raw_post("m", "crash")):
            server.process.wait(30)
        assert re.search(r'Fatal Python error(?s:.*)"hooks.py", line \d+ in encode', server.log)
