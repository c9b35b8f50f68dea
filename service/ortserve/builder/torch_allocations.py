"""Reports what a PyTorch module allocates in a run."""

import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ortserve.runtime.allocations import Allocation
from ortserve.torch_internals import tree_leaves, watching_operators

_FUSED_RECURRENT = ("aten.mkldnn_rnn_layer.default", "aten._cudnn_rnn.default")
_GATES = 4  # an LSTM's gates, each as large as its output, which the fused operators allocate internally


def allocations_of(run: Callable[[], Any]) -> list[Allocation]:
    recorder = _Recorder()
    with watching_operators(recorder.note):
        results = run()
    return recorder.finish(results)


class _Recorder:
    def __init__(self) -> None:
        self._step = 0
        self._ended: list[Allocation] = []
        self._held: dict[int, tuple[Allocation, Any]] = {}  # by the id of its storage, and with a weak reference to it

    def note(self, operator: Any, arguments: Any, results: Any) -> None:
        self._step += 1
        given = _storages(arguments)  # a view, or a result in place, takes no memory
        for position, (key, storage) in enumerate(_storages(results).items()):
            if key not in given and key not in self._held:
                allocation = Allocation((operator, position, _call_stack()), storage.nbytes(), self._step, 0, False)
                self._held[key] = allocation, weakref.ref(storage, lambda _, key=key: self._end(key))  # type: ignore[misc]
        if str(operator) in _FUSED_RECURRENT:
            gates = Allocation((operator, _call_stack()), _GATES * results[0].nbytes, self._step, self._step, False)
            self._ended.append(gates)

    def finish(self, results: Any) -> list[Allocation]:
        returned = _storages(results)
        for key in list(self._held):
            self._end(key, is_result=key in returned)
        return self._ended

    def _end(self, key: int, is_result: bool = False) -> None:
        if held := self._held.pop(key, None):
            self._ended.append(held[0]._replace(last_held=self._step, is_result=is_result))


def _storages(structure: Any) -> dict[int, torch.UntypedStorage]:
    tensors = [each for each in tree_leaves(structure) if isinstance(each, torch.Tensor)]
    storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided]
    return {id(storage): storage for storage in storages}


def _call_stack() -> Hashable:
    """A hash of the call stack, from the model's entry down to the current instruction."""
    places = []
    frame = inspect.currentframe()
    while frame and frame.f_code is not allocations_of.__code__:
        places.append((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(places))
