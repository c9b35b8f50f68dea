"""Generated modules and call sequences. Each call gives PyTorch's answer on ONNX Runtime, or PyTorch's error."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.wrapping import CPU, assert_runs_like, random, wrap

STEPS = {
    "weight": lambda self, x: x * self.weight,
    "attribute": lambda self, x: x + self.offset,
    "transpose": lambda self, x: x.transpose(0, -1).contiguous(),
    "squeeze": lambda self, x: x.squeeze().unsqueeze(0),
    "flatten": lambda self, x: x.reshape(x.shape[0], -1),
    "branch": lambda self, x: x.sin() if x.shape[-1] > 3 else x.cos(),
    "parity": lambda self, x: x + x.numel() % 2,
    "halve": lambda self, x: x[..., : (x.shape[-1] + 1) // 2],
    "stride": lambda self, x: x[..., ::2],
    "chunk": lambda self, x: x.chunk(2, -1)[-1],
    "outer": lambda self, x: x.sum(-1, keepdim=True) + x.mean(0),
    "positions": lambda self, x: x + torch.arange(x.shape[-1]) / x.shape[-1],
    "unit": lambda self, x: x / (x.norm(dim=-1, keepdim=True) + 1e-8),
    "softmax": lambda self, x: x.softmax(-1),
    "cumsum": lambda self, x: x.flip(-1).cumsum(-1),
    "pad": lambda self, x: nn.functional.pad(x, (0, -x.shape[-1] % 4)),
    "last": lambda self, x: x - x[-1],
    "roll": lambda self, x: x.roll(2, -1),
    "top": lambda self, x: x.topk(min(2, x.shape[-1])).values,
    "dropout": lambda self, x: nn.functional.dropout(x, 0.5, self.training),
}


class Generated(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.offset, self.weight = steps, 1.0, nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        for step in self.steps:
            x = STEPS[step](self, x)
        return x * self.weight + self.offset


shapes = st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 3, 4, 7, 12]))


# Shrinking would take minutes: every try is an export.
@settings(max_examples=10, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(
    steps=st.lists(st.sampled_from(sorted(STEPS)), min_size=2, max_size=5),
    calls=st.lists(shapes, min_size=4, max_size=4, unique=True),
    edit_before=st.integers(1, 8),
    options=st.sampled_from([None, CPU]),
)
@pytest.mark.slow
def test_any_module_and_sequence_of_calls(steps, calls, edit_before, options):
    model = Generated(steps)
    wrapper = wrap(model, provider_options=options)
    for number, shape in enumerate(calls):
        if number == edit_before:
            model.offset += 1
        x = random(*shape, seed=number)
        try:
            model(x)
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                wrapper(x)
        else:
            assert_runs_like(wrapper, model, x)
