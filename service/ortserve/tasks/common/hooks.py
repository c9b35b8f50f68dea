"""A user's `encode` and `decode`, around a model's task."""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from ortserve.config.source import HOOKS_FILE
from ortserve.errors import InvalidInputError, SourceError, first_line
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Cost, Encoded, Task, View
from ortserve.tasks.common.own_code import OwnCode
from ortserve.tasks.common.own_format import as_json, takes_parameters, with_own_parameters
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.values import CutShort


def import_hooks(code: OwnCode) -> ModuleType:
    module = code.run(HOOKS_FILE)
    if not any(callable(getattr(module, name, None)) for name in ("encode", "decode")):
        raise SourceError(f"{HOOKS_FILE} must define encode(value), decode(prediction), or both")
    for name in ("encode", "decode"):
        if inspect.iscoroutinefunction(getattr(module, name, None)):
            raise SourceError(f"{HOOKS_FILE}: {name} cannot be async; it runs in a thread, so use a plain `def`")
    return module


class Hooked(Task[Any]):
    least_cost = Cost.LIGHT
    signature = Signature((column("input"),), (column("output"),), takes="json")

    def __init__(self, task: Task[Any], code: OwnCode) -> None:
        hooks = import_hooks(code)
        self.own_code = code
        self.interface = task.interface
        self.limits = task.limits
        self.sends_bytes = task.sends_bytes
        self.usual_queue_seconds = task.usual_queue_seconds
        self._task = task
        self.parameters = with_own_parameters(hooks, task.parameters)
        self.view = View(form="audio" if task.view.form == "audio" else "image") if task.takes_files else View()
        self._encode = _bound(hooks, "encode")
        self._decode = _bound(hooks, "decode")
        self.takes_files = task.takes_files or bool(self._encode)
        self._decode_takes_input = self._decode and _takes_input(hooks)
        # Of the many hook threads, only this many run the task at once, to bound memory.
        self._cores = threading.Semaphore(usable_cores())
        self.own_example = getattr(hooks, "EXAMPLE", None)

    def split(self, inputs: Any) -> Sequence[Any]:
        return super().split(inputs) if self._encode else self._task.split(inputs)

    def cost(self, values: Sequence[Any], parameters: Any) -> Cost:
        return super().cost(values, parameters) if self._encode else self._task.cost(values, parameters)

    def expected_tokens(self, values: Sequence[Any], parameters: Any) -> int | None:
        return None if self._encode else self._task.expected_tokens(values, parameters)

    def encode(self, value: Any, parameters: Any) -> Encoded:
        try:
            for_task = self._encode(value, parameters=parameters) if self._encode else value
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
            return CutShort(self._decoded(prediction.prediction, value, parameters))
        return self._decoded(prediction, value, parameters)

    def _decoded(self, prediction: Any, value: Any, parameters: Any) -> Any:
        if not self._decode:
            return prediction
        try:
            arguments = (prediction, value) if self._decode_takes_input else (prediction,)
            return as_json(self._decode(*arguments, parameters=parameters), "decode")
        except (StopIteration, SystemExit) as error:  # a StopIteration would never reach the waiting request
            raise RuntimeError(f"decode raised {type(error).__name__}") from error

    def example(self) -> Any:
        if self.own_example is not None:
            return [self.own_example]
        return None if self._encode else self._task.example()


def _bound(hooks: ModuleType, name: str) -> Callable[..., Any] | None:
    """Returns the hook, wrapped if needed so that it always accepts the keyword `parameters`."""
    if not (hook := getattr(hooks, name, None)) or takes_parameters(hook, hooks):
        return hook
    return lambda *arguments, parameters: hook(*arguments)


def _takes_input(hooks: ModuleType) -> bool:
    """Whether `decode` needs a second argument."""
    try:
        keywords = {"parameters": None} if takes_parameters(hooks.decode, hooks) else {}
        inspect.signature(hooks.decode).bind(None, **keywords)
    except TypeError:
        return True
    return False
