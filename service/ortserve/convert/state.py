"""Notices changes to a module: an exported graph holds its weights and attributes as they were."""

import logging
import pickle
import random
from collections.abc import Container, Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from operator import eq, getitem, is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook

from ortserve.torch_internals import MODULE_FORWARD_CONTAINERS, hooks_registered, tensor_version

# torch's own bookkeeping, and `training`: graphs are always of eval mode.
_IGNORED = frozenset(vars(nn.Module())) | {"_is_hf_initialized"}
# Half of a transformer's modules are these, and in eval mode their `forward` reads none of this.
_UNREAD_IN_EVAL = {nn.Linear: ("in_features", "out_features"), nn.Dropout: ("p", "inplace")}
_SCALARS = (bool, int, float, str)
_MAX_DEPTH = 4
_MAX_ITEMS = 256  # of a larger plain container, such as a vocabulary, only the length is watched
_MAX_ARRAY_BYTES = 2**16
_NUMERIC_STATE = (np.ndarray, np.generic, random.Random, np.random.Generator, np.random.RandomState)


class _Attributes:
    """Stands in for the `__dict__` of an object that keeps its attributes elsewhere."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __len__(self) -> int:
        return 0


def _containers(module: nn.Module) -> Iterator[tuple[str, Any, list[Any]]]:
    """Yields (path, container, keys) for each dict, list and tuple that holds the module's state."""
    seen: set[int] = set()

    def visit(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any, list[Any]]]:
        if id(value) in seen or isinstance(value, torch.Tensor | ModuleType | logging.Logger):
            return
        seen.add(id(value))
        groups: list[tuple[Any, list[Any]]]
        if isinstance(value, nn.Module):
            own = vars(vars(value)["_ort_runner"].module if "_ort_runner" in vars(value) else value)  # a wrapper
            groups = [
                (own, [key for key in own if key not in _IGNORED and key not in _UNREAD_IN_EVAL.get(type(value), ())])
            ]
            groups += [(own[name], list(own[name].keys())) for name in MODULE_FORWARD_CONTAINERS]
            depth = 0
        elif depth > _MAX_DEPTH:
            return
        elif isinstance(value, dict | list | tuple):
            groups = [
                (
                    value,
                    list(value if isinstance(value, dict) else range(len(value))) if len(value) <= _MAX_ITEMS else [],
                )
            ]
        elif isinstance(value, partial):
            groups = [(_Attributes(value), ["func", "args", "keywords"])]
        elif is_dataclass(value) and not hasattr(value, "__dict__"):
            groups = [(_Attributes(value), [each.name for each in fields(value) if hasattr(value, each.name)])]
        elif not isinstance(value, type) and isinstance(getattr(value, "__dict__", None), dict) and vars(value):
            groups = [(vars(value), list(vars(value)))]
        else:
            return
        for container, keys in groups:
            yield path, container, keys
            for key in keys:
                yield from visit(f"{path}{key}.", container[key], depth + 1)

    return visit("", module, 0)


class _RegistrationCounter:
    """Counts each parameter, buffer, submodule and hook that any module in the process gains."""

    def __init__(self) -> None:
        self._count = 0
        module_hooks.register_module_parameter_registration_hook(self._note)
        module_hooks.register_module_buffer_registration_hook(self._note)
        module_hooks.register_module_module_registration_hook(self._note)

    def _note(self, *registered: Any) -> None:
        self._count += 1

    def total(self) -> int:
        return self._count + hooks_registered()


def _note_fused_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """Raises the versions of a fused optimiser's parameters, which it changes in place without doing so."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version([each for each in group["params"] if each.grad is not None])


_registrations = _RegistrationCounter()
register_optimizer_step_post_hook(_note_fused_step)


class StateWatch:
    """A snapshot that is cheap to check on every call.

    Inference has just flushed the processor's caches, so the cost is in how many objects are touched. Hence flat lists
    walked by C loops, and no look at the many empty registries unless something was registered somewhere.
    """

    def __init__(self, module: nn.Module) -> None:
        self._registered = _registrations.total()
        found = list(_containers(module))
        registries = {
            id(vars(each)[name])
            for each in module.modules()
            for name in MODULE_FORWARD_CONTAINERS
            if name != "_modules"
        }
        registries |= {id(each._modules) for each in module.modules() if not each._modules}
        self._registries = [container for _, container, _ in found if id(container) in registries]
        self._registry_lengths = list(map(len, self._registries))
        self._containers = [container for _, container, _ in found if id(container) not in registries]
        self._lengths = list(map(len, self._containers))
        self._owners = [container for _, container, keys in found for _ in keys]
        self._keys = [key for _, _, keys in found for key in keys]
        self._values: list[Any] = list(map(getitem, self._owners, self._keys))
        tensors = [
            value for value in self._values if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
        ]
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = list(map(tensor_version, self._versioned))
        # `.to()`, `.half()` and `.data = ...` swap the memory under a parameter and leave its version alone.
        self._stored = [tensor for tensor in tensors if tensor.layout is torch.strided]
        self._addresses = list(map(torch.Tensor.data_ptr, self._stored))
        self._sets = [value for value in self._values if isinstance(value, set) and len(value) <= _MAX_ITEMS]
        self._members = list(map(frozenset, self._sets))
        self._arrays = [
            each for each in self._values if isinstance(each, np.ndarray) and each.nbytes <= _MAX_ARRAY_BYTES
        ]
        self._bytes = list(map(np.ndarray.tobytes, self._arrays))

    def changed(self) -> bool:
        if (registered := _registrations.total()) != self._registered:
            if list(map(len, self._registries)) != self._registry_lengths:
                return True
            self._registered = registered
        try:
            return (
                list(map(len, self._containers)) != self._lengths
                or list(map(tensor_version, self._versioned)) != self._versions
                or list(map(torch.Tensor.data_ptr, self._stored)) != self._addresses
                or not all(map(eq, self._sets, self._members))
                or list(map(np.ndarray.tobytes, self._arrays)) != self._bytes
                or not (
                    all(map(is_, map(getitem, self._owners, self._keys), self._values))
                    or all(map(_same_value, map(getitem, self._owners, self._keys), self._values))
                )
            )
        except LookupError:
            return True


def _same_value(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _SCALARS) and repr(now) == repr(then))


def summarise(module: nn.Module) -> dict[str, Any]:
    """The module's state by value, keyed by path, for telling what a `forward` changed."""
    summary: dict[str, Any] = {}
    for path, container, keys in _containers(module):
        if not keys and len(container):
            summary.setdefault(path.rstrip("."), len(container))
        for key in keys:
            value = container[key]
            if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_quantized:
                summary[f"{path}{key}"] = (value.shape, repr(value.sum().item()))
            elif isinstance(value, set):
                summary[f"{path}{key}"] = frozenset(value)
            elif isinstance(value, _NUMERIC_STATE):
                summary[f"{path}{key}"] = hash(pickle.dumps(value))
            else:
                summary[f"{path}{key}"] = repr(value) if isinstance(value, _SCALARS) else type(value)
    return summary


def attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The path and value of each attribute, including those inside submodules, containers and plain objects."""
    for path, container, keys in _containers(module):
        yield from ((f"{path}{key}", container[key]) for key in keys)


def overwrite_attributes(module: nn.Module, paths: Container[str]) -> None:
    """Replaces these attributes of a private copy with something useless, to see whether `forward` reads them."""
    for path, container, keys in list(_containers(module)):
        for key in keys:
            if f"{path}{key}" in paths and isinstance(container, dict | list):
                container[key] = object()
