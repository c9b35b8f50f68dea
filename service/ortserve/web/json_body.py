"""Parses JSON, once its shape is known to be within the limits: parsed, it can take 20 times the body's memory."""

import codecs
import gc
import re
from functools import partial
from typing import Any, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, BeforeValidator, ValidationError

from ortserve.config.fields import explain
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, MalformedBodyError, TooLargeError
from ortserve.pipeline.memory import Reservation
from ortserve.web.json_arrays import loads_with_arrays

Schema = TypeVar("Schema", bound=BaseModel)

_MOST_FIELDS = 100
_TINY_BYTES = 2**9
_SMALL_BYTES = 2**15
_VALUE_BYTES = 48  # the memory of a parsed value, and below of a parsed list, as Python objects
_CONTAINER_BYTES = 96
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(b"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))  # quick to search for
_MOST_LONE_SURROGATES = 100_000


def unsupported(*harmless: Any) -> BeforeValidator:
    """For a protocol's field that asks for a feature we lack, unless it has one of these values or is null."""

    def check(value: Any) -> Any:
        if value is not None and value not in harmless:
            raise ValueError("ortserve does not support this; leave it out")
        return value

    return BeforeValidator(check)


def parse_as(
    schema: type[Schema], body: bytes, settings: Settings, memory: Reservation, arrays: bool = False
) -> Schema:
    return validated(schema, parse_json(body.removeprefix(codecs.BOM_UTF8), settings, memory, arrays))


def validated(schema: type[Schema], fields: Any) -> Schema:
    if not isinstance(fields, dict):
        raise InvalidInputError("the body must be a JSON object")
    if len(fields) > _MOST_FIELDS:  # pydantic would write an error for each
        raise InvalidInputError(f"the body's fields are {', '.join(schema.model_fields)}")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise InvalidInputError(explain(error)) from None


def parse_json(text: bytes, settings: Settings, memory: Reservation, arrays: bool = False) -> Any:
    """With `arrays`, the long arrays of numbers in a large body become NumPy's."""
    if len(text) > settings.max_json_values or text.count(b"[") + text.count(b"{") > settings.max_json_depth:
        _require_limits(text, settings)
    if not (arrays and len(text) > _SMALL_BYTES):
        return _loads(text, memory)
    try:
        return loads_with_arrays(text, partial(_loads, memory=memory), memory.grow)
    except orjson.JSONDecodeError as error:
        raise MalformedBodyError(f"the body is not valid JSON: {error}") from None


def _loads(text: bytes, memory: Reservation) -> Any:
    if len(text) > _TINY_BYTES:  # the fixed allowance for each request covers a smaller body
        string_bytes = len(text) * (1 if text.isascii() and b"\\u" not in text else 4)
        memory.grow(
            string_bytes
            + _VALUE_BYTES * text.count(b",")
            + _CONTAINER_BYTES * (text.count(b"[") + 2 * text.count(b"{"))
        )
    try:
        return orjson.loads(text) if len(text) <= _SMALL_BYTES else _loads_without_collecting(text)
    except orjson.JSONDecodeError as error:
        problem = str(error)
    # JavaScript makes lone surrogates by cutting a string inside an emoji. They become U+FFFD, as in a browser.
    fixed, count = _LONE_SURROGATE.subn(rb"\\ufffd", text.replace(rb"\\", rb"\u005c"), _MOST_LONE_SURROGATES)
    if b"NaN" in fixed:  # as Python's json module writes a missing value
        fixed = _with_null_for_nan(fixed)
    try:
        if count or b"NaN" in text:
            return _loads_without_collecting(fixed)
    except orjson.JSONDecodeError as error:
        problem = str(error)
    raise MalformedBodyError(f"the body is not valid JSON: {problem}")


def _with_null_for_nan(text: bytes) -> bytes:
    """`text` has no escaped backslash. Once it has no escaped quote either, every second piece is inside a string."""
    pieces = text.replace(rb"\"", rb"\u0022").split(b'"')
    pieces[::2] = [piece.replace(b"NaN", b"null") for piece in pieces[::2]]
    return b'"'.join(pieces)


def _loads_without_collecting(text: bytes) -> Any:
    """For a million small lists, the garbage collector would hold the GIL several times as long as the parser."""
    gc.disable()
    try:
        return orjson.loads(text)
    finally:
        gc.enable()


def _require_limits(text: bytes, settings: Settings) -> None:
    marks = np.frombuffer(text.replace(rb"\\", b"").replace(rb"\"", b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    structure = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    changes = _DEPTH_CHANGE[structure[: 2 * settings.max_json_values + 1]]
    # Each value comes after a comma or an opening bracket, and has at most one closing bracket.
    if len(structure) > len(changes) or np.count_nonzero(changes >= 0) > settings.max_json_values:
        raise TooLargeError(f"the body has more than max_json_values ({settings.max_json_values}); split the request")
    if changes.cumsum(dtype=np.int32).max(initial=0) > settings.max_json_depth:
        raise TooLargeError(f"the body is nested deeper than max_json_depth ({settings.max_json_depth})")
