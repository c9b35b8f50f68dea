"""PyTorch's answer to a call, from a private copy of the module."""

import copy
import threading
from collections.abc import Iterable, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from ortserve.convert.state import attributes, summarise
from ortserve.convert.structure import Layout, flatten, unflatten
from ortserve.errors import ConversionError, first_line
from ortserve.torch_internals import tensor_version

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class Outcome(NamedTuple):
    """What a call returned, and the new value of each argument tensor that it changed in place."""

    result: Any
    changed_inputs: dict[int, torch.Tensor]


class Reference:
    """Checks and exports run on a copy in eval mode, so the user's module keeps its mode and state throughout."""

    def __init__(self, module: nn.Module) -> None:
        self.module = _eval_copy(module)
        self._state = summarise(self.module)
        self._versions = self._weight_versions()

    def run(self, layout: Layout, tensors: Sequence[torch.Tensor]) -> Outcome:
        """Leaves `tensors` alone. An exception from the module itself passes through."""
        copies = [tensor.detach().clone() for tensor in tensors]
        versions = [tensor_version(each) for each in copies]
        call = unflatten(layout, copies)
        result = self.module(*call[0], **call[1])
        leaves, layout_after = flatten(call)
        if layout_after != layout or any(now is not then for now, then in zip(leaves, copies, strict=True)):
            raise ConversionError("forward changes a list, dict or object that it was given, which a graph cannot do")
        changed = {}
        for position, (after, before) in enumerate(zip(copies, tensors, strict=True)):
            if after.shape != before.shape:
                raise ConversionError("forward reshapes one of its inputs in place, which a graph cannot do")
            if tensor_version(after) != versions[position] or not torch.allclose(
                after, before, rtol=0, atol=0, equal_nan=True
            ):
                changed[position] = after
        return Outcome(result, changed)

    def changed_attributes(self) -> list[str]:
        """What the runs since the last call of this method changed. Raises if that includes a weight or buffer."""
        before = self._state
        self._state = summarise(self.module)
        changed = sorted(path for path in before | self._state if before.get(path) != self._state.get(path))
        for name, version in self._weight_versions().items():
            if name in changed or version != self._versions.get(name):
                raise ConversionError(f"forward changes the buffer or parameter {name!r}; a graph keeps no state")
        return changed

    def _weight_versions(self) -> dict[str, int]:
        return {
            name: tensor_version(tensor)
            for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers())
        }


def _eval_copy(module: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {}
    closures = []
    for _, value in attributes(module):
        if nn.parameter.is_lazy(value):
            raise ConversionError("the module has lazy parameters: call it once in PyTorch to initialise them")
        if isinstance(value, torch.Tensor) and not value.is_leaf:  # deepcopy refuses these; weight_norm leaves one
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, _LOCKS):
            memo[id(value)] = type(value)() if isinstance(value, _LOCKS[1]) else threading.Lock()
        elif isinstance(value, FunctionType) and value.__closure__ and id(value) not in memo:
            memo[id(value)] = _with_own_cells(value)
            closures.append(memo[id(value)])
    try:
        twin = copy.deepcopy(module, memo)
    except Exception as error:
        raise ConversionError(f"the module cannot be copied for checking: {first_line(error)}") from error
    # deepcopy shares functions, so a `lambda x: self.dropout(x)` would still call the original module.
    for function in closures:
        for cell in function.__closure__:
            if not _is_empty(cell):
                cell.cell_contents = memo.get(id(cell.cell_contents), cell.cell_contents)
    _put_in_place({key: value for key, value in memo.items() if isinstance(value, FunctionType)}, memo.values())
    twin.eval()
    return twin


def _put_in_place(functions: dict[int, FunctionType], copies: Iterable[Any]) -> None:
    """Swaps our copies of functions into `copies`. From Python 3.14, deepcopy does not find functions in its memo."""
    for copied in copies if functions else ():
        holder = copied if isinstance(copied, dict | list) else getattr(copied, "__dict__", {})
        for key, value in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
            if id(value) in functions:
                holder[key] = functions[id(value)]


def _with_own_cells(function: FunctionType) -> FunctionType:
    cells = tuple(
        CellType() if _is_empty(cell) else CellType(cell.cell_contents) for cell in function.__closure__ or ()
    )
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__dict__.update(function.__dict__)
    return twin


def _is_empty(cell: CellType) -> bool:
    return bool(cell == CellType())
