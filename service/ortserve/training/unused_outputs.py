"""Keeps outputs that the loss does not use out of a backward pass.

A traced backward graph takes a gradient for every output, and gets zeros for those. Zero times infinity would make
other gradients NaN, and a weight that PyTorch leaves without a gradient would get zeros, and decay.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from ortserve.torch_internals import is_gradient_input

aten = torch.ops.aten

_JOINS = (aten.add.Tensor, aten.cat.default, aten.stack.default)  # where gradients from several paths meet
_incoming = threading.local()


def record_gradients(gradients: Sequence[torch.Tensor | None]) -> None:
    """A hook for the call's autograd node. It sees the gradients before zeros take the place of missing ones."""
    _incoming.gradients = gradients


class PrunedBackward:
    """Called as `graph` would be. `compile_graph` gets a version of it for each set of unused outputs that occurs."""

    def __init__(
        self, graph: fx.GraphModule, compile_graph: Callable[[fx.GraphModule], Callable[..., Sequence[Any]]]
    ) -> None:
        inputs = graph.graph.find_nodes(op="placeholder")
        self._tangents = {node.name: index for index, node in enumerate(inputs) if is_gradient_input(node)}
        self._compiled = cache(lambda *unused: compile_graph(_pruned(graph, *unused)))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        arrived = vars(_incoming).pop("gradients", ())
        if len(self._tangents) < 2 or all(each is not None for each in arrived):
            return self._compiled(frozenset(), False)(*inputs)
        zeros = frozenset(name for name, index in self._tangents.items() if not inputs[index].any())
        # A gradient that really is zero cannot be told from a filled-in one, and then every weight gets one.
        return self._compiled(zeros, all(each is None or each.any() for each in arrived))(*inputs)


def _pruned(traced: fx.GraphModule, tangents: frozenset[str], drop_results: bool) -> fx.GraphModule:
    graph = copy.deepcopy(traced.graph)
    unused: set[fx.Node] = set()
    used: set[fx.Node] = set()

    def zeros_if_unused(node: fx.Node) -> fx.Node:
        if node not in unused:
            return node
        zeros = graph.call_function(aten.zeros_like.default, (node,))
        zeros.meta["val"] = node.meta["val"]
        return zeros

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.op == "output":
                node.args = fx.map_arg(
                    node.args, lambda each: None if drop_results and each in unused else zeros_if_unused(each)
                )
            elif is_gradient_input(node):
                (unused if node.name in tangents else used).add(node)
            elif isinstance(node.meta.get("val"), torch.SymInt | int):
                continue
            elif not used.isdisjoint(node.all_input_nodes):
                used.add(node)
                if node.target in _JOINS:
                    node.args = fx.map_arg(node.args, zeros_if_unused)
            elif not unused.isdisjoint(node.all_input_nodes):
                unused.add(node)
    return fx.GraphModule(traced, graph)
