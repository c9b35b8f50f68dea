"""Your own image model, described in model.yaml. tests/vision compares it with torchvision."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import ortserve
from ortserve.config.own_images import USUAL_IMAGE, read_labels
from ortserve.errors import ConfigError
from tests.support import tiny
from tests.support.pictures import saved, scores
from tests.support.saved import refusal
from tests.support.server import error_of, serving

pytestmark = pytest.mark.usefixtures("own_cache")

IMAGE = {"resize": 10, "crop": 8, "mean": [0.5, 0.4, 0.3], "std": [0.5, 0.25, 0.2]}
COLOURS = ["red", "green", "blue"]
PHOTO, NORMALISED = saved(Image.new("RGB", (30, 20), (51, 102, 204))), torch.tensor([-0.6, 0, 2.5])


def colour_model(path, last="Identity"):
    """Its score for each colour is that channel's mean."""
    nodes = f"means = GlobalAveragePool(pixels)  flat = Flatten(means)  y = {last}(flat)"
    return tiny.save_onnx(path, f"g (float[N, 3, 8, 8] pixels) => (float[N, 3] y) {{ {nodes} }}")


@pytest.mark.parametrize("kind", ["onnx", "onnx with a softmax", "pt2", "python"])
def test_each_source_takes_a_photo(tmp_path, kind):
    code = "from torch import nn\nbuild = lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    if kind == "python":
        source = tiny.write_model(tmp_path, "source: model.py", model=code)
    elif kind == "pt2":
        torch.export.save(
            torch.export.export(torch.nn.AvgPool2d(8), (torch.ones(1, 3, 8, 8),)), source := tmp_path / "m.pt2"
        )
    else:
        source = colour_model(tmp_path / "m.onnx", "Softmax" if "softmax" in kind else "Identity")
    with ortserve.load(source, task="image-classification", labels=COLOURS, image=IMAGE, provider="cpu") as model:
        assert model._runner.version.execution.nodes["cpu"]
        expected = dict(zip(COLOURS, NORMALISED.softmax(0).tolist(), strict=True))
        assert scores(model.predict(PHOTO)[0]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("count", "last"), [(1, "Sigmoid"), (2, "Sigmoid"), (1, "Identity")])
def test_scores_get_one_sigmoid_even_if_their_logits_lie_between_0_and_1(tmp_path, count, last):
    code = f"""
from torch import nn
def build():
    nn.init.constant_((layer := nn.Linear(3, {count})).weight, 0.01)
    nn.init.constant_(layer.bias, 0.5)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Sigmoid(), layer, nn.{last}())
"""
    source = tiny.write_model(tmp_path, "source: model.py", model=code)
    with ortserve.load(
        source, task="image-classification", labels=COLOURS[:count], image=IMAGE, provider="cpu"
    ) as model:
        assert model._runner.version.execution.nodes["cpu"]
        expected = (NORMALISED.sigmoid().sum() * 0.01 + 0.5).sigmoid().item()
        assert scores(model.predict(PHOTO)[0]) == pytest.approx(dict.fromkeys(COLOURS[:count], expected), abs=1e-5)


def test_the_same_model_as_an_embedder(tmp_path):
    with ortserve.load(colour_model(tmp_path / "m.onnx"), task="image-embedding", image=IMAGE, provider="cpu") as model:
        np.testing.assert_allclose(model.predict(PHOTO), [NORMALISED], atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"task": "image-classification"}, USUAL_IMAGE),
        ({"labels": COLOURS}, USUAL_IMAGE),
        ({"image": IMAGE}, "needs `task: image-classification`"),
        ({"labels": COLOURS[:2], "image": IMAGE}, "there are 2, but the model gives 3"),
        ({"labels": COLOURS, "image": IMAGE | {"crop": 9}}, "[3, 9, 9], but the model takes float32 [3, 8, 8]"),
        ({"labels": COLOURS, "image": IMAGE | {"mean": [123, 116, 103]}}, "divide them by 255"),
        ({"labels": COLOURS, "image": {"resize": 8, "crop": 8}}, "mean"),
        ({"task": "fill-mask"}, "Hugging Face folder"),
        ({"task": "object-detection"}, "not a YOLO detector with its metadata"),
        ({"task": "image-segmentation", "image": IMAGE}, "remove `crop`"),
    ],
)
def test_nothing_is_guessed(tmp_path, keys, cause):
    assert cause in refusal(colour_model(tmp_path / "m.onnx"), **keys)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "\ufeffcat \r\n\r\nbig dog\r\n"),
        ("labels.JSON", '["cat", "big dog"]'),
        ("index_to_name.json", '{"1": "big dog", "0": "cat"}'),
        ("index_to_name.json", '{"0": ["n01", "cat"], "1": ["n02", "big dog"]}'),
        ("index_to_name.json", '{"object_type_names": ["cat", "big dog"]}'),
    ],
)
def test_label_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_labels(tmp_path / name) == ("cat", "big dog")


def test_a_map_from_label_to_index_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"cat": 0, "dog": 1}')
    with pytest.raises(ConfigError, match="for each index from 0"):
        read_labels(tmp_path / "a.json")


@pytest.fixture
def class_folders(tmp_path):
    """The keys of a model that tells colours apart, with samples of each."""
    for channel, colour in enumerate(COLOURS):
        (folder := tmp_path / "samples" / colour.title()).mkdir(parents=True)
        for shade in range(4):
            Image.new("RGB", (9, 9), tuple(np.roll([200 + shade, 0, 0], channel))).save(folder / f"{shade}.PNG")
    return {
        "source": colour_model(tmp_path / "m.onnx"),
        "image": IMAGE,
        "samples": tmp_path / "samples",
        "provider": "cpu",
    }


def test_class_folders_give_the_models_accuracy(class_folders, cache):
    with ortserve.load(**class_folders, labels=COLOURS) as model:
        (note,) = json.loads((cache / "bundles" / model.version / "bundle.json").read_text())["notes"]
    assert "100.0% of 12 labelled samples" in note


def test_a_wrong_order_of_labels_is_refused_unless_it_is_meant(class_folders):
    keys = class_folders | {"labels": ["blue", "red", "green"]}
    ortserve.load(**keys, accuracy={"allow_chance": True}).close()
    with pytest.raises(ortserve.OrtserveError, match=r"no better than guessing.*allow_chance"):
        ortserve.load(**keys)


@pytest.mark.slow
def test_uploads_reach_hooks_and_a_large_example_has_its_own_route(tmp_path, cache):
    tiny.write_model(tmp_path / "sizes", "source: ../.m.onnx", hooks="def encode(file): return [len(file), file[0], 0]")
    tiny.save_scaler(tmp_path / ".m.onnx")
    tiny.save_onnx(tmp_path / "big.onnx", "g (float[N, 3, 99, 99] x) => (float[N, 3, 1, 1] y) { y = GlobalMaxPool(x) }")
    with serving(tmp_path, "--provider", "cpu", prepared=True, cache=cache) as server:
        for upload in ({"content": b"\x01\0\xff"}, {"files": {"file": b"\x01\0\xff"}}):
            assert server.http.post("/predict/sizes", **upload).json()["predictions"] == [[6, 2, 0]]
        assert "takes JSON" in error_of(server.http.post("/predict/big", content=PHOTO), 415)
        assert len(server.http.get("/models/big").content) < 5000
        assert server.http.post("/predict/big", content=server.http.get("/models/big/example").content).is_success
