"""Traces a module's forward and backward passes into fx graphs."""

import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ortserve import torch_internals
from ortserve.convert.shape_guards import ShapeAssumptions
from ortserve.graph.guards import Guard
from ortserve.training.dropout import refuse_native_dropout
from ortserve.training.operators import decompositions
from ortserve.training.unused_outputs import PrunedBackward, record_gradients

Compiler = Callable[[fx.GraphModule, str], Callable[..., Sequence[Any]]]

_MAX_GRAPHS = 64


@contextmanager
def _plain_attention() -> Iterator[None]:
    """The fused kernels have no ONNX form."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def _watch_gradients(result: Any, first_node: int) -> None:
    """Finds the autograd node of the call that made `result`. Only views lie between the two."""
    for tensor in torch_internals.tree_leaves(result):
        node = getattr(tensor, "grad_fn", None)
        while node and torch_internals.autograd_node_number(node) >= first_node and node.next_functions:
            if torch_internals.is_compiled_autograd_node(node):
                node.register_prehook(record_gradients)
                return
            node = node.next_functions[0][0]


def compile_module(module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
    """Traces whole calls, or raises. `compiler` gets each graph and its stage: forward, backward or inference."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    # torch keeps graphs, their limit and which sizes vary by code object, and wrappers must not share those.
    code = call.__code__.replace(co_name=f"call_{uuid.uuid4().hex}")
    backend = torch_internals.autograd_backend(
        forward=lambda graph: compiler(graph, "forward"),
        backward=lambda graph: PrunedBackward(graph, lambda version: compiler(version, "backward")),
        inference=lambda graph: compiler(graph, "inference"),
        decompositions=decompositions(),
    )

    def checked_backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        refuse_native_dropout(graph)
        return backend(graph, examples)

    function = FunctionType(code, globals(), closure=call.__closure__)
    compiled = torch.compile(function, backend=checked_backend, fullgraph=True)

    # By prefix, since transformers adds its own, such as `warning_once`.
    logs = {each for name, each in vars(logging.Logger).items() if name.startswith(("debug", "info", "warn"))}
    settings = torch_internals.compile_settings(_MAX_GRAPHS, ignored_log_methods=logs)

    def run(*args: Any, **kwargs: Any) -> Any:
        first_node = torch_internals.next_autograd_node_number()
        dynamo_settings, autograd_settings = settings()
        with dynamo_settings, autograd_settings, _plain_attention():
            result = compiled(*args, **kwargs)
        _watch_gradients(result, first_node)
        return result

    return run


class Trace(NamedTuple):
    graph: fx.GraphModule
    assumptions: ShapeAssumptions
    branches: list[Guard]  # what the model's own code asked about sizes; the graph holds only those answers


def trace(
    function: Callable[..., Any], state: Sequence[torch.Tensor], batch: dict[str, torch.Tensor], gradients: bool
) -> Trace:
    """`function(*state, *batch)`, with only the batch's sizes free.

    With `gradients`, those of its first result follow its results, for each of `state` that requires one.
    """

    class Function(nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            return function(*tensors)

    mode, fixed, free = torch_internals.fake_inputs(state, list(batch.values()))
    assumptions = ShapeAssumptions(list(batch), free)
    sizes: list[Any] = [size for tensor in free for size in tensor.shape if isinstance(size, torch.SymInt)]
    with mode, _plain_attention():
        graph = torch_internals.export_with_autograd(Function(), (*fixed, *free), decompositions(), gradients)
    conditions = torch_internals.ShapeEnvironment(sizes[0]).guards() if sizes else ()
    try:
        branches = [assumptions.translate(condition) for condition, asked_by_torch in conditions if not asked_by_torch]
    except KeyError:  # an operation that a guard cannot hold
        branches = assumptions.guards(ignore_strides=True)
    return Trace(graph, assumptions, branches)
