import re
import shutil

import psutil
import pytest

from tests.support import tiny
from tests.support.server import ortserve, serving
from tests.support.zoo import ROOT


def built_version(folder, cache):
    result = ortserve("build", folder, cache=cache)
    assert result.returncode == 0, result.stderr
    return re.search(r"version (\w+)", result.stdout)[1], "converting" in result.stderr


def test_a_second_start_converts_and_times_nothing_and_cannot_import_torch(server, zoo, cache, tmp_path):
    for name in ("torch", "transformers", "huggingface_hub"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    chosen = ["--model", "bert,embedder,resnet", "--model", "digits"]
    with serving(zoo, *chosen, cache=cache, env={"PYTHONPATH": str(tmp_path)}) as warm:
        assert warm.post("bert", "good").json() == server.post("bert", "good").json()
        assert warm.status("digits")["tuning"] == server.status("digits")["tuning"]
        assert len(warm.http.get("/models").json()["models"]) == 4
        assert not re.search("converting|timing", warm.log)
    assert not any("libtorch" in region.path for region in psutil.Process(server.process.pid).memory_maps())


def test_a_moved_model_keeps_its_bundle_and_serving_settings_do_not_touch_it(server, cache, tmp_path):
    folder = shutil.copytree(ROOT / "models/digits", tmp_path / "elsewhere")
    with (folder / "model.yaml").open("a") as config:
        config.write("batching: {max_size: 3}\n")
    assert built_version(folder, cache) == (server.status("digits")["version"], False)


def test_a_changed_model_file_makes_a_new_bundle(cache, tmp_path):
    versions = {built_version(tiny.save_scaler(tmp_path / "m.onnx", factor), cache)[0] for factor in (5, 6, 5)}
    assert len(versions) == 2


@pytest.mark.parametrize(
    ("model", "file"),
    [
        ("bert", "model.safetensors"),
        ("bert", "config.json"),
        ("embedder", "1_Pooling/config.json"),
        ("sequence", "weights.pt"),
        ("sequence", "model.py"),
    ],
)
def test_any_changed_file_is_converted_again(server, zoo, cache, tmp_path, model, file):
    folder = shutil.copytree(zoo / model, tmp_path / model)
    with (folder / file).open("ab") as stream:
        stream.write(b" ")
    with serving(folder, cache=cache, wait=False) as changed:
        assert changed.wait_for_log("loading the model|checking on")[0] == "loading the model"
        assert changed.http.get("/health/live").status_code == 200
        assert changed.http.get("/health/ready").status_code == 503
        assert changed.post(model, "a").status_code == 503
        children = psutil.Process(changed.process.pid).children()
    assert changed.process.returncode == 0
    assert children
    assert not any(child.is_running() for child in children)


def test_files_that_model_py_reads_are_part_of_its_bundle(cache, tmp_path):
    folder = tiny.write_model(
        tmp_path / "shift",
        "source: model.py:build\nprovider: cpu\ninputs: {x: {shape: [1]}}",
        helper="OFFSET = 1",
        model="""
        import pathlib, torch, helper

        class Shift(torch.nn.Module):
            factor = int(pathlib.Path(__file__).with_name("factor.txt").read_text())

            def forward(self, x):
                return x * self.factor + helper.OFFSET

        build = Shift
        """,
    )
    (folder / "factor.txt").write_text("2")
    first, _ = built_version(folder, cache)
    (folder / "notes.txt").write_text("not read by the model")
    assert built_version(folder, cache) == (first, False)
    (folder / "factor.txt").write_text("3")
    second, _ = built_version(folder, cache)
    (folder / "helper.py").write_text("OFFSET = 7")
    with serving(folder, cache=cache) as changed:
        assert changed.predict("shift", [[10]]) == [[37]]
        assert len({first, second, changed.status("shift")["version"]}) == 3


def test_a_damaged_bundle_is_rebuilt(tmp_path):
    model = tiny.save_scaler(tmp_path / "m.onnx")
    version, _ = built_version(model, tmp_path / "cache")
    (tmp_path / "cache/bundles" / version / "model.onnx").write_bytes(b"cut")
    assert built_version(model, tmp_path / "cache") == (version, True)


def test_build_out_is_served_without_its_source_and_checked_against_its_probes(tmp_path):
    tiny.save_scaler(tmp_path / "source/m.onnx")
    tiny.write_model(tmp_path / "source", "source: m.onnx\nprovider: cpu\nbatching: {max_size: 2}")
    assert ortserve("build", tmp_path / "source", "--out", tmp_path / "out", cache=tmp_path / "one").returncode == 0
    shutil.rmtree(tmp_path / "source")
    with serving(tmp_path / "out", cache=tmp_path / "two") as built:
        assert built.predict("source", [[1, 2, 3]]) == [[2, 4, 6]]
        assert built.status("source")["batching"]["max_size"] == 2

    graph = tmp_path / "out/source/model.onnx"
    graph.write_bytes(graph.read_bytes().replace(b"Mul", b"Add"))
    result = ortserve("serve", tmp_path / "out", "--port", "0", cache=tmp_path / "two")
    assert result.returncode == 1
    assert "the model differs from" in result.stderr
