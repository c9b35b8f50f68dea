"""Reads and writes JSON's large arrays of numbers in pieces, straight to and from NumPy.

In one call, a 20 MB tensor would hold the GIL, and so the event loop, for most of a second, and take eight times its
size as Python objects.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

_PIECE_BYTES = 2**18
_PIECE_VALUES = 2**15
_SHORTEST_BYTES = 256
_MOST_SCANS = 8  # of the whole text. Ragged arrays are scanned once for each level
_DEEPEST_ARRAY = 3  # how many levels of a reply `pieces` searches for large arrays
_STRING_OR_ARRAY = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|((?:\[\s*+)++)([-\dtf])?', re.DOTALL)

dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)


def loads_with_arrays(text: bytes, loads: Callable[[bytes], Any], reserve: Callable[[int], None]) -> Any:
    """Like `loads(text)`, but each long, rectangular array of numbers or booleans is an `ndarray`."""
    arrays: dict[str, NDArray[Any]] = {}
    rest = []
    done = 0
    at = 0
    scanned = 0
    tag = secrets.token_hex(8)
    while scanned <= _MOST_SCANS * len(text) and (found := _STRING_OR_ARRAY.search(text, at)):
        at = found.end()
        if not found[2]:
            continue
        start = found.start()
        rank = found[1].count(b"[")
        closing = _closing(rank).search(text, start)
        end = closing.end() if closing else len(text)
        scanned += end - start
        if end - start < _SHORTEST_BYTES:
            continue
        try:
            array = _array(text, start, end, rank)
        except ValueError:  # its rows may still be arrays; and if it is not JSON, `loads` will say so
            at = start + 1
            continue
        reserve(array.nbytes)
        arrays[name := f"{tag}{len(arrays)}"] = array
        rest += [text[done:start], dumps(name)]
        done = at = end
    return _with_arrays(loads(b"".join([*rest, text[done:]])), arrays) if arrays else loads(text)


def holds_arrays(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(holds_arrays, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray)


def pieces(value: Any, depth: int = 0) -> Iterator[bytes]:
    """Yields `dumps(value)` in pieces, so that no single call holds the GIL for long."""
    if isinstance(value, np.ndarray) and value.size > _PIECE_VALUES:
        step = _PIECE_VALUES // value[0].size
        for start in range(0, len(value), step or 1):
            yield b"," if start else b"["
            yield from [dumps(value[start : start + step])[1:-1]] if step else pieces(value[start])
        yield b"]"
    elif isinstance(value, list) and value and depth < _DEEPEST_ARRAY:
        for index, each in enumerate(value):
            yield b"," if index else b"["
            yield from pieces(each, depth + 1)
        yield b"]"
    elif isinstance(value, dict) and value and depth < _DEEPEST_ARRAY:
        for index, (key, each) in enumerate(value.items()):
            yield b"%s%s:" % (b"," if index else b"{", dumps(key))
            yield from pieces(each, depth + 1)
        yield b"}"
    else:
        yield dumps(value)


@cache
def _closing(rank: int) -> re.Pattern[bytes]:
    return re.compile(rb"\s*+".join([rb"\]"] * rank))


@cache
def _separator(rank: int) -> re.Pattern[bytes]:
    """Matches the text between two elements of an array of this rank."""
    return re.compile(rb"\]\s*+" * (rank - 1) + b",")


def _array(text: bytes, start: int, end: int, rank: int) -> NDArray[Any]:
    """Raises `ValueError` unless `text[start:end]` is a rectangular array of this rank."""
    if end - start <= _PIECE_BYTES:
        return _piece(text[start:end], rank)
    if not text.startswith(b"[", start) or not text.endswith(b"]", start, end):
        raise ValueError("not an array")

    def element_end(after: int) -> int:
        separator = _separator(rank).search(text, after, end)
        return separator.end() - 1 if separator else end - 1

    parts = []
    at = start + 1
    while at < end:
        if rank > 1 and (cut := element_end(at)) - at > _PIECE_BYTES:
            first = text.index(b"[", at, cut)
            last = text.rindex(b"]", at, cut) + 1
            if text[at:first].strip(b" \t\r\n") or text[last:cut].strip(b" \t\r\n"):
                raise ValueError("not an array")
            parts.append(_array(text, first, last, rank - 1)[None])
        elif (cut := element_end(at + _PIECE_BYTES // 2)) - at > 4 * _PIECE_BYTES:
            raise ValueError("ragged")
        else:
            parts.append(_piece(b"[%s]" % text[at:cut], rank))
        at = cut + 1
    if len({part.dtype == bool for part in parts}) > 1:
        raise ValueError("booleans among numbers")
    return np.concatenate(parts)


def _piece(text: bytes, rank: int) -> NDArray[Any]:
    if any(mark in text for mark in (b'"', b"{", b"n", b"N")):
        raise ValueError("not only numbers")
    array = np.array(orjson.loads(text))
    kinds = "b" if b"t" in text or b"f" in text else "if"
    if array.dtype.kind not in kinds or array.ndim != rank or not array.size:
        raise ValueError("not a rectangular array of one type")
    return array


def _with_arrays(value: Any, arrays: dict[str, NDArray[Any]]) -> Any:
    if isinstance(value, list):
        return [_with_arrays(each, arrays) for each in value]
    if isinstance(value, dict):
        if not arrays.keys().isdisjoint(value):
            raise orjson.JSONDecodeError("an array is used as a key", "", 0)
        return {key: _with_arrays(each, arrays) for key, each in value.items()}
    return arrays.get(value, value) if isinstance(value, str) else value
