from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ortserve.convert.structure import flatten, unflatten
from tests.support.wrapping import assert_refused, random, wrap

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Box:
    content: object
    label: str = "box"


def test_nested_arguments_and_results_keep_their_types():
    def function(box, *, options):
        total = box.content[0] + options["pair"].left
        return Box({"z": [total, None], "a": Pair(total.max(1), "text")}, box.label), total.shape

    wrapper = wrap(function)
    for rows in (2, 5):
        x, y = random(rows, 3), random(rows, 3, seed=1)
        box, shape = wrapper(Box([x], "mine"), options={"pair": Pair(y, 3)})
        assert (type(box), box.label, list(box.content), shape) == (Box, "mine", ["z", "a"], torch.Size([rows, 3]))
        assert (box.content["z"][1], box.content["a"].right) == (None, "text")
        torch.testing.assert_close(box.content["a"].left.indices, (x + y).argmax(1))
        torch.testing.assert_close(box.content["z"][0], x + y)


@pytest.mark.slow
def test_a_hugging_face_output_with_a_cache_that_pytorch_can_continue_from():
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)).eval()
    wrapper, ids = wrap(model), torch.tensor([[1, 2, 3, 4, 5]])
    output = wrapper(ids[:, :4])
    assert type(output) is type(model(ids))
    assert output[0] is output.logits is output["logits"]
    continued = model(ids[:, 4:], past_key_values=output.past_key_values).logits
    torch.testing.assert_close(continued, model(ids).logits[:, 4:], atol=1e-5, rtol=1e-4)


def test_arguments_that_cannot_be_compared_between_calls_are_refused():
    assert_refused(wrap(lambda x, array: x * array[0]), "numpy.ndarray", random(2), np.ones(1))
    assert_refused(wrap(lambda x, function: function(x)), "function", random(2), lambda x: x)
    loop = [random(2)]
    loop.append(loop)
    assert_refused(wrap(lambda items: items[0]), "contains itself", loop)


def containers(inner):
    mappings = st.dictionaries(st.text(max_size=2) | st.integers(0, 2), inner, max_size=3)
    return st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        mappings,
        mappings.map(OrderedDict),
        mappings.map(lambda items: defaultdict(list, items)),
    )


atoms = st.sampled_from([None, True, 1, 1.0, 0.0, -0.0, float("nan"), "1", np.float32(1), slice(1, 2), torch.ones(1)])
values = st.recursive(atoms, containers, max_leaves=6)


@given(values, values)
def test_layouts_round_trip_and_tell_different_values_apart(first, second):
    (leaves, layout), (_, other) = flatten(first), flatten(second)
    assert repr(unflatten(layout, leaves)) == repr(first)
    assert (layout == other) == (repr(first) == repr(second))
