"""Operators whose graphs could be right on the first call's values and wrong on a later one's."""

import math

import pytest
import torch
import transformers
from torch.nn import functional

from tests.support.devices import on_openvinos_wheel
from tests.support.wrapping import CPU, assert_refused, assert_runs_like, random, wrap

providers = pytest.mark.parametrize("options", [CPU, pytest.param(None, marks=pytest.mark.openvino)], ids=["cpu", "ov"])


def delicate(a, b):
    return (
        functional.logsigmoid(a),
        torch.logaddexp(a, b),
        torch.logaddexp2(a, b),
        torch.stack([a, b]).logsumexp(0),
        torch.stack([a, b - math.inf]).logsumexp((0,), keepdim=True),
        torch.atan2(a, b),
        a.abs().log1p() * 1e9,
        a.clamp(max=20).expm1() * 1e9,
        (a / b).nan_to_num(posinf=7, neginf=-7),
    )


@providers
def test_very_large_and_very_small_values_after_ordinary_ones(options):
    wrapper = wrap(delicate, provider_options=options)
    assert_runs_like(wrapper, delicate, random(5), random(5, seed=1))
    sizes = torch.tensor([0, 1e-9, 1e-5, 0.4, 1, 20, 100, 1e4])
    assert_runs_like(wrapper, delicate, *torch.cartesian_prod(*[torch.cat([sizes, -sizes[1:]])] * 2).T)


@providers
def test_zero_padding_before_a_pool_counts_once_the_values_are_negative(options):
    def pools(x):
        padded = [functional.pad(x * factor, (1, 1, 1, 1)) for factor in (2, 3)]
        return functional.max_pool2d(padded[0], 3, 2), functional.avg_pool2d(padded[1], 3, 2, count_include_pad=False)

    wrapper, positive = wrap(pools, provider_options=options), random(2, 3, 6, 6).abs()
    for x in (positive, -positive):
        assert_runs_like(wrapper, pools, x)


def test_an_operator_with_no_faithful_graph_is_refused():
    assert_refused(wrap(lambda x: x.logcumsumexp(0)), "logcumsumexp", random(3))


def test_scatter_mean_with_indices_that_only_repeat_later():
    def means(x, index):
        return [x.scatter_reduce(0, index, x * 2, "mean", include_self=own) for own in (True, False)]

    wrapper = wrap(means, provider_options=CPU)
    for index in ([0, 1, 2], [1, 1, 0]):
        assert_runs_like(wrapper, means, random(3), torch.tensor(index))


@providers
def test_attention_gives_zeros_to_a_query_that_is_wholly_masked(options):
    def attend(x, mask):
        masks = (mask, torch.zeros(mask.shape).masked_fill(~mask, -math.inf))
        return [functional.scaled_dot_product_attention(x, x, x, each) for each in masks]

    wrapper = wrap(attend, provider_options=options)
    for diagonal in (0, -1):
        assert_runs_like(wrapper, attend, random(2, 2, 3, 4), torch.ones(3, 3).tril(diagonal).bool())


def test_a_left_padded_decoder():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, use_cache=False)
    model = transformers.GPT2Model(config).eval()
    wrapper, ids = wrap(model), torch.tensor([[1, 2, 3], [4, 5, 6]])
    for mask in ([[1, 1, 1], [1, 1, 0]], [[0, 0, 1], [1, 1, 1]]):
        assert_runs_like(wrapper, model, ids, attention_mask=torch.tensor(mask))


@providers
def test_an_integer_divided_by_zero_is_pytorchs_error_and_not_a_crash(options):
    def divide(x):
        return 100 % x, 100 // x

    wrapper = wrap(divide, provider_options=options)
    assert_runs_like(wrapper, divide, torch.tensor([7, -3]))
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        wrapper(torch.tensor([7, 0]))


@providers
def test_an_index_out_of_range_is_pytorchs_error(options):
    def pick(x, pairs, classes):
        return x[pairs, pairs], functional.one_hot(classes, 3)

    wrapper, x, good = wrap(pick, provider_options=options), random(3, 4), torch.tensor([0, 2])
    assert_runs_like(wrapper, pick, x, -good, good.clone())
    with pytest.raises(IndexError):
        wrapper(x, good + 1, good)
    for classes in (good + 1, good - 1):
        with pytest.raises(RuntimeError, match="Class values"):
            wrapper(x, good, classes)


@on_openvinos_wheel
def test_what_openvino_cannot_run_names_the_provider_that_can():
    def add(x, index):
        return x.index_add(0, index, x)

    arguments = random(3, 2), torch.tensor([0, 0, 1])
    assert_refused(wrap(add), "provider 'cpu'", *arguments)
    assert_runs_like(wrap(add, provider_options=CPU), add, *arguments)


def test_many_updates_to_one_row_all_count():
    def total(rows, places):
        return torch.zeros(3, 64).index_put((places,), rows, accumulate=True)

    wrapper = wrap(total, provider_options=CPU)
    for count in (5, 0, 100_000):
        assert_runs_like(wrapper, total, torch.ones(count, 64), torch.arange(count) % 2 - 1)
