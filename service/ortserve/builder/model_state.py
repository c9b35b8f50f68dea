"""Sums up what a user's loaded model holds, to tell whether two loads gave the same one."""

import hashlib
import os
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ortserve.convert.state import attributes


class ModelState(NamedTuple):
    """Both dicts are keyed by the path of an attribute, such as `model.encoder.weight`."""

    tensors: dict[str, str]  # a hash of each
    others: dict[str, str]


def state_of(model: nn.Module, modules: Iterable[ModuleType]) -> ModelState:
    """Includes the global variables of the user's `modules`, which `forward` may read."""
    holder = nn.Module()
    holder.model = model
    for module in modules:
        variables = {name: value for name, value in vars(module).items() if not name.startswith("__")}
        vars(holder)[module.__name__] = variables
    # A scripted module keeps its weights where `attributes` does not look.
    values = dict(attributes(holder)) | holder.state_dict()
    state = ModelState({}, {})
    for path, value in values.items():
        if isinstance(value, torch.Tensor | np.ndarray):
            state.tensors[path] = _hash(value)
        else:
            state.others[path] = _described(value)
    return state


def _hash(values: torch.Tensor | np.ndarray[Any, Any]) -> str:
    content: bytes | memoryview
    if isinstance(values, np.ndarray):
        content = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    elif nn.parameter.is_lazy(values) or values.is_meta:
        return ""
    else:
        dense = values.detach().dequantize() if values.is_quantized else values.detach().to_dense()
        content = dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    return f"{values.dtype} {list(values.shape)} {hashlib.sha256(content).hexdigest()}"


def _described(value: Any) -> str:
    """A string that may be a file path is described only by its type, so that a moved model keeps its id.

    What was read from that path still counts.
    """
    if isinstance(value, bool | int | float | np.generic) or (isinstance(value, str) and os.sep not in value):
        return repr(value)
    return value.__qualname__ if isinstance(value, FunctionType | type) else type(value).__qualname__
