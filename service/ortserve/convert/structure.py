"""Takes arguments and results apart into tensors and a hashable layout, and puts them together again.

torch's pytree is not enough: it treats unregistered dataclasses and caches as opaque, and tells neither 1 from True
nor `f(x, x)` from `f(x, y)`, all of which tracing freezes.
"""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ortserve.errors import ConversionError

Layout = tuple[Any, ...]

_CONSTANTS = (type(None), bool, int, str, bytes, Enum, type, range, type(...), torch.dtype, torch.device)
_MAX_DEPTH = 50


def flatten(value: Any, leaf_types: tuple[type, ...] = (torch.Tensor,), share: bool = True) -> tuple[list[Any], Layout]:
    """With `share`, a leaf that occurs twice is listed once."""
    leaves: list[Any] = []
    positions: dict[int, int] = {}

    def walk(item: Any, depth: int) -> Layout:
        kind = type(item)
        if isinstance(item, leaf_types):
            position = positions.setdefault(id(item), len(leaves)) if share else len(leaves)
            if position == len(leaves):
                leaves.append(item)
            return ("leaf", position)
        if depth > _MAX_DEPTH:
            raise ConversionError(f"a {kind.__name__} contains itself, or is nested more than {_MAX_DEPTH} deep")
        depth += 1
        if kind is dict:
            return ("dict", tuple([(walk(key, depth), walk(part, depth)) for key, part in item.items()]))
        if isinstance(item, tuple | list):
            return ("sequence", kind, tuple([walk(part, depth) for part in item]), attributes(item, depth))
        if isinstance(item, _CONSTANTS):
            return ("constant", kind, item)
        if isinstance(item, float | complex | np.generic):
            return ("number", kind, np.asarray(item).dtype, np.asarray(item).tobytes())  # -0.0 != 0.0, NaN == NaN
        if kind is slice:
            return ("slice", walk((item.start, item.stop, item.step), depth))
        if isinstance(item, dict):
            factory = item.default_factory if isinstance(item, defaultdict) else None
            return ("mapping", kind, walk(dict(item.items()), depth), attributes(item, depth), factory)
        if _is_plain_object(item):
            return ("object", kind, attributes(item, depth))
        raise ConversionError(
            f"a {kind.__module__}.{kind.__qualname__} cannot pass into or out of a graph; "
            "use tensors, scalars, strings, or containers and dataclasses of them"
        )

    def attributes(item: Any, depth: int) -> Layout:
        if type(item) in (tuple, list):
            return ()
        named = dict(getattr(item, "__dict__", {}))
        if dataclasses.is_dataclass(item):
            named |= {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        return tuple([(name, walk(part, depth)) for name, part in named.items()])

    layout = walk(value, 0)
    return leaves, layout


def _is_plain_object(item: Any) -> bool:
    """Whether the object can be rebuilt from its attributes alone."""
    if callable(item):
        return False
    if dataclasses.is_dataclass(item) or isinstance(item, SimpleNamespace):
        return True
    allocator: Any = type(item).__new__
    return allocator is object.__new__ and hasattr(item, "__dict__") and not getattr(item, "__slots__", None)


def unflatten(layout: Layout, leaves: Sequence[Any]) -> Any:
    """Builds objects without calling their constructors, which may compute or validate."""
    built: Any
    match layout:
        case ("leaf", position):
            return leaves[position]
        case ("constant", _, value):
            return value
        case ("number", kind, dtype, data):
            return kind(np.frombuffer(data, dtype)[0])
        case ("slice", bounds):
            return slice(*unflatten(bounds, leaves))
        case ("dict", items):
            return {unflatten(key, leaves): unflatten(part, leaves) for key, part in items}
        case ("sequence", kind, parts, named):
            values = [unflatten(part, leaves) for part in parts]
            if issubclass(kind, list):
                built = list.__new__(kind)
                list.extend(built, values)
            else:
                built = kind._make(values) if hasattr(kind, "_make") else kind(values)
        case ("mapping", kind, items, named, factory):
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            built = base.__new__(kind)
            for key, value in unflatten(items, leaves).items():
                base.__setitem__(built, key, value)
            if factory:
                built.default_factory = factory
        case ("object", kind, named):
            built = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)
    for name, part in named:
        object.__setattr__(built, name, unflatten(part, leaves))
    return built


def leaf_names(layout: Layout, prefix: str = "") -> dict[int, str]:
    """A name for each leaf from the path to it, such as `hidden_states_2`."""
    steps: list[tuple[Any, Layout]] = []
    match layout:
        case ("leaf", position):
            return {position: prefix}
        case ("dict", items) | ("mapping", _, ("dict", items), *_):
            steps = [(key[2] if key[0] == "constant" else index, part) for index, (key, part) in enumerate(items)]
        case ("sequence", kind, parts, _):
            steps = list(zip(getattr(kind, "_fields", range(len(parts))), parts, strict=True))
        case ("object", _, named):
            steps = list(named)
    names: dict[int, str] = {}
    for step, part in steps:
        names = leaf_names(part, f"{prefix}_{step}" if prefix else str(step)) | names
    return names
