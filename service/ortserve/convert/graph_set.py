"""The graphs that serve one module: found by call signature, made on demand, dropped when the module changes."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ortserve.convert.checked_graph import CallShapes, CheckedGraph, Placement
from ortserve.convert.conversion import Conversion, converting
from ortserve.convert.export import require_graph_types
from ortserve.convert.reference import Reference
from ortserve.convert.state import StateWatch
from ortserve.convert.structure import Layout, leaf_names
from ortserve.errors import ConversionError

MAX_GRAPHS = 8  # each holds its own copy of the weights


@dataclass
class _StateGraphs:
    """What was learnt about the module in one state. `graphs` is replaced, never edited, so readers need no lock."""

    watch: StateWatch
    graphs: tuple[tuple[Any, CheckedGraph], ...] = ()  # most recently used first
    failures: dict[Any, ConversionError] = field(default_factory=dict)


class GraphSet:
    def __init__(self, module: nn.Module, placement: Placement, retry_failures: bool) -> None:
        """Without `retry_failures`, a signature that failed once is not exported again at other shapes or weights."""
        self._module = module
        self._placement = placement
        self._retry_failures = retry_failures
        self._current: _StateGraphs | None = None

    def graph_for(self, layout: Layout, tensors: Sequence[torch.Tensor]) -> CheckedGraph:
        signature = (layout, tuple([(tensor.dtype, tensor.ndim, tensor.device) for tensor in tensors]))
        shapes: CallShapes = tuple([tensor.shape for tensor in tensors])
        current = self._current
        if current and not current.watch.changed():
            for index, (known, graph) in enumerate(current.graphs):
                if known == signature and graph.trusts(shapes):
                    if index:
                        self._put_first(current, signature, graph)
                    return graph
        with converting():
            return self._check_or_convert(signature, shapes, tensors)

    def _check_or_convert(self, signature: Any, shapes: CallShapes, tensors: Sequence[torch.Tensor]) -> CheckedGraph:
        layout = signature[0]
        current = self._for_current_state()
        expected = None
        for known, graph in current.graphs:
            verdict = known == signature and graph.trusts(shapes)
            if verdict is None:
                expected = expected or Reference(self._module).run(layout, tensors)
                verdict = graph.check(tensors, expected) is None
            if verdict:
                return graph
        key = (signature, shapes if self._retry_failures else None)
        failure = current.failures.get(key)
        if len(current.failures) >= MAX_GRAPHS and not failure:
            oldest = next(iter(current.failures))
            failure = None if self._retry_failures else current.failures[oldest]
            if self._retry_failures:
                del current.failures[oldest]
        if failure:
            raise ConversionError(*failure.args)
        try:
            require_graph_types(tensors)
            names = _input_names(self._module, layout)
            graph = Conversion(self._module, layout, tensors, names, self._placement).graph()
        except ConversionError as error:
            current.failures[key] = ConversionError(*error.args)  # drops the traceback and its module copy
            raise
        self._put_first(current, signature, graph)
        return graph

    def _for_current_state(self) -> _StateGraphs:
        old = self._current
        if old and not old.watch.changed():
            return old
        failures = old.failures if old and not self._retry_failures else {}
        self._current = _StateGraphs(StateWatch(self._module), failures=failures)
        return self._current

    @staticmethod
    def _put_first(current: _StateGraphs, signature: Any, graph: CheckedGraph) -> None:
        others = [entry for entry in current.graphs if entry[1] is not graph]
        current.graphs = ((signature, graph), *others[: MAX_GRAPHS - 1])


def _input_names(module: nn.Module, layout: Layout) -> list[str]:
    """Names graph inputs after `forward`'s parameters."""
    _, _, (args, kwargs), _ = layout
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # a builtin
        parameters = []
    positional = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    found = leaf_names(kwargs)
    for index, argument in enumerate(args[2]):
        found |= leaf_names(argument, positional[index] if index < len(positional) else f"args_{index}")
    count = 1 + max(leaf_names(layout), default=-1)
    names = [found.get(position, "") for position in range(count)]
    return [name if name and names.count(name) == 1 else f"{name}.{index}" for index, name in enumerate(names)]
