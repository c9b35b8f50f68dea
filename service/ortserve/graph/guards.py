"""Conditions on input shapes under which an exported graph is valid.

A guard is JSON, so that a bundle can store it and a server can check it without torch:
`["LessThan", ["dim", "x", 1], 512]` says that axis 1 of input `x` is at most 512.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Guard = Any
Shapes = Mapping[str, Sequence[int]]

GUARD_NODE = "this model was prepared for inputs where "  # starts the name of a node that fails where a guard does

# Keyed by the names of the sympy classes that torch.export's conditions are made of.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *terms: math.prod(terms),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Max": max,
    "Min": min,
}
_SIGNS = {
    "Equality": "==",
    "Unequality": "!=",
    "LessThan": "<=",
    "StrictLessThan": "<",
    "GreaterThan": ">=",
    "StrictGreaterThan": ">",
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
}


def holds(guard: Guard, shapes: Shapes) -> bool:
    try:
        return bool(evaluate(guard, shapes))
    except ZeroDivisionError:
        return False


def describe(guard: Guard, nested: bool = False) -> str:
    if not isinstance(guard, list):
        return str(guard)
    name, *operands = guard
    if name == "dim":
        return f"{operands[0]}.shape[{operands[1]}]"
    if name not in _SIGNS:
        return f"{name.lower()}({', '.join(map(describe, operands))})"
    text = f" {_SIGNS[name]} ".join(describe(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text


def evaluate(guard: Guard, shapes: Shapes) -> Any:
    if not isinstance(guard, list):
        return guard
    name, *operands = guard
    if name == "dim":
        return shapes[operands[0]][operands[1]]
    return OPERATIONS[name](*(evaluate(operand, shapes) for operand in operands))
