"""Numbers that a provider lacks or narrows."""

import pytest
import torch
from torch import nn

from tests.support.wrapping import CPU, assert_refused, assert_runs_like, random, wrap


def test_float64_keeps_its_digits_on_the_cpu_provider():
    x = torch.tensor([1 + 1e-12], dtype=torch.float64)
    assert wrap(lambda x: x * 3 - 3, provider_options=CPU)(x).item() == (x * 3 - 3).item()


def test_int64_keeps_its_bits_on_the_cpu_provider():
    assert wrap(lambda x: x + 1, provider_options=CPU)(torch.tensor([2**62, -(2**40)])).tolist() == [
        2**62 + 1,
        1 - 2**40,
    ]


def test_bfloat16_is_refused_by_name():
    assert_refused(wrap(nn.Linear(2, 2).bfloat16()), "bfloat16", random(2, 2).bfloat16())
    assert_refused(wrap(lambda x: x.bfloat16()), "bfloat16", random(2))


def test_booleans_and_small_integers_and_scalar_tensors():
    def function(flags, small, scalar):
        return ~flags, small.float() * scalar, scalar + 1

    assert_runs_like(
        wrap(function), function, torch.tensor([True, False]), torch.tensor([3, 200]).byte(), torch.tensor(0.5)
    )


@pytest.mark.openvino
@pytest.mark.parametrize(
    ("function", "harmless", "harmful", "cause"),
    [
        (lambda x: x + 1, [1, 2], [1, 2**40], "int64"),
        (lambda x: x * x % 1000, [1, 2], [1, 100_001], "int64"),
        (lambda x: x.sum(), [1, 2], [2**24 - 1, 2], "int64"),
        (lambda x: (x * 100).long() + 1, [1.0, 2.0], [1.0, 1e9], "int64"),
        (lambda x: (x.byte() - 1).float(), [1, 2], [0, 2], "overflows"),
        (lambda x: x.relu() + 1, [1.0, -1.0], [1.0, float("nan")], "NaN"),
        (lambda x: (x / x.norm()).relu(), [1.0, -1.0], [0.0, 0.0], "NaN"),
    ],
)
def test_openvino_refuses_the_calls_that_it_would_get_wrong(function, harmless, harmful, cause):
    wrapper = wrap(function)
    assert_runs_like(wrapper, function, torch.tensor(harmless))
    assert_refused(wrapper, cause, torch.tensor(harmful))
    assert_runs_like(wrapper, function, torch.tensor(harmless))


@pytest.mark.openvino
def test_openvino_refuses_the_graphs_that_it_would_get_wrong():
    assert_refused(wrap(nn.Linear(2, 2).double()), "float64", random(2, 2).double())
    assert_refused(wrap(lambda x: (x.double() + 1e-9).float()), "float64", random(2))
    assert_refused(wrap(lambda x: torch.where(x > 5, 2**40, x)), "int64", torch.tensor([1, 2]))
