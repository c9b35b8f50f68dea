"""A `model.py` is served as it builds its model now, and only if it builds the same one each time."""

import json
import textwrap

import pytest
import safetensors.torch
import torch

import ortserve
from ortserve.builder.files_read import is_self_contained
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.loading.load import Purpose
from ortserve.loading.loader import Loader
from tests.support import saved, tiny
from tests.support.in_process import NoChildren, built_here
from tests.support.server import serving, wait_until
from tests.support.zoo import ROOT

pytestmark = pytest.mark.usefixtures("own_cache")

CONFIG = "source: model.py:build\ninputs: {x: {shape: [1]}}\n"


def write(folder, build, top="", config=CONFIG):
    """A model that multiplies by the value of the expression `build`."""
    code = f"""
        import os, random, time, safetensors, safetensors.torch, torch
        {top}
        class Scale(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.factor = {build}
            def forward(self, x):
                return x * self.factor
        build = Scale
    """
    return tiny.write_model(folder, config, model=code)


def served(folder, provider="torch"):
    with ortserve.load(folder, provider=provider) as model:
        return model.predict([[1]])[0][0], model.version


def save_factor(file, factor):
    file.parent.mkdir(exist_ok=True)
    safetensors.torch.save_file({"k": torch.tensor([float(factor)])}, file)


READERS = {
    "load_file": "safetensors.torch.load_file(FILE)['k']",
    "safe_open": "safetensors.safe_open(FILE, 'pt').get_tensor('k').clone()",
    "other native code": "torch.from_file(FILE, size=os.stat(FILE).st_size // 4)[-1:].clone()",
    "a plain number": "torch.from_file(FILE, size=os.stat(FILE).st_size // 4)[-1].item()",
}


@pytest.mark.parametrize("reader", READERS)
def test_weights_outside_the_folder_are_read_again(tmp_path, reader):
    save_factor(file := tmp_path / "elsewhere/w.safetensors", 2)
    folder = write(tmp_path / "m", READERS[reader], f"FILE = {str(file)!r}")
    first = served(folder)
    assert served(folder) == first
    save_factor(file, 3)
    second = served(folder)
    assert (first[0], second[0]) == (2, 3)
    assert first[1] != second[1]


def test_a_build_converts_again_exactly_if_the_model_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE_DIR", str(cache := tmp_path / "cache"))
    folder = write(tmp_path / "m", "float(os.environ['FACTOR'])")
    monkeypatch.setenv("FACTOR", "2")
    first, _ = built_here(folder, cache)
    again, was_converted = built_here(folder, cache)
    assert (again.manifest.version, was_converted) == (first.manifest.version, False)
    monkeypatch.setenv("FACTOR", "3")
    second, was_converted = built_here(folder, cache)
    assert was_converted
    assert served(folder, "cpu") == (3, second.manifest.version)
    assert second.manifest.version != first.manifest.version


def test_a_change_that_only_the_answers_show_makes_a_new_id(tmp_path, monkeypatch):
    code = """
        import os, torch
        class build(torch.nn.Module):
            def forward(self, x):
                return x * float(os.environ["FACTOR"])
    """
    folder, seen = tiny.write_model(tmp_path / "m", CONFIG, model=code), []
    for factor in (2, 3, 3, 2):
        monkeypatch.setenv("FACTOR", str(factor))
        seen.append(served(folder))
    assert [factor for factor, _ in seen] == [2, 3, 3, 2]
    assert len(set(seen)) == len({version for _, version in seen}) == 2


def test_an_id_depends_on_neither_the_cache_nor_the_time_of_loading(tmp_path, monkeypatch):
    folder = write(tmp_path / "m", "2; self.loaded_at = time.time()")
    first = served(folder)
    monkeypatch.setenv("ORTSERVE_CACHE_DIR", str(tmp_path / "another"))
    assert served(folder) == first


@pytest.mark.parametrize(
    ("build", "top", "cause"),
    [
        ("torch.nn.Parameter(torch.rand(1))", "", "returns random weights: factor differs"),
        ("torch.rand(1)", "", "returns random weights: factor differs"),
        ("K", "K = torch.rand(1)", "returns random weights"),
        ("random.random()", "", "random settings"),
    ],
)
def test_a_model_that_differs_each_time_is_refused(tmp_path, build, top, cause):
    assert cause in saved.refusal(write(tmp_path / "m", build, top))


def test_a_random_tensor_that_the_weights_lack_is_refused(tmp_path):
    folder = write(tmp_path / "m", "torch.rand(1)", config=CONFIG + "weights: w.pt")
    torch.save({}, folder / "w.pt")
    assert "It is not in w.pt" in saved.refusal(folder)


def test_seeded_weights_are_served(tmp_path):
    folder = write(tmp_path / "m", "torch.rand(1)", "torch.manual_seed(7)")
    assert served(folder)[0] == pytest.approx(torch.rand(1, generator=torch.Generator().manual_seed(7)).item())


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ((ROOT / "models/digits/model.py").read_text(), True),
        ("import torchvision\nfrom . import helper\nnet = torchvision.models.resnet18().eval()", True),
        ("import torch\nnet = torch.jit.load('net.pt')", False),
        ("from torch import from_file as f", False),
        ("from os import environ", False),
        ("import h5py", False),
        ("__import__('os')", False),
    ],
)
def test_only_code_that_reads_nothing_is_trusted_without_running_it(tmp_path, code, expected):
    (file := tmp_path / "model.py").write_text(textwrap.dedent(code))
    assert is_self_contained([file]) == expected


def test_a_bundle_from_before_the_present_checks_is_built_again(tmp_path, cache):
    bundle, _ = built_here(file := tiny.save_scaler(tmp_path / "m.onnx", 11), cache)
    manifest = bundle.folder / "bundle.json"
    manifest.write_text(
        json.dumps({key: x for key, x in json.loads(manifest.read_text()).items() if key != "build_rules"})
    )
    again, was_converted = built_here(file, cache)
    assert (again.manifest.version, was_converted) == (bundle.manifest.version, True)


def test_a_failed_device_is_not_reopened_on_edited_files(tmp_path, cache):
    loader = Loader(Settings(cache_dir=cache, provider="torch"), children=NoChildren)
    (entry,) = Selection([str(tiny.write_scaling_module(tmp_path / "m", CONFIG, 2))]).entries()
    (old := loader.load(loader.prepare(entry))).pipeline.close()
    tiny.write_scaling_module(tmp_path / "m", CONFIG, 2.00001)
    with pytest.raises(ortserve.OrtserveError, match="they have been edited since"):
        loader.load(loader.prepare(entry, Purpose.REOPEN, replaces=old, must_be=old.built))


@pytest.mark.slow
def test_a_watching_server_follows_a_checkpoint_outside_the_folder(tmp_path, cache):
    save_factor(file := tmp_path / "elsewhere/w.safetensors", 2)
    folder = write(tmp_path / "m", READERS["load_file"], f"FILE = {str(file)!r}")
    with serving(folder, "--watch", "--provider", "cpu", cache=cache) as server:
        assert server.predict("m", [[1]]) == [[2]]
        save_factor(file, 3)
        wait_until(lambda: server.predict("m", [[1]]) == [[3]], 120)
