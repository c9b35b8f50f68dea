"""`ORTModule`: a module whose forward and backward passes run on ONNX Runtime."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from ortserve.convert.conversion import is_converting
from ortserve.convert.options import DebugOptions
from ortserve.convert.transparent import Transparent
from ortserve.errors import ConversionError
from ortserve.training.stage import Placed, Stage, root_cause
from ortserve.training.tracing import compile_module

_POLICY = "ORTMODULE_FALLBACK_POLICY"
_UNSUPPORTED = ("DEVICE", "DATA", "TORCH_MODEL", "ONNX_MODEL")
_FLAGS = [
    f"FALLBACK_{name}"
    for name in (
        "DISABLE",
        "FORCE_TORCH_FORWARD",
        "BAD_INITIALIZATION",
        *(f"UNSUPPORTED_{each}" for each in _UNSUPPORTED),
    )
]


def set_seed(seed: int) -> None:
    """Random numbers are drawn by PyTorch, so this is `torch.manual_seed`."""
    torch.manual_seed(seed)


def _read_policy() -> set[str]:
    flags = {flag.strip() for flag in os.environ.get(_POLICY, "").upper().split("|")} - {""}
    for flag in flags.difference(_FLAGS):
        raise ValueError(f"{_POLICY} holds {flag!r}; use {', '.join(_FLAGS)}")
    return flags


class _Runner:
    """The wrapper's own state, apart from the module's attributes. A copy or pickle of it starts cold."""

    def __init__(self, module: nn.Module, debug: DebugOptions, policy: set[str]) -> None:
        self.module = module
        self._debug = debug
        self._policy = policy
        self.placements: list[Placed] = []
        self._in_torch: dict[Any, Placed] = {}  # by kind of call: a model may trace in one and not in another
        self._compiled = compile_module(module, self._compile)
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runner, (self.module, self._debug, self._policy)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        switches = frozenset((name, value if isinstance(value, bool | None) else ...) for name, value in kwargs.items())
        mode = (self.module.training, torch.is_grad_enabled(), len(args), switches)
        reason = f"{_POLICY} says so"
        if mode not in self._in_torch and "FALLBACK_FORCE_TORCH_FORWARD" not in self._policy:
            calls = self._calls()
            try:
                return self._compiled(*args, **kwargs)
            except Exception as error:
                if self._calls() > calls:  # it was traced, and its graph has run or has said why not
                    raise
                reason = root_cause(error)
        result = self.module(*args, **kwargs)  # an error in the model or the call is the user's own, and no fallback
        if mode not in self._in_torch:
            self._fall_back(f"it cannot be traced as one graph: {reason}")
            self._in_torch[mode] = Placed("forward" if mode[1] else "inference", "torch", reason)
            self.placements.append(self._in_torch[mode])
        self._in_torch[mode].calls += 1
        return result

    def _calls(self) -> int:
        return sum(placed.calls for placed in self.placements)

    def _compile(self, graph: fx.GraphModule, name: str) -> Callable[..., Sequence[Any]]:
        stage = Stage(graph, name, self._debug, self._fall_back)
        self.placements.append(stage.placed)
        return stage

    def _fall_back(self, reason: str) -> None:
        name = type(self.module).__name__
        if "FALLBACK_DISABLE" in self._policy:
            raise ConversionError(f"{name} may not fall back to PyTorch under {_POLICY}, and {reason}")
        if not self._warned:
            self._warned = True
            warnings.warn(f"{name} falls back to PyTorch, because {reason}", stacklevel=2)


class ORTModule(Transparent):
    """Runs `module`'s forward and backward passes on ONNX Runtime. The loss and the optimiser stay in PyTorch.

    Each new graph is compared once with PyTorch. What cannot run on ONNX Runtime runs in PyTorch after one warning,
    or raises `ConversionError` if `ORTMODULE_FALLBACK_POLICY` was `FALLBACK_DISABLE` when the wrapper was made.
    """

    _ort_runner: _Runner

    def __init__(self, module: nn.Module, debug_options: DebugOptions | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if not isinstance(debug_options, DebugOptions | None):
            raise TypeError(f"debug_options must be DebugOptions, not {type(debug_options).__name__}")
        inner = module._ort_runner.module if isinstance(module, Transparent) else module
        super().__init__(_Runner(inner, debug_options or DebugOptions(), _read_policy()))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_converting.get():  # it is part of a larger model that is being traced
            return self._ort_runner.module(*args, **kwargs)
        return self._ort_runner.call(args, kwargs)

    @property
    def module(self) -> nn.Module:
        return self._ort_runner.module

    @property
    def placements(self) -> list[Placed]:
        """What has run where: each graph's `.stage`, `.provider`, `.calls`, and the `.reason` for a fallback."""
        return [replace(placed) for placed in self._ort_runner.placements if placed.calls]
