import io
import json
import os
import re
import shutil
import subprocess
import zipfile

import psutil
import pytest
import torch

from tests.support import tiny
from tests.support.in_process import built_here, fill_cache
from tests.support.server import COMMAND, environment, ortserve, serving, wait_until
from tests.support.zoo import ROOT


def built_version(folder, cache):
    result = ortserve("build", folder, cache=cache)
    assert result.returncode == 0, result.stderr
    return re.search(r"version (\w+)", result.stdout)[1], "converting" in result.stderr


def version_built_here(folder, cache):
    bundle, was_converted = built_here(folder, cache)
    return bundle.manifest.version, was_converted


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


@pytest.mark.slow
def test_a_moved_model_keeps_its_bundle_and_serving_settings_do_not_touch_it(server, cache, tmp_path):
    folder = shutil.copytree(ROOT / "models/digits", tmp_path / "elsewhere")
    with (folder / "model.yaml").open("a") as config:
        config.write("batching: {max_size: 3}\n")
    assert built_version(folder, cache) == (server.status("digits")["version"], False)


def test_a_changed_model_file_makes_a_new_bundle(cache, tmp_path):
    versions = {version_built_here(tiny.save_scaler(tmp_path / "m.onnx", factor), cache)[0] for factor in (5, 6, 5)}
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
@pytest.mark.slow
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


@pytest.mark.slow
def test_files_that_model_py_reads_are_part_of_its_bundle(cache, tmp_path):
    folder = tiny.write_model(
        tmp_path / "shift",
        "source: model.py:build\nprovider: cpu\ninputs: {x: {shape: [1]}}",
        helper="OFFSET = 1",
        model="""
        import pathlib, torch

        class Shift(torch.nn.Module):
            factor = int(pathlib.Path(__file__).with_name("factor.txt").read_text())

            def forward(self, x):
                import helper
                return x * self.factor + helper.OFFSET

        build = Shift
        """,
    )
    (folder / "factor.txt").write_text("2")
    first, _ = version_built_here(folder, cache)
    (folder / "notes.txt").write_text("not read by the model")
    assert version_built_here(folder, cache) == (first, False)
    (folder / "factor.txt").write_text("3")
    second, _ = version_built_here(folder, cache)
    (folder / "helper.py").write_text("OFFSET = 7")
    with serving(folder, cache=cache) as changed:
        assert changed.predict("shift", [[10]]) == [[37]]
        assert len({first, second, changed.status("shift")["version"]}) == 3


@pytest.mark.slow
def test_a_damaged_bundle_is_rebuilt(tmp_path):
    model = tiny.save_scaler(tmp_path / "m.onnx")
    version, _ = built_version(model, tmp_path / "cache")
    (tmp_path / "cache/bundles" / version / "model.onnx").write_bytes(b"cut")
    assert built_version(model, tmp_path / "cache") == (version, True)
    graph = tmp_path / "cache/bundles" / version / "model.onnx"
    graph.write_bytes(bytes(graph.stat().st_size))
    with serving(model, "--provider", "cpu", cache=tmp_path / "cache") as fixed:
        assert fixed.predict("m", [[1, 2, 3]]) == [[2, 4, 6]]


@pytest.mark.openvino
@pytest.mark.slow
def test_timings_that_a_shutdown_cut_short_are_not_remembered(tmp_path):
    with serving(tiny.save_scaler(tmp_path / "m.onnx"), cache=tmp_path / "cache", wait=False) as stopped:
        stopped.wait_for_log("timing OpenVINO")
    assert not list(tmp_path.glob("cache/plans/*"))


@pytest.mark.slow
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
    assert (result.returncode, "model.onnx has changed" in result.stderr) == (1, True)
    manifest = graph.with_name("bundle.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sha256": {}}))
    result = ortserve("serve", tmp_path / "out", "--port", "0", cache=tmp_path / "two")
    assert (result.returncode, "the model differs from" in result.stderr) == (1, True)


@pytest.mark.slow
def test_after_kill_9_in_a_conversion_two_servers_share_one_rebuild(tmp_path):
    model, cache = tmp_path / "m.onnx", tmp_path / "cache"
    tiny.save_heavy_scaler(model, 2)
    with serving(model, cache=cache, wait=False) as killed:
        killed.wait_for_log("loading the model")
        (child,) = psutil.Process(killed.process.pid).children()
        child.suspend()
        killed.process.kill()
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert re.findall("(?m)^ +(unfinished|bundle) ", ortserve("cache", "list", cache=cache).stdout) == ["unfinished"]
    both = [serving(model, "--provider", "cpu", cache=cache, wait=False) for _ in range(2)]
    with both[0] as first, both[1] as second:
        for each in (first, second):
            each.wait_for_log("Runs on")
            assert each.predict("m", [[1, 2, 3]]) == [[2, 4, 6]]
        assert (first.log + second.log).count("converting") == 1


def test_a_full_disk_is_explained_and_leaves_nothing_half_written(tmp_path):
    model, cache = tmp_path / "m.onnx", tmp_path / "cache"
    tiny.save_heavy_scaler(model, 2)
    limited = ["sh", "-c", 'ulimit -f 2000 && exec "$@"', "sh", *COMMAND, "build", model]
    result = subprocess.run(limited, env=environment(cache), capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "ORTSERVE_CACHE_DIR" in result.stderr
    assert ortserve("cache", "list", cache=cache).stdout.startswith("0.0 MB")


@pytest.mark.slow
def test_a_spoilt_variant_is_made_again_and_pruning_spares_what_is_in_use(tmp_path):
    used, cache = tiny.save_scaler(tmp_path / "used.onnx"), tmp_path / "cache"
    fill_cache(tiny.save_scaler(tmp_path / "forgotten.onnx", 3), cache=cache, provider="cpu")
    fill_cache(used, cache=cache, provider="cpu")
    for graph in cache.glob("variants/*/model.onnx"):
        graph.write_bytes(graph.read_bytes().replace(b"Mul", b"Add"))
    for entry in cache.glob("*/*"):
        os.utime(entry, (0, 0))
    with serving(used, "--provider", "cpu", cache=cache) as running:
        removed, kept = (ortserve("cache", command, cache=cache).stdout for command in ("prune", "list"))
        assert [re.findall(r"\w+\.onnx", each) for each in (removed, kept)] == [
            ["forgotten.onnx"] * 2,
            ["used.onnx"] * 2,
        ]
        ortserve("cache", "prune", "--days", "0", cache=cache)
        assert not list(cache.glob("bundles/*"))
        assert running.predict("used", [[1, 2, 3]]) == [[2, 4, 6]]


@pytest.mark.slow
def test_a_pt2_that_holds_a_pickled_object_is_not_unpickled(zoo, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    torch.save(Marker(), pickled := io.BytesIO())
    with zipfile.ZipFile(zoo / "fixed.pt2") as source, zipfile.ZipFile(tmp_path / "m.pt2", "w") as changed:
        for name in source.namelist():
            changed.writestr(name, pickled.getvalue() if "sample_inputs" in name else source.read(name))
    assert ortserve("build", tmp_path / "m.pt2", cache=tmp_path / "cache").returncode == 1
    assert not (tmp_path / "unpickled").exists()
