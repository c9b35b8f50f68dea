"""Reads what a mask means from the nodes that compute it, so that it holds at every length."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from ortserve.graph.editing import constant_of, number_of, producer_of, same_size, slice_of

Size = int | ir.SymbolicDim

_QUERIES = -2  # the axes of a mask
_KEYS = -1
_EXCLUDING = -1e4  # a key with such a bias gets no weight beside one that has none
_COMPARISONS = {"LessOrEqual": (1, 0), "Less": (1, 1), "GreaterOrEqual": (-1, 0), "Greater": (-1, 1)}


class Band(NamedTuple):
    """How many positions before and after itself a query attends to. A causal mask has `after` 0."""

    before: float = math.inf
    after: float = math.inf


EVERYWHERE = Band()


@dataclass(frozen=True)
class Mask:
    """A query sees a key that lies in its band and meets all the conditions. Any other gets the bias `fill`."""

    conditions: tuple[tuple[ir.Value, bool], ...] = ()  # booleans by key, and what each must equal
    band: Band = EVERYWHERE
    fill: float = -math.inf
    key_bias: ir.Value | None = None  # replaces the fields above: a bias that is the same for all queries and heads
    queries: tuple[int, int] | None = None  # the slice of the positions that is left of a pruned layer's queries

    @property
    def has_padding(self) -> bool:
        return bool(self.conditions or self.key_bias)


class _Sum(NamedTuple):
    """A linear expression: a constant, plus the position along each axis times a factor."""

    factors: dict[int, int]  # by axis, counted from the end
    constant: int = 0

    def plus(self, other: "_Sum", sign: int) -> "_Sum | None":
        if self.factors.keys() & other.factors.keys():  # one of them may be broadcast
            return None
        more = {axis: sign * factor for axis, factor in other.factors.items()}
        return _Sum(self.factors | more, self.constant + sign * other.constant)


def meaning_of_bias(bias: ir.Value, key_length: Size) -> Mask | None:
    """The mask that an additive bias stands for. None if it expresses more than padding and a band."""
    bias = _without_broadcasts(bias)
    if (array := constant_of(bias)) is not None and not array.any():
        return Mask()
    if (cut := slice_of(bias)) and cut.axis == _QUERIES:
        whole = meaning_of_bias(cut.source, key_length)
        return replace(whole, queries=(cut.start, cut.end)) if whole and not whole.queries else None
    if where := producer_of(bias, "Where"):
        condition, if_true, if_false = where.inputs
        for wanted, kept, fill in ((True, if_true, if_false), (False, if_false, if_true)):
            if condition and number_of(kept) == 0 and (number := number_of(fill)) is not None and number <= _EXCLUDING:
                mask = meaning_of_condition(condition, wanted, key_length)
                return mask and replace(mask, fill=number)
    return Mask(key_bias=bias) if _is_by_key(bias) else None


def meaning_of_condition(condition: ir.Value, wanted: bool, key_length: Size) -> Mask | None:
    """The mask that a boolean tensor stands for, if it equals `wanted` where a query attends to a key."""
    condition = _without_broadcasts(condition)
    if (array := constant_of(condition)) is not None and (array == wanted).all():
        return Mask()
    if (cut := slice_of(condition)) and cut.axis == _QUERIES:
        whole = meaning_of_condition(cut.source, wanted, key_length)
        return replace(whole, queries=(cut.start, cut.end)) if whole and not whole.queries else None
    if (negation := producer_of(condition, "Not")) and negation.inputs[0]:
        return meaning_of_condition(negation.inputs[0], not wanted, key_length)
    if both := producer_of(condition, "And" if wanted else "Or"):
        first, second = (meaning_of_condition(each, wanted, key_length) for each in both.inputs if each)
        if not (first and second) or first.queries or second.queries:
            return None
        return Mask(first.conditions + second.conditions, Band(*map(min, first.band, second.band)))
    if band := _band_of(condition, wanted, key_length):
        return Mask(band=band)
    return Mask(((condition, wanted),)) if _is_by_key(condition) else None


def _is_by_key(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) <= 4 and all(size == 1 for size in value.shape[-3:-1])


def _without_broadcasts(value: ir.Value) -> ir.Value:
    while True:
        node = producer_of(value, "Expand", "Identity", "Cast", "Unsqueeze", "Slice")
        source = node.inputs[0] if node else None
        if not (node and source and source.shape is not None and value.shape is not None):
            return value
        is_same = {
            "Cast": source.dtype == value.dtype,
            "Unsqueeze": value.shape[len(value.shape) - len(source.shape) :] == source.shape[:],
            "Slice": (cut := slice_of(value)) is not None and cut.is_whole,
        }
        if not is_same.get(node.op_type, True):
            return value
        value = source


def _band_of(condition: ir.Value, wanted: bool, key_length: Size) -> Band | None:
    """The band that `condition` describes, if it compares the positions of a query and a key."""
    if not (node := producer_of(condition, *_COMPARISONS)) or not condition.shape:
        return None
    sign, strict = _COMPARISONS[node.op_type]
    if not wanted:
        sign, strict = -sign, 1 - strict
    smaller, larger = node.inputs[::sign]
    distance = producer_of(smaller, "Abs")
    left, right = _sum_of(distance.inputs[0] if distance else smaller), _sum_of(larger)
    if not (left and right) or (distance and right.factors):
        return None
    sides = [left, _Sum({}).plus(left, -1)] if distance else [left]
    before = math.inf
    after = math.inf
    for side in sides:
        if not (excess := side and side.plus(right, -1)):
            return None
        reach = -excess.constant - strict  # the positions' part of the excess may be this much
        if reach < 0:  # a query would not see itself
            return None
        if excess.factors == {_KEYS: 1, _QUERIES: -1}:
            after = reach
        elif excess.factors == {_KEYS: -1, _QUERIES: 1}:
            before = reach
        elif any(factor > 0 for factor in excess.factors.values()):
            return None
    band = Band(before, after)
    return band if band == EVERYWHERE or all(same_size(size, key_length) for size in condition.shape[-2:]) else None


def _sum_of(value: ir.Value | None) -> _Sum | None:
    if not value or value.dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        return None
    if (number := number_of(value)) is not None:
        return _Sum({}, int(number))
    if not (node := producer_of(value, "Range", "Add", "Sub", "Unsqueeze", "Slice", "Cast", "Identity")):
        return None
    if node.op_type == "Range":
        start = number_of(node.inputs[0])
        return _Sum({-1: 1}, int(start)) if start is not None and number_of(node.inputs[2]) == 1 else None
    if not (inner := _sum_of(node.inputs[0])):
        return None
    if node.op_type in ("Add", "Sub"):
        other = _sum_of(node.inputs[1])
        return other and inner.plus(other, 1 if node.op_type == "Add" else -1)
    if node.op_type == "Unsqueeze":
        if (added := constant_of(node.inputs[1])) is None or value.shape is None:
            return None
        rank = len(value.shape)
        kept = [axis - rank for axis in range(rank) if axis not in added % rank]
        return _Sum({kept[axis]: factor for axis, factor in inner.factors.items()}, inner.constant)
    return inner if node.op_type != "Slice" or ((cut := slice_of(value)) and cut.is_whole) else None
