import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.wrapping import CPU, assert_runs_like, counting_exports, random, wrap


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(2))
        self.body = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)
        self.scale = 2

    def describe(self):
        return f"scale {self.scale}"

    def forward(self, x):
        return self.body(x) * self.gain * self.scale


def test_attributes_and_methods_reach_the_model():
    model = Model()
    wrapper = wrap(model)
    wrapper.scale = 3
    assert (model.scale, wrapper.describe(), wrapper.body) == (3, "scale 3", model.body)
    assert list(map(id, wrapper.parameters())) == list(map(id, model.parameters()))
    assert wrapper.eval() is wrapper
    assert (model.training, wrapper.training) == (False, False)
    assert wrapper.double().gain.dtype == model.gain.dtype == torch.float64
    with pytest.raises(AttributeError, match="missing"):
        _ = wrapper.missing


def test_a_patched_forward_can_be_restored():
    wrapper = wrap(Model())
    with mock.patch.object(wrapper, "forward", return_value="patched"):
        assert wrapper() == "patched"
    assert "forward" not in vars(wrapper)


def test_state_dict_keys_are_unchanged_also_inside_a_parent():
    plain, model = nn.Sequential(Model(), nn.Tanh()), Model()
    parent = nn.Sequential(wrap(model), nn.Tanh())
    assert list(parent[0].state_dict()) == list(model.state_dict())
    assert list(parent.state_dict()) == list(plain.state_dict())
    parent(random(2, 3))
    parent.load_state_dict(plain.state_dict())
    torch.testing.assert_close(parent(random(2, 3)), plain.eval()(random(2, 3)))
    assert_runs_like(wrap(parent), plain, random(2, 3))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda wrapper: pickle.loads(pickle.dumps(wrapper))])
def test_a_copy_of_a_warm_wrapper_is_independent(duplicate):
    model = Model()
    wrapper = wrap(model, provider_options=CPU)
    before = wrapper(random(2, 3))
    twin = duplicate(wrapper)
    with torch.no_grad():
        next(twin.parameters()).mul_(2)
    torch.testing.assert_close((twin(random(2, 3)), wrapper(random(2, 3))), (before * 2, before))
    assert twin.execution.provider == "cpu"


def test_threads_share_a_cold_wrapper_while_others_use_the_model():
    model = Model().eval()
    wrapper, inputs = wrap(model), [random(2 + seed % 3, 3, seed=seed) for seed in range(32)]
    with counting_exports() as export, ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(wrapper if index % 2 else model, x) for index, x in enumerate(inputs)]
    torch.testing.assert_close([answer.result() for answer in answers], [model(x) for x in inputs])
    assert export.call_count == 1


@pytest.mark.large
def test_a_model_over_two_gigabytes():
    model = nn.Sequential(*(nn.Linear(12_000, 12_000) for _ in range(4)))
    assert sum(weight.nbytes for weight in model.parameters()) > 2**31
    for options in (CPU, None):
        assert_runs_like(wrap(model, provider_options=options), model, random(2, 12_000))
