"""The example, from training to a served JPEG."""

import io
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import ortserve
from tests.support import tiny
from tests.support.pictures import picture, saved, scores
from tests.support.saved import refusal
from tests.support.server import serving
from tests.support.zoo import ROOT


def photo(colour, seed):
    return saved(Image.blend(picture((120, 77), seed), Image.new("RGB", (120, 77), colour), 0.7), "JPEG")


def test_the_example_trains_a_model_that_answers_as_torchvision_does(tmp_path, cache):
    for colour in ("red", "blue"):
        (tmp_path / "photos" / colour).mkdir(parents=True)
        for seed in range(40):
            (tmp_path / "photos" / colour / f"{seed}.jpg").write_bytes(photo(colour, seed))
    command = [ROOT / "examples/image_classifier/train.py", tmp_path / "photos", out := tmp_path / "colours"]
    subprocess.run([sys.executable, *command, "--from-scratch", "--size", "56", "--epochs", "8"], check=True)
    model = runpy.run_path(out / "model.py")["build"]().eval()
    model.load_state_dict(torch.load(out / "weights.pt"))
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    prepare = transforms.Compose([transforms.Resize(64), transforms.CenterCrop(56), transforms.ToTensor(), normalise])
    with serving(out, "--provider", "cpu", cache=cache) as server:
        assert "it gives 100.0% of 16 labelled samples their label" in server.log
        assert server.status("colours")["verification"]["compared_with"].startswith("torchvision's transforms")
        for file in (photo("red", 99), photo("purple", 98)):
            found = scores(server.http.post("/predict", content=file).json()["predictions"][0])
            expected = model(prepare(Image.open(io.BytesIO(file)))[None])[0].softmax(0).detach()
            np.testing.assert_allclose([found["blue"], found["red"]], expected, atol=1e-4)


DETECTOR = """
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torch import nn

def build():
    backbone = nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    return FasterRCNN(backbone, 3, 64, 96, rpn_anchor_generator=anchors, box_detections_per_img=12)
"""


@pytest.mark.usefixtures("own_cache")
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:RCNN always returns")
@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_detector_finds_what_torchvision_does(tmp_path, is_scripted):
    tiny.write_model(tmp_path, "source: model.py\nweights: last.pt\ntask: object-detection", model=DETECTOR)
    original = runpy.run_path(tmp_path / "model.py")["build"]().eval()
    torch.save({"model": original.state_dict(), "epoch": 1}, tmp_path / "last.pt")
    if is_scripted:
        (original := torch.jit.script(original)).save(tmp_path / "script.pt")
        tiny.write_model(tmp_path, "source: script.pt\ntask: object-detection")
    assert "class 0 is usually the background" in refusal(tmp_path, labels=["cat", "dog"])
    labels = ["background", "cat", "dog"]
    with ortserve.load(tmp_path, labels=labels) as model:
        (found,) = model.predict(saved(image := picture((150, 77))), threshold=0.1)
    result = original([transforms.ToTensor()(image)])
    (expected,) = result[1] if is_scripted else result
    assert [each["label"] for each in found] == [labels[each] for each in expected["labels"]] != []
    np.testing.assert_allclose([each["score"] for each in found], expected["scores"].detach(), atol=1e-5)
    np.testing.assert_allclose([list(each["box"].values()) for each in found], expected["boxes"].detach(), atol=0.51)


@pytest.mark.usefixtures("own_cache")
def test_a_segmenter_of_torchvision_is_compared_with_it(tmp_path):
    code = """
from torchvision.models.segmentation import lraspp_mobilenet_v3_large
build = lambda: lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3)
"""
    image = "image: {resize: [64, 64], mean: [0.5, 0.5, 0.5], std: [0.2, 0.2, 0.2]}"
    tiny.write_model(tmp_path, f"source: model.py\nweights: w.pt\ntask: image-segmentation\n{image}", model=code)
    original = runpy.run_path(tmp_path / "model.py")["build"]()
    for _ in range(150):  # its batch normalisation forgets slowly
        original(torch.randn(2, 3, 32, 32))
    torch.save(original.state_dict(), tmp_path / "w.pt")
    with ortserve.load(tmp_path, provider="cpu") as model:
        assert model._runner.version.execution.nodes["cpu"]
        assert model._runner.version.manifest.compared_with.startswith("torchvision's transforms")
        assert len(model.predict(saved(picture()))[0]) > 1
