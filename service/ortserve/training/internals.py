"""Every private part of torch that training uses. When a new torch breaks training, the mend belongs here."""

import logging
import operator
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
import torch._dynamo.config
import torch._functorch.config
from torch import fx, nn
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _compiling_state_context
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.aot_autograd import aot_export_module
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.onnx._internal.exporter import _core, _decomp, _dispatching, _fx_passes, _ir_passes, _registration
from torch.utils._pytree import tree_leaves

from ortserve.convert.export import quiet, require_graph_types
from ortserve.convert.shape_guards import ShapeAssumptions
from ortserve.convert.translations import TRANSLATIONS
from ortserve.errors import ConversionError
from ortserve.training.dropout import DROPOUT_DECOMPOSITIONS, refuse_native_dropout
from ortserve.training.translations import TRAINING_TRANSLATIONS
from ortserve.training.unused import Backward, note_gradients

aten = torch.ops.aten
Compiler = Callable[[fx.GraphModule, str], Callable[..., Sequence[Any]]]

OPSET = 18
_MOST_GRAPHS = 64
# The exporter's own versions are written for inference: batch norm ignores `training`, and the loss's total weight is
# a dummy that would scale every gradient.
_ALWAYS_DECOMPOSED = [
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._native_batch_norm_legit,
    aten.nll_loss_forward,
    aten.nll_loss2d_forward,
    aten.native_group_norm,
    aten.silu_backward,
]

foreach_add_, foreach_addcdiv_, foreach_addcmul_ = torch._foreach_add_, torch._foreach_addcdiv_, torch._foreach_addcmul_
foreach_add, foreach_lerp_, foreach_mul_ = torch._foreach_add, torch._foreach_lerp_, torch._foreach_mul_
foreach_sqrt = torch._foreach_sqrt


@cache
def _registry() -> Any:
    with quiet(verbose=False):
        registry = _registration.ONNXRegistry.from_torchlib()
    for target, function in (TRANSLATIONS | TRAINING_TRANSLATIONS).items():
        registry.register_op(target, function)
    return registry


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    translated = set(_decomp.get_onnx_implemented_overloads(_registry()))
    table: dict[Any, Any] = _decomp.create_onnx_friendly_decomposition_table(translated)
    kept = {
        target: function
        for target, function in table.items()
        if not (torch._C._dispatch_has_kernel(target.name()) and target._can_decompose()) and not is_random(target)
    }
    del kept[aten.lift_fresh.default]  # which is how a constant enters a graph
    return kept | get_decompositions(_ALWAYS_DECOMPOSED) | DROPOUT_DECOMPOSITIONS


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_view(target: Any) -> bool:
    return target is aten._unsafe_view.default or getattr(target, "is_view", False)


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
    for tensor in tree_leaves(result):
        node = getattr(tensor, "grad_fn", None)
        while node and node._sequence_nr() >= first_node and node.next_functions:
            if node.name() == "CompiledFunctionBackward":
                node.register_prehook(note_gradients)
                return
            node = node.next_functions[0][0]


def compile_module(module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
    """Traces whole calls, or raises. `compiler` gets each graph and its stage: forward, backward or inference."""

    def for_stage(stage: str) -> Callable[..., Any]:
        return lambda graph, _: make_boxed_func(compiler(graph, stage))

    def for_backward(graph: fx.GraphModule, _: Any) -> Any:
        return make_boxed_func(Backward(graph, lambda version: compiler(version, "backward")))

    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    # torch keeps graphs, their limit and which sizes vary by code object, and wrappers must not share those.
    code = call.__code__.replace(co_name=f"call_{uuid.uuid4().hex}")
    backend = aot_autograd(
        fw_compiler=for_stage("forward"),
        bw_compiler=for_backward,
        inference_compiler=for_stage("inference"),
        decompositions=_decompositions(),
    )

    def checked_backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        refuse_native_dropout(graph)
        return backend(graph, examples)

    function = FunctionType(code, globals(), closure=call.__closure__)
    compiled = torch.compile(function, backend=checked_backend, fullgraph=True)

    # By prefix, since transformers adds its own, such as `warning_once`.
    logs = {each for name, each in vars(logging.Logger).items() if name.startswith(("debug", "info", "warn"))}

    def run(*args: Any, **kwargs: Any) -> Any:
        first_node = torch._C._autograd._get_sequence_nr()
        with (
            torch._dynamo.config.patch(
                recompile_limit=_MOST_GRAPHS,
                optimize_ddp=False,
                specialize_float=True,
                skip_nnmodule_hook_guards=False,
                ignore_logger_methods=logs,
            ),
            torch._functorch.config.patch(donated_buffer=False),  # which would forbid retain_graph
            _plain_attention(),
        ):
            result = compiled(*args, **kwargs)
        _watch_gradients(result, first_node)
        return result

    return run


def trace(
    function: Callable[..., Any], state: Sequence[torch.Tensor], batch: dict[str, torch.Tensor], gradients: bool
) -> tuple[fx.GraphModule, ShapeAssumptions]:
    """`function(*state, *batch)`, with only the batch's sizes free.

    With `gradients`, those of its first result follow its results, for each of `state` that requires one.
    """

    class Function(nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            return function(*tensors)

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fixed = [mode.from_tensor(tensor, static_shapes=True) for tensor in state]
    free = [
        mode.from_tensor(each, symbolic_context=StatelessSymbolicContext([DimDynamic.DYNAMIC] * each.ndim))
        for each in batch.values()
    ]
    assumptions = ShapeAssumptions(list(batch), free)
    # Libraries skip their checks of tensor values once told that they are traced.
    with mode, _plain_attention(), _compiling_state_context():
        graph, _ = aot_export_module(
            Function(),
            (*fixed, *free),
            decompositions=_decompositions(),
            trace_joint=gradients,
            output_loss_index=0 if gradients else None,
        )
    assert isinstance(graph, fx.GraphModule)
    return graph, assumptions


def to_onnx(graph: fx.GraphModule) -> ir.Model:
    """Changes `graph`. Not optimised, since onnxscript's rules would delete `+ 1e-8`."""
    values = [node.meta.get("val") for node in graph.graph.nodes]
    require_graph_types(value for value in values if isinstance(value, torch.Tensor))
    with detect_fake_mode(values).shape_env.suppress_guards():  # type: ignore[union-attr]
        _fx_passes.insert_type_promotion_nodes(graph)
    _fx_passes.remove_assertion_nodes(graph)
    for node in graph.graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem:
            if _dispatching.dispatch(node, _registry())[0] is None:
                raise ConversionError(f"ONNX has no form of {node.target}")
        elif node.op == "get_attr":
            node.meta["val"] = getattr(graph, node.target)
    model = ir.Model(ir.Graph([], [], nodes=[], name="training", opset_imports={"": OPSET}), ir_version=10)
    _core._translate_fx_graph(
        graph.graph, model, graph_like=model.graph, owned_graphs={}, lower="at_conversion", registry=_registry()
    )
    _ir_passes.add_opset_imports(model)
    onnxscript.optimizer.inline(model)
    return model
