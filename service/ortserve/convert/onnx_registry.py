"""Spares torch.onnx.export from parsing the source of onnxscript's operator library again for every export.

That is more than half of a small model's export.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from onnxscript.function_libs.torch_lib import registration

from ortserve import torch_internals

_NOT_IN_TORCH_OPS = ("_operator", "math", "internal")
_registries: dict[Hashable, tuple[Hashable, Any]] = {}  # by the reader's arguments


def cached_onnx_registry() -> AbstractContextManager[None]:
    """Each export gets its own copy, so our translations never reach a later export by the host program."""
    read = torch_internals.stock_onnx_registry_reader()

    def read_once(*args: Any, **kwargs: Any) -> Any:
        key = (args, tuple(kwargs.items()))
        if key not in _registries or _registries[key][0] != _library_contents():
            registry = read(*args, **kwargs)
            _registries[key] = (_library_contents(), registry)
        return torch_internals.copy_onnx_registry(_registries[key][1])

    return torch_internals.onnx_registry_reader(read_once)


def _library_contents() -> Hashable:
    """Changes when a translation is registered, or when a package such as torchvision loads operators that have one."""
    return tuple(
        (name, *map(id, (*functions.overloads, *functions.complex)), _is_loaded(name))
        for name, functions in registration.default_registry.items()
    )


def _is_loaded(qualified_name: str) -> bool:
    namespace, _, name = qualified_name.partition("::")
    return namespace in _NOT_IN_TORCH_OPS or hasattr(getattr(torch.ops, namespace), name.partition(".")[0])
