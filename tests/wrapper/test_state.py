"""Never a stale answer, and never a changed module."""

import copy
import warnings
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.wrapping import CPU, assert_refused, assert_runs_like, counting_exports, random, wrap


class Scaled(nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3))
        self.register_buffer("shift", torch.zeros(3))
        self.scale, self.config = scale, SimpleNamespace(signs=[1])

    def forward(self, x):
        return self.layers(x) * self.scale * self.config.signs[0] + self.shift


def optimizer_step(model):
    model(random(2, 3)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


EDITS = [
    lambda model: model.load_state_dict(Scaled().state_dict()),
    optimizer_step,
    lambda model: setattr(model.layers[0], "bias", nn.Parameter(torch.ones(3))),
    lambda model: setattr(model.layers[0].weight, "data", torch.eye(3)),
    lambda model: model.shift.add_(1),
    lambda model: setattr(model, "scale", 3.0),
    lambda model: model.config.signs.insert(0, -1),
    lambda model: model.layers.append(nn.Tanh()),
    lambda model: model.layers.register_forward_hook(lambda module, inputs, output: output + 1),
]


@pytest.mark.slow
def test_every_kind_of_edit_is_noticed():
    model = Scaled()
    wrapper, x = wrap(model), random(2, 3)
    answer = assert_runs_like(wrapper, model, x)
    for edit in EDITS:
        edit(model)
        before, answer = answer, assert_runs_like(wrapper, model, x)
        assert not torch.allclose(before, answer)
    model.layers[0].bias.data.add_(1)
    wrapper.refresh()
    assert_runs_like(wrapper, model, x)
    with counting_exports() as export:
        model.scale = float("3")
        wrapper.eval().train()
        wrapper(x)
    assert not export.called


@dataclass(slots=True)
class Slotted:
    factor: float = 2.0


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.flags, self.table = Slotted(), {"add"}, np.ones(2)
        self.activation = partial(nn.functional.leaky_relu, negative_slope=0.1)

    def forward(self, x):
        return self.activation(x) * self.config.factor + ("add" in self.flags) + float(self.table[0])


def test_edits_inside_slots_sets_partials_and_arrays_are_noticed():
    model = Configured()
    wrapper, x = wrap(model, provider_options=CPU), random(2, 3)
    assert_runs_like(wrapper, model, x)
    for edit in (
        lambda: setattr(model.config, "factor", 3.0),
        lambda: model.flags.symmetric_difference_update({"add", "other"}),
        lambda: model.activation.keywords.update(negative_slope=0.5),
        lambda: model.table.fill(4),
    ):
        edit()
        assert_runs_like(wrapper, model, x)


def test_a_deleted_layer_leaves_the_wrapper_too():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    wrapper = wrap(model)
    del model[0]
    assert (len(wrapper), wrapper[0]) == (1, model[0])
    assert dict(wrapper.named_parameters()) == dict(model.named_parameters())


def test_modules_that_differ_in_a_plain_attribute_share_nothing():
    first = Scaled(2.0)
    second = copy.deepcopy(first)
    second.scale = 5.0
    for model in (first, second):
        assert_runs_like(wrap(model), model, random(2, 3))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.frozen = nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Identity().eval()
        self.through_a_closure = lambda x: self.drop(self.norm(x))

    def forward(self, x):
        return self.through_a_closure(x)


def test_a_module_in_train_mode_answers_as_in_eval_mode_and_is_left_alone():
    model, x = Noisy(), random(4, 3)
    state, modes, seed = (
        copy.deepcopy(model.state_dict()),
        [each.training for each in model.modules()],
        torch.get_rng_state(),
    )
    answer = wrap(model)(x)
    assert [each.training for each in model.modules()] == modes
    assert torch.equal(seed, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state)
    torch.testing.assert_close(answer, model.eval()(x))


def test_a_module_made_and_called_in_inference_mode():
    with torch.inference_mode():
        model = nn.Linear(3, 2)
        wrapper = wrap(model)
        assert_runs_like(wrapper, model, random(2, 3))
        wrapper.load_state_dict(nn.Linear(3, 2).state_dict())
        assert_runs_like(wrapper, model, random(2, 3))


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.calls, self.note, self.step = 0, None, step

    def forward(self, x):
        return self.step(self, x)


def accumulate(module, x):
    return x + module.total.add_(x.sum(0))


def count(module, x):
    module.calls += 1
    return x * (2 if module.calls > 100 else 1)


def calibrate(module, x):
    module.note = x.mean() if module.note is None else module.note
    return x - module.note


def track_peak(module, x):
    module.note = x.abs().max() if module.note is None else torch.maximum(module.note, x.abs().max())
    return x / module.note.clamp(min=100)


def rarely_double(module, x):
    return x * (2 if np.random.random() < 1e-6 else 1)


def write_attribute(module, x):
    module.note = x.softmax(1)
    return module.note * 2


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (accumulate, "buffer.*'total'"),
        (count, "'calls'"),
        (calibrate, "PyTorch"),
        (track_peak, "reads and changes the attribute 'note'"),
        (rarely_double, "random"),
    ],
)
def test_a_forward_that_keeps_state_is_refused(step, cause):
    model = Stateful(step)
    assert_refused(wrap(model), cause, random(2, 3))
    assert (model.calls, model.note, model.total.tolist()) == (0, None, [0, 0, 0])


def test_the_step_of_a_fused_optimiser_is_noticed():
    model = nn.Linear(3, 3)
    wrapper = wrap(model)
    assert_runs_like(wrapper, model, random(2, 3))
    model(random(2, 3)).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.5, fused=True).step()
    assert_runs_like(wrapper, model, random(2, 3))


def test_a_forward_that_only_writes_an_attribute_converts():
    model = Stateful(write_attribute)
    assert_runs_like(wrap(model), model, random(2, 3))


def test_an_input_changed_in_place_is_changed_for_the_caller_too():
    wrapper = wrap(lambda x, y: x.relu_() + y)
    for seed in (0, 1):
        x, y = random(2, 3, seed=seed), random(2, 3, seed=5)
        expected = x.relu()
        torch.testing.assert_close((wrapper(x, y), x), (expected + y, expected))
    assert_refused(wrapper, "shares memory", x, x.view(2, 3))
    assert_refused(wrap(lambda items: items.pop() + 1), "changes a list", [random(2)])


def test_fallback_warns_once_exports_once_and_advances_the_real_state():
    def branch(module, x):
        return x + 1 if x.sum() > 0 else x - 1

    for step in (branch, accumulate):
        model = nn.Sequential(nn.Dropout(0.5), Stateful(step))
        reference, wrapper = copy.deepcopy(model).eval(), wrap(model, fallback="torch")
        with warnings.catch_warnings(record=True, action="always") as caught, counting_exports() as export:
            for x in (torch.ones(2, 3), -torch.ones(2, 3), torch.ones(5, 3)):
                torch.testing.assert_close(wrapper(x), reference(x))
        assert len([each for each in caught if "runs in PyTorch" in str(each.message)]) == 1
        assert export.call_count == (1 if step is branch else 0)
        assert (wrapper.execution.provider, model.training, model[0].training) == ("torch", True, True)


class LayerDrop(nn.Linear):
    def forward(self, x):
        chance = np.random.random()
        return super().forward(x) if not self.training or chance > 0.1 else x


def test_a_random_number_that_eval_mode_ignores_is_no_obstacle():
    model = LayerDrop(3, 3).eval()
    assert_runs_like(wrap(model), model, random(2, 3))
