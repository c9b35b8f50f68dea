"""What the first call looked like must not show in later answers."""

import numpy as np
import pytest
import torch
from torch import nn

from ortserve.convert import graph_set
from tests.support.wrapping import CPU, Function, assert_refused, assert_runs_like, counting_exports, random, wrap


def assert_all_run_like(model, calls, **options):
    """Returns how many exports that took."""
    wrapper = wrap(model, **options)
    with counting_exports() as export:
        for args in calls:
            assert_runs_like(wrapper, model, *args)
    return export.call_count


def test_equal_dimensions_and_strides_are_not_tied():
    calls = [[random(3, 3).T], [random(2, 5)], [random(1, 8)[:, ::2]], [random(4, 1).expand(4, 6)]]
    assert assert_all_run_like(lambda x: x @ x.T + x.shape[1], calls) == 1


@pytest.mark.slow
def test_squeeze_and_broadcasting_at_size_one():
    assert_all_run_like(lambda x: x.squeeze() * 2, [[random(1, 3)], [random(2, 3)], [random(2, 1)], [random(1, 3)]])
    assert_all_run_like(
        torch.add, [[random(2, 3), random(2, 3)], [random(2, 3), random(1, 3)], [random(0, 3), random(1, 3)]]
    )


def test_aliased_arguments():
    x, y = random(2, 3), random(2, 3, seed=1)
    assert_all_run_like(lambda a, b: a * 2 if a is b else a - b, [[x, x], [x, y], [y, y]])


@pytest.mark.parametrize("options", [None, CPU])
def test_unused_arguments_and_results_that_are_inputs_or_constants(options):
    model = Function(lambda used, unused: (used, used + 1, torch.ones(2)))
    wrapper = wrap(model, provider_options=options)
    x = random(2)
    first = assert_runs_like(wrapper, model, x, random(3))
    kept = [tensor.clone() for tensor in first]
    for tensor in assert_runs_like(wrapper, model, random(2, seed=1), random(5)):
        tensor.zero_()
    torch.testing.assert_close(list(first), kept)
    assert_runs_like(wrapper, model, x, random(1))


def test_python_values_are_never_frozen():
    def function(x, scale, mode):
        return (x.abs() if mode == "abs" else x) * (3 if scale is True else 5 if scale is None else scale)

    values = [(1, "abs"), (True, "abs"), (2.5, "abs"), (None, "raw"), (1, "raw"), (1, "abs")]
    assert assert_all_run_like(function, [[random(2, 3), *each] for each in values]) == 5


def test_the_set_of_graphs_is_bounded_and_keeps_the_recently_used(monkeypatch):
    monkeypatch.setattr(graph_set, "MAX_GRAPHS", 2)
    assert assert_all_run_like(torch.add, [[random(2), number] for number in (0, 1, 0, 2, 0, 1)]) == 4


def test_branches_on_shapes_are_honoured():
    def function(x):
        if x.shape[0] == 1:
            return x * 10
        return x + 1 if x.shape[1] % 7 == 0 or x.shape[1] > 100 else x - 1

    assert_all_run_like(function, [[random(*shape)] for shape in [(2, 5), (3, 6), (3, 14), (2, 101), (1, 5), (4, 99)]])


def test_a_python_loop_over_a_dimension():
    assert_all_run_like(lambda x: sum(row * index for index, row in enumerate(x)), [[random(3, 2)], [random(4, 2)]])


def test_a_first_call_at_the_longest_length_does_not_freeze_it():
    table = random(1, 6)
    wrapper, model = wrap(lambda x: x + table[:, : x.shape[1]]), lambda x: x + table[:, : x.shape[1]]
    assert_runs_like(wrapper, model, random(1, 6))
    with counting_exports() as export:
        for shape in [(3, 4), (2, 6)]:
            assert_runs_like(wrapper, model, random(*shape))
    assert not export.called


@pytest.mark.parametrize(("layer", "exports"), [(nn.LSTM, 1), (nn.GRU, 1), (nn.RNN, 2)])
@pytest.mark.slow
def test_the_length_of_a_recurrent_layer(layer, exports):
    model = layer(3, 4, num_layers=2, bidirectional=layer is not nn.RNN, batch_first=True)
    assert assert_all_run_like(model, [[random(1, 3, 3)], [random(4, 9, 3)]]) == exports


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x - 1, r"data-dependent.*x\.sum\(\) > 0"),
        (lambda x: torch.from_numpy(np.sin(x.numpy())), "NumPy"),
        (lambda x: torch.as_tensor(np.sin(np.asarray(x))), "NumPy"),
        (lambda x: x + np.random.rand(), "random"),
        (lambda x: nn.functional.dropout(x, 0.5, training=True), "random"),
    ],
)
def test_what_a_graph_cannot_follow_is_refused_by_name(function, cause):
    assert_refused(wrap(function), cause, random(4, 8))


def test_values_that_the_graph_can_follow():
    def function(x):
        return x[x > 0] * x.max().item(), x.shape[0], x.sum().item()

    assert_all_run_like(function, [[random(4)], [random(7, seed=3)]], provider_options=CPU)


def test_the_modules_own_error_passes_through():
    wrapper = wrap(nn.Embedding(5, 2))
    wrapper(torch.tensor([1, 2]))
    for bad in (5, -1):
        with pytest.raises(IndexError):
            wrapper(torch.tensor([1, bad]))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        wrap(nn.Linear(3, 2))(random(2, 4))
