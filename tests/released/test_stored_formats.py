"""What users have on disk must keep loading, and keep its answers.
Commit 9dcfbb6 made the bundle `clip`, which is of format 2, and its answers. Commit fd4ca56 made the rest.
Never regenerate them: if a test here fails, fix the code."""

import json

import pytest
import torch

from ort_moe.grids import DistributionGrid
from ort_moe.layers import TransformerMoEEncoderLayer
from ort_moe.utils import load_checkpoint, merge_checkpoint
from ortserve.config.model import read_model_config
from ortserve.training import Trainer
from tests.released.conftest import FIXTURES

ANSWERS = json.loads((FIXTURES / "answers.json").read_bytes())


def assert_holds(found, recorded, place="answer"):
    """Equal, but for rounding and for keys that were added later."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in found, place
            assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), place
        for index, value in enumerate(recorded):
            assert_holds(found[index], value, f"{place}[{index}]")
    else:
        assert found == (pytest.approx(recorded, abs=1e-4) if isinstance(recorded, float) else recorded), place


@pytest.mark.parametrize("path", ANSWERS["http"])
def test_bundles(released, path):
    recorded = ANSWERS["http"][path]
    response = released.http.post(path, json=recorded["request"])
    assert response.status_code == 200, response.text
    assert_holds(response.json(), recorded["answer"])


@pytest.mark.parametrize("recorded", json.loads((FIXTURES / "clip_answers.json").read_bytes()))
def test_a_bundle_with_several_graphs(released, recorded):
    assert_holds(released.http.post("/predict/clip", json=recorded["request"]).json(), recorded["answer"])


def test_a_bundle_that_kept_only_its_default_prompt_refuses_input_type(released):
    response = released.post("embedder", "a", input_type="query")
    assert response.status_code == 422
    assert "build it again" in response.text


def test_a_model_yaml_with_every_key():
    assert_holds(
        read_model_config(FIXTURES / "every_key/model.yaml").model_dump(mode="json"),
        {
            "format": 1,
            "source": "model.py:build",
            "task": "tensor",
            "revision": "0123e45",
            "trust_remote_code": True,
            "default": True,
            "optional": True,
            "provider": "openvino",
            "backend": "NPU",
            "precision": "fp16",
            "fallbacks": [
                {"provider": "openvino", "backend": "GPU.1", "precision": "auto"},
                {"provider": "cuda", "backend": "GPU", "precision": "int8"},
                {"provider": "cpu", "backend": "CPU", "precision": "fp32"},
            ],
            "accuracy": {"same_label": 0.95, "cosine": 0.98},
            "samples": "samples.jsonl",
            "batching": {"max_size": 8, "max_wait_ms": 2.5},
            "buckets": {"batch": [1, 8], "length": [4, 16]},
            "tf32": True,
            "weights": "weights.pt",
            "inputs": {"x": {"dtype": "float64", "shape": [-1, 2]}},
        },
    )


@pytest.mark.parametrize("start", ["folder", "checkpoint"])
def test_a_trainer_goes_on_from(start):
    recorded, trainer = ANSWERS["trainer"], Trainer(FIXTURES / "trainer")
    if start == "checkpoint":
        trainer.load(FIXTURES / "trainer_checkpoint.npz")
    losses = [trainer.step(recorded["inputs"], recorded["labels"], 0.05) for _ in range(3)]
    outputs = trainer.predict(recorded["inputs"]).tolist()
    found = {"losses": losses, "outputs": outputs, "steps": trainer.steps, "trainable": trainer.trainable}
    assert_holds(found, recorded[start])


def test_a_moe_checkpoint_of_two_ranks():
    recorded, folder = ANSWERS["moe"], FIXTURES / "moe_checkpoint"
    layers = [TransformerMoEEncoderLayer(4, 2, 8, nexperts=4, options={"merged_experts": on}) for on in (True, False)]
    model = torch.nn.Sequential(*layers).eval()
    load_checkpoint(model, DistributionGrid(), folder)
    assert_holds(model(torch.tensor(recorded["inputs"])).tolist(), recorded["outputs"])
    assert sorted(merge_checkpoint(folder)) == recorded["keys"]
