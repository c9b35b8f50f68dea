"""Checkpoints as training saves them, and TorchScript files."""

import argparse

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import ortserve
from ortserve.builder.sources.weights import load_weights
from ortserve.errors import SourceError
from tests.support import tiny
from tests.support.saved import refusal
from tests.support.service import service_for

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.filterwarnings("ignore:`torch.jit")]

CODE = "from torch import nn\nbuild = lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))"
ROWS = [[1.0, -2, 3], [-4.0, 0.5, -1]]


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()


def state(seed=1, prefix=""):
    return {prefix + key: value for key, value in network(seed).state_dict().items()}


def loaded(tmp_path, saved, key=None):
    torch.save(saved, tmp_path / "last.ckpt")
    note = load_weights(model := network(0), tmp_path / "last.ckpt", key)
    return model.state_dict(), note


def lightning():
    optimizer = torch.optim.Adam(network(1).parameters()).state_dict()
    weights = state(prefix="net.") | {"loss.weight": torch.ones(2)}
    return {"epoch": 3, "state_dict": weights, "optimizer_states": [optimizer], "hyper_parameters": {"lr": 0.1}}


@pytest.mark.parametrize(
    ("saved", "key", "name"),
    [
        (lightning, None, "state_dict.net"),
        (lambda: {"model": state(), "epoch": 9}, None, "model"),
        (lambda: {"net": state() | state(2, "ema.")}, "net", "net"),
        (lambda: state(prefix="module."), None, "module"),
        (lambda: {"model": state(prefix="module._orig_mod.")}, None, "model.module"),
        (lambda: {"model": state(), "best": state()}, None, "model"),
        (lambda: {"model": state(2), "ema": state(prefix="module.") | {"n": torch.ones(())}}, "ema", "ema.module"),
        (lambda: {"state_dict": state(2, "model.") | state(1, "ema.")}, "ema", "state_dict.ema"),
        (lambda: {"model": state(), "model_ema": state(2), "teacher": {"0.weight": torch.ones(9)}}, "model", "model"),
    ],
)
def test_the_state_dict_that_fits_is_loaded_and_named(tmp_path, saved, key, name):
    weights, note = loaded(tmp_path, saved(), key)
    torch.testing.assert_close(dict(weights), state(), rtol=0, atol=0)
    assert repr(name) in note


@pytest.mark.parametrize(
    ("saved", "key", "cause"),
    [
        (lambda: {"model": state(), "ema": state(2)}, None, "'model', 'ema'. Choose one .* `weights_key: ema`"),
        (lambda: {"net": state() | state(2, "ema.")}, None, "fit the model: 'net', 'net.ema'"),
        (lambda: {"model": state()}, "ema", "no state dict 'ema'; it has 'model'"),
        (lambda: {"model": state() | {"2.bias": torch.ones(3)}}, None, "size mismatch for 2.bias"),
        (lambda: {"model": state() | {"3.bias": torch.ones(3)}}, None, "no place for '3.bias'"),
        (lambda: {"model": dict(list(state().items())[:-1])}, None, "lacks '2.bias'"),
        (lambda: {"epoch": 1}, None, "such as '0.weight'; it holds ..epoch"),
        (lambda: {"model": state(), "args": argparse.Namespace()}, None, "argparse.Namespace.*never loaded"),
    ],
)
def test_nothing_is_guessed_or_unpickled(tmp_path, saved, key, cause):
    with pytest.raises(SourceError, match=cause):
        loaded(tmp_path, saved(), key)


def test_a_tied_weight_may_be_saved_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(nn.DataParallel(trained := tied()), tmp_path / "w.safetensors")
    load_weights(model := tied(), tmp_path / "w.safetensors", None)
    assert torch.equal(model[0].weight, trained[0].weight)


def test_each_weights_key_is_another_version_with_that_models_answers(tmp_path):
    torch.save({"model": state(1), "ema": state(2)}, tmp_path / "last.ckpt")
    tiny.write_model(tmp_path, "source: model.py\nweights: last.ckpt\ninputs: {x: {shape: [3]}}", model=CODE)
    versions = set()
    for seed, key in ((1, "model"), (2, "ema")):
        with ortserve.load(tmp_path, weights_key=key, provider="cpu") as model:
            served = model._runner.version
            assert served.execution.nodes["cpu"]
            assert served.notes[0] == f"its weights are the state dict {key!r} of last.ckpt"
            np.testing.assert_allclose(model.predict(ROWS), network(seed)(torch.tensor(ROWS)).detach(), atol=1e-5)
            versions.add(model.version)
    assert len(versions) == 2


class Branching(nn.Module):
    def forward(self, x: torch.Tensor, gain: torch.Tensor):
        if x.sum() > 100:
            return x * 0, gain
        return x * gain, gain + 1


class Unconvertible(nn.Module):
    def forward(self, x: torch.Tensor):
        return torch.special.zeta(x.abs() + 2, 1.0)


def test_a_traced_file_needs_no_config(tmp_path):
    torch.jit.trace(network(1), torch.ones(1, 3)).save(tmp_path / "m.pt")
    with ortserve.load(tmp_path / "m.pt", provider="cpu") as model:
        assert model._runner.version.execution.nodes["cpu"]
        np.testing.assert_allclose(model.predict(ROWS), network(1)(torch.tensor(ROWS)).detach(), atol=1e-5)


def test_a_script_that_does_not_convert_runs_on_torch_unless_another_provider_is_named(tmp_path):
    torch.jit.script(Unconvertible()).save(file := tmp_path / "m.pt")
    assert "`inputs: {x: {dtype: float32, shape: [64]}}`" in refusal(file)
    inputs = {"x": {"shape": [3]}}
    assert "`provider: torch` serves this model" in refusal(file, inputs=inputs, provider="cpu")
    with ortserve.load(file, inputs=inputs) as model:
        served = model._runner.version
        assert (served.execution.provider, "zeta" in served.warnings[0]) == ("torch", True)
        np.testing.assert_allclose(model.predict(ROWS), Unconvertible()(torch.tensor(ROWS)), rtol=1e-6)


@pytest.mark.anyio
@pytest.mark.parametrize(("most", "dims"), [(8, "3"), (0, "-1, 3")])
async def test_a_script_in_a_triton_repository_keeps_its_names_and_its_branches(tmp_path, cache, most, dims):
    (tmp_path / "m/1").mkdir(parents=True)
    torch.jit.script(Branching()).save(tmp_path / "m/1/model.pt")
    (tmp_path / "m/config.pbtxt").write_text(
        f"""platform: "pytorch_libtorch" max_batch_size: {most}
        input [{{name: "INPUT__1" data_type: TYPE_INT64 dims: [{dims}]}},
               {{name: "INPUT__0" data_type: TYPE_FP32 dims: [{dims}]}}]
        output [{{name: "OUTPUT__1" data_type: TYPE_INT64 dims: [{dims}]}},
                {{name: "OUTPUT__0" data_type: TYPE_FP32 dims: [{dims}]}}]"""
    )
    async with service_for(tmp_path, cache) as service:
        assert service.model.main.execution.nodes["cpu"], service.model.error
        for x, expected in (([1, 2, 3], [[2, 4, 6], [3, 3, 3]]), ([99, 2, 3], [[0, 0, 0], [2, 2, 2]])):
            tensors = [("INPUT__0", "FP32", x), ("INPUT__1", "INT64", [2, 2, 2])]
            inputs = [{"name": name, "datatype": kind, "shape": [1, 3], "data": data} for name, kind, data in tensors]
            outputs = (await service.http.post("/v2/models/m/infer", json={"inputs": inputs})).json()["outputs"]
            assert {each["name"]: each["data"] for each in outputs} == dict(
                zip(("OUTPUT__0", "OUTPUT__1"), expected, strict=True)
            )
