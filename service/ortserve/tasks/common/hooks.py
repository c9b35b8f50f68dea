"""A user's `encode` and `decode`, around a model's task."""

import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import orjson

from ortserve.errors import InvalidInputError, SourceError, first_line
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Cost, Encoded, Task, View
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.values import CutShort


def import_hooks(file: Path) -> ModuleType:
    """A new module each time, since several models and versions each have a hooks.py."""
    module = sys.modules["ortserve_hooks"] = ModuleType("ortserve_hooks")  # dataclasses look their module up
    module.__file__ = str(file)
    try:
        exec(compile(file.read_bytes(), file.name, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise SourceError(
            f"importing {file.name} failed: {first_line(error)}. It runs in the server, without the files beside it"
        ) from error
    if not any(callable(getattr(module, name, None)) for name in ("encode", "decode")):
        raise SourceError(f"{file.name} must define encode(value), decode(prediction), or both")
    return module


class Hooked(Task[Any]):
    least_cost = Cost.LIGHT
    signature = Signature((column("input"),), (column("output"),), takes="json")

    def __init__(self, task: Task[Any], hooks: ModuleType) -> None:
        self.interface = task.interface
        self.limits = task.limits
        self.sends_bytes = task.sends_bytes
        self.usual_queue_seconds = task.usual_queue_seconds
        self._task = task
        self.parameters = task.parameters
        self.view = View(form="audio" if task.view.form == "audio" else "image") if task.takes_files else View()
        self._encode = getattr(hooks, "encode", None)
        self._decode = getattr(hooks, "decode", None)
        self.takes_files = task.takes_files or bool(self._encode)
        self._decode_takes_input = self._decode and _needs_two_arguments(self._decode)
        self._cores = threading.Semaphore(usable_cores())  # hooks have many threads, and the task's work needs memory
        self._example = getattr(hooks, "EXAMPLE", None)

    def split(self, inputs: Any) -> Sequence[Any]:
        return super().split(inputs) if self._encode else self._task.split(inputs)

    def cost(self, values: Sequence[Any], parameters: Any) -> Cost:
        return super().cost(values, parameters) if self._encode else self._task.cost(values, parameters)

    def expected_tokens(self, values: Sequence[Any], parameters: Any) -> int | None:
        return None if self._encode else self._task.expected_tokens(values, parameters)

    def encode(self, value: Any, parameters: Any) -> Encoded:
        try:
            for_task = self._encode(value) if self._encode else value
        except (Exception, SystemExit) as error:
            raise InvalidInputError(
                f"encode in the model's hooks.py refused this input: {first_line(error, 200)}"
            ) from error
        with self._cores:
            encoded = self._task.encode(for_task, parameters)
        return replace(encoded, notes=(encoded, value))

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: Any) -> Any:
        for_task, value = encoded.notes
        with self._cores:
            prediction = self._task.decode(outputs, for_task, parameters)
        if isinstance(prediction, Encoded):
            return replace(prediction, notes=(prediction, value))
        if isinstance(prediction, CutShort):
            return CutShort(self._decoded(prediction.prediction, value))
        return self._decoded(prediction, value)

    def _decoded(self, prediction: Any, value: Any) -> Any:
        if not self._decode:
            return prediction
        try:
            return _as_json(self._decode(prediction, value) if self._decode_takes_input else self._decode(prediction))
        except (StopIteration, SystemExit) as error:  # the first would never reach the waiting request
            raise RuntimeError(f"decode raised {type(error).__name__}") from error

    def example(self) -> Any:
        if self._example is not None:
            return [self._example]
        return None if self._encode else self._task.example()


def _needs_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    return False


def _as_json(value: Any) -> Any:
    """Raises unless `value` survives as JSON, which would write NaN as null."""
    if isinstance(value, dict):
        return {key if isinstance(key, str) else str(_as_json(key)): _as_json(each) for key, each in value.items()}
    if is_dataclass(value):
        return {field.name: _as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if isinstance(value, float) and not np.isfinite(value):
        raise InvalidInputError("the model's decode gives NaN or infinity for this input")
    orjson.dumps(value)
    return value
