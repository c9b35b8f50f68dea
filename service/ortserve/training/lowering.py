"""Splits a traced graph into what ONNX Runtime computes, and the views that PyTorch then takes of the results.

ONNX has no strides, but autograd relies on them: it rebuilds a result that is a view from its offset and strides. So
each tensor crosses over in the order in which it lies in memory, and views stay views. That also saves copies.
"""

import copy
import operator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import fx

from ortserve.training.operators import is_view, to_onnx
from ortserve.training.randomness import Draw, lift_draws
from ortserve.training.strides import inverse, memory_order

aten = torch.ops.aten


@dataclass
class Lowered:
    draws: list[Draw]  # these follow the graph's own inputs
    input_orders: list[list[int] | None]  # the permutation in which `core` takes each input
    core: fx.GraphModule
    views: fx.GraphModule  # from the inputs and the core's results, to the graph's results


def lower(traced: fx.GraphModule) -> Lowered:
    graph = copy.deepcopy(traced.graph)
    draws = lift_draws(graph)
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    views, computed = _split_off_views(graph, inputs)
    results = []
    with graph.inserting_before(graph.output_node()):
        for node in computed:
            order = _memory_order(node)
            results.append(_permuted(graph, node, order) if order else node)
    graph.output_node().args = (results,)
    orders = list(map(_memory_order, inputs))
    with graph.inserting_before(inputs[-1].next):
        for node, order in zip(inputs, orders, strict=True):
            if order:
                users = list(node.users)
                node.meta["val"] = node.meta["val"].permute(order)
                restored = _permuted(graph, node, inverse(order))
                for user in users:
                    user.replace_input_with(node, restored)
    graph.eliminate_dead_code()
    return Lowered(draws, orders, fx.GraphModule(traced, graph), fx.GraphModule(traced, views))


def onnx_model(graph: fx.GraphModule) -> ir.Model:
    """With inputs `input-0`, `input-1` and so on, and outputs likewise."""
    own = copy.deepcopy(graph.graph)
    for node in own.find_nodes(op="call_function", target=aten.expand.default):
        source: Any = node.args[0]
        if str(source.meta["val"].shape) == str(node.meta["val"].shape):  # as before each bmm; ONNX's would copy
            node.target = aten.alias.default
            node.args = (source,)
            node.kwargs = {}
    model = to_onnx(fx.GraphModule(graph, own))
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.OutputFixPass(),
        passes.ClearMetadataAndDocStringPass(),
    )(model)
    for kind, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for index, value in enumerate(values):
            value.name = f"{kind}-{index}"
    passes.NameFixPass()(model)
    return model


def _split_off_views(graph: fx.Graph, inputs: list[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
    views = fx.Graph()
    computed = []
    copies = {node: views.placeholder(node.name) for node in inputs}
    last_input = copies[inputs[-1]]

    def copied(node: Any) -> fx.Node:
        nonlocal last_input
        if node in copies:
            return copies[node]
        picks_a_view = node.target is operator.getitem and is_view(node.args[0].target)
        is_size = (
            isinstance(node.meta.get("val"), torch.SymInt | int) and node.target is not aten._local_scalar_dense.default
        )
        if is_view(node.target) or picks_a_view or is_size or node.op == "get_attr":
            copies[node] = views.node_copy(node, copied)
            return copies[node]
        computed.append(node)
        with views.inserting_after(last_input):
            copies[node] = last_input = views.placeholder(node.name)
        if order := _memory_order(node):
            copies[node] = views.call_function(aten.permute.default, (last_input, inverse(order)))
        return copies[node]

    views.output(fx.map_arg(graph.output_node().args[0], copied))
    return views, computed


def _memory_order(node: fx.Node) -> list[int] | None:
    return memory_order(node.meta.get("val"))


def _permuted(graph: fx.Graph, node: fx.Node, order: list[int]) -> fx.Node:
    permuted = graph.call_function(aten.permute.default, (node, order))
    permuted.meta["val"] = node.meta["val"].permute(order)
    return permuted
