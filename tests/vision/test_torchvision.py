"""The example, from training to a served JPEG."""

import io
import runpy
import subprocess
import sys

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from tests.support.pictures import picture, saved, scores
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
