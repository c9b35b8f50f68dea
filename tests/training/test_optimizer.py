import io

import pytest
import torch

from tests.support.wrapping import random
from torch_ort.optim import AdamWMode, FusedAdam

SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.05, "weight_decay": 0.3}


def steps(optimizer, seeds):
    (weight,) = optimizer.param_groups[0]["params"]
    for seed in seeds:
        weight.grad = random(5, seed=seed).to(weight)
        optimizer.step()
    return weight.detach().cpu()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("mode", AdamWMode)
def test_each_mode_follows_its_formula(mode, corrected, device):
    lr, (b1, b2), eps, decay = SETTINGS.values()
    p, m, v = random(5).double(), 0, 0
    for t in range(1, 6):
        g = random(5, seed=t) + (decay * p if mode == 0 else 0)
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        c1, c2 = (1 - b1**t, 1 - b2**t) if corrected else (1, 1)
        if mode == 2:
            p = p * (1 - lr * decay) - lr * m / (c1 * ((v / c2).sqrt() + eps))
        else:
            p = (p - lr * c2**0.5 / c1 * m / (v.sqrt() + eps)) * (1 - lr * decay if mode == 1 else 1)
    optimizer = FusedAdam([random(5).to(device)], bias_correction=corrected, adam_w_mode=mode, **SETTINGS)
    torch.testing.assert_close(steps(optimizer, range(1, 6)), p.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_state_dict_round_trips(dtype):
    first = FusedAdam([random(5).to(dtype)], **SETTINGS)
    second = FusedAdam([steps(first, [1, 2]).clone()])
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(steps(first, [3, 4]), steps(second, [3, 4]))


@pytest.mark.parametrize("to_none", [True, False])
def test_set_grad_none(to_none):
    optimizer = FusedAdam([weight := random(5)], set_grad_none=to_none)
    steps(optimizer, [1])
    optimizer.zero_grad()
    assert weight.grad is None if to_none else not weight.grad.any()


def test_other_dtypes_are_refused():
    with pytest.raises(RuntimeError, match="float32"):
        steps(FusedAdam([random(5).double()]), [1])
