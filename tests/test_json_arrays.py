"""Large arrays are read and written in pieces. Here the pieces are tiny, so that small documents have many."""

import json

import numpy as np
import orjson
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ortserve.bundle.manifest import TensorSpec
from ortserve.errors import InvalidInputError
from ortserve.tasks.common.arrays import checked_array
from ortserve.web import json_arrays

numbers = st.integers(-(2**31), 2**31) | st.floats(allow_nan=False, allow_infinity=False)
tensors = st.one_of(
    arrays(dtype, array_shapes(max_dims=3), elements=elements)
    for dtype, elements in ((np.int64, None), (bool, None), (np.float64, st.floats(-1e300, 1e300)))
)
leaves = numbers | st.booleans() | st.none() | st.text('[]1,"\\ t') | tensors.map(np.ndarray.tolist)
documents = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text("[1]"), inner), max_leaves=8)


@pytest.fixture(autouse=True, scope="module")
def _tiny_pieces():
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("_PIECE_BYTES", 32), ("_SHORTEST_BYTES", 4), ("_PIECE_VALUES", 3)):
            patch.setattr(json_arrays, name, size)
        yield


def read(text):
    return json_arrays.loads_with_arrays(text, orjson.loads, lambda size: None)


def plain(value):
    """With booleans marked, since True == 1; and numbers as floats, as in a tensor that has any."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(plain, value if isinstance(value, list) else value.tolist()))
    return [str(value)] if isinstance(value, bool) else float(value) if isinstance(value, int) else value


@given(documents, st.sampled_from([None, 0, 2]))
@example([[1, True], [2, 3]], None)
@example([2**63, 1, 2, 3], None)
def test_any_document_reads_as_it_does_in_one_call(document, indent):
    text = json.dumps(document, indent=indent).encode()
    assert plain(read(text)) == plain(orjson.loads(text))


@given(tensors, st.data())
def test_a_damaged_array_is_refused_exactly_when_it_is_not_json(tensor, data):
    text = bytearray(json.dumps({"inputs": tensor.tolist()}).encode())
    at = data.draw(st.integers(0, len(text) - 1))
    text[at : at + data.draw(st.integers(0, 1))] = data.draw(st.sampled_from([b"", b",", b"[", b"]", b" ", b'"', b"1"]))
    try:
        expected = orjson.loads(text)
    except orjson.JSONDecodeError:
        with pytest.raises(orjson.JSONDecodeError):
            read(bytes(text))
    else:
        assert plain(read(bytes(text))) == plain(expected)


@pytest.mark.parametrize("between", [0, 40])
def test_a_large_integer_is_exact_or_refused(between):
    spec, numbers = TensorSpec(name="x", dtype="int64", shape=(-1,)), [2**53 + 1, *[1] * between]
    assert checked_array(read(json.dumps([*numbers, 1]).encode()), spec).tolist() == [*numbers, 1]
    with pytest.raises(InvalidInputError, match="cannot hold"):
        checked_array(read(json.dumps([*numbers, 1.0]).encode()), spec)


def test_a_rectangular_array_never_becomes_python_numbers():
    tensor = np.arange(600).reshape(3, 20, 10)
    parsed = read(json.dumps({"inputs": tensor.tolist()}).encode())["inputs"]
    assert isinstance(parsed, np.ndarray)
    np.testing.assert_array_equal(parsed, tensor)


@given(st.lists(tensors | st.dictionaries(st.text(), tensors, max_size=2), max_size=3))
def test_a_reply_in_pieces_is_the_reply_in_one(predictions):
    reply = {"model": "m", "predictions": predictions}
    assert b"".join(json_arrays.pieces(reply)) == json_arrays.dumps(reply)
