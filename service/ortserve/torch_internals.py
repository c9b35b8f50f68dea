"""Every private part of torch that ortserve uses. When a new torch moves one, the fix belongs here.

Each accessor is thin, and the logic stays with its caller. Modules that `import torch` does not load are imported on
first use: they take seconds, and inference must keep working if one that only training needs has moved.
tests/wrapper/test_torch_internals.py checks each name against the installed torch.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.utils.hooks import RemovableHandle

# Tensors and modules. The two callables run on every call of a wrapper, so they are C objects and add no Python frame.

tensor_version: Callable[[torch.Tensor], int] = attrgetter("_version")  # counts in-place edits
hooks_registered: Callable[[], int] = partial(getattr, RemovableHandle, "next_id")  # in the whole process

# Keys of a module's `__dict__`: the containers that decide what `forward` computes, and those behind its state_dict.
MODULE_FORWARD_CONTAINERS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
MODULE_STATE_CONTAINERS = (
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_load_state_dict_post_hooks",
)
MODULE_COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets


def tree_leaves(value: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(value)


# Symbolic sizes. Expressions and conditions are sympy objects.

_TRACER_PATHS = tuple(
    str(Path(torch.__file__).parent / prefix) for prefix in ("_", "fx", "export", "utils", "overrides.py")
)


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size in the traced example, without the guard that `int(size)` would add. None if it depends on values."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def example_size(size: int | torch.SymInt) -> int:
    """The size in the traced example, or 2 for a symbolic size whose example is unknown or empty."""
    return size if isinstance(size, int) else int(size_hint(size) or 2)


def size_expression(size: torch.SymInt) -> Any:
    """With every substitution that the trace has learnt so far."""
    return size.node.expr


def original_size_expression(size: torch.SymInt) -> Any:
    return size.node._expr


class ShapeEnvironment:
    """What the trace that `size` belongs to has assumed so far."""

    def __init__(self, size: torch.SymInt) -> None:
        self._environment = size.node.shape_env

    def guards(self) -> Iterator[tuple[Any, bool]]:
        """Each condition, and whether torch's own tracing code asked for it."""
        for guard in self._environment.guards:
            place = guard.sloc.framework_loc
            yield guard.expr, str(getattr(place, "filename", place)).startswith(_TRACER_PATHS)

    def runtime_assertions(self) -> list[Any]:
        return [each.expr for group in self._environment.deferred_runtime_asserts.values() for each in group]

    def replacement(self, symbol: Any) -> Any | None:
        return self._environment.replacements.get(symbol)

    def bounds(self, symbol: Any) -> tuple[Any, Any]:
        bounds = self._environment.var_to_range[symbol]
        return bounds.lower, bounds.upper


def size_oblivious(enabled: bool) -> AbstractContextManager[Any]:
    """When enabled, a trace treats the sizes 0 and 1 like any other."""
    import torch.fx.experimental._config as config

    return config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined,no-any-return]


def is_data_dependent_error(error: BaseException) -> bool:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode)


def suppress_shape_guards(fake_values: Sequence[Any]) -> AbstractContextManager[Any]:
    from torch._guards import detect_fake_mode

    return detect_fake_mode(fake_values).shape_env.suppress_guards()  # type: ignore[union-attr]


def fake_inputs(
    fixed: Sequence[torch.Tensor], dynamic: Sequence[torch.Tensor]
) -> tuple[AbstractContextManager[Any], list[torch.Tensor], list[torch.Tensor]]:
    """A new mode to trace in, and fake tensors of it: with constant sizes for `fixed`, and symbols for `dynamic`."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    return (
        mode,
        [mode.from_tensor(each, static_shapes=True) for each in fixed],
        [
            mode.from_tensor(each, symbolic_context=StatelessSymbolicContext([DimDynamic.DYNAMIC] * each.ndim))
            for each in dynamic
        ],
    )


# Operators and their decompositions.


def composite_kernel(operator: Any) -> Any:
    """The Python function through which tracing decomposes `operator`."""
    return operator.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]


def set_composite_kernel(operator: Any, kernel: Callable[..., Any]) -> None:
    from torch._decomp import global_decomposition_table

    operator.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd] = kernel
    global_decomposition_table["post_autograd"][operator] = kernel
    operator._dispatch_cache.clear()


def decomposes_itself(operator: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(operator.name()) and operator._can_decompose())


def decompositions_of(operators: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return get_decompositions(operators)


def watching_operators(note: Callable[[Any, Any, Any], None]) -> AbstractContextManager[Any]:
    """In this thread, calls `note(operator, arguments, results)` after each operator, also inside a `torch.cond`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    def watched(body: Callable[..., Any], *args: Any) -> Any:
        with watching_operators(note):
            return body(*args)

    class Watching(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if isinstance(operator, torch._ops.HigherOrderOperator):
                args = [partial(watched, each) if isinstance(each, fx.GraphModule) else each for each in args]
            results = operator(*args, **kwargs or {})
            note(operator, (args, kwargs), results)
            return results

    return Watching()


# The ONNX exporter. Its registry maps each torch operator to an ONNX translation.


def stock_onnx_registry_reader() -> Callable[..., Any]:
    """The function that builds a new registry, from an `opset_version`."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry.from_torchlib


@contextmanager
def onnx_registry_reader(read: Callable[..., Any]) -> Iterator[None]:
    """Makes `torch.onnx.export` get its registry from `read`, in every thread."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    stock = vars(ONNXRegistry)["from_torchlib"]
    ONNXRegistry.from_torchlib = staticmethod(read)  # type: ignore[method-assign]
    try:
        yield
    finally:
        ONNXRegistry.from_torchlib = stock  # type: ignore[method-assign]


def copy_onnx_registry(registry: Any) -> Any:
    twin = copy.copy(registry)
    twin.functions = {target: list(translations) for target, translations in registry.functions.items()}
    return twin


def new_onnx_registry(translations: Mapping[Any, Callable[..., Any]]) -> Any:
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    registry = ONNXRegistry.from_torchlib()
    for target, function in translations.items():
        registry.register_op(target, function)
    return registry


def onnx_decompositions(registry: Any) -> dict[Any, Callable[..., Any]]:
    """For each operator that `registry` cannot translate."""
    from torch.onnx._internal.exporter import _decomp

    return _decomp.create_onnx_friendly_decomposition_table(set(_decomp.get_onnx_implemented_overloads(registry)))


def has_onnx_translation(node: fx.Node, registry: Any) -> bool:
    from torch.onnx._internal.exporter import _dispatching

    return _dispatching.dispatch(node, registry)[0] is not None


def insert_type_promotions(graph: fx.GraphModule) -> None:
    from torch.onnx._internal.exporter import _fx_passes

    _fx_passes.insert_type_promotion_nodes(graph)


def remove_assertions(graph: fx.GraphModule) -> None:
    from torch.onnx._internal.exporter import _fx_passes

    _fx_passes.remove_assertion_nodes(graph)


def translate_into(model: Any, graph: fx.Graph, registry: Any) -> None:
    """Fills an empty `onnx_ir.Model`."""
    from torch.onnx._internal.exporter import _core, _ir_passes

    _core._translate_fx_graph(
        graph, model, graph_like=model.graph, owned_graphs={}, lower="at_conversion", registry=registry
    )
    _ir_passes.add_opset_imports(model)


# Multi-tensor operations, for the optimiser.


def foreach_add(tensors: list[torch.Tensor], others: list[torch.Tensor], alpha: float) -> Sequence[torch.Tensor]:
    return torch._foreach_add(tensors, others, alpha=alpha)


def foreach_add_(tensors: list[torch.Tensor], number: float) -> None:
    torch._foreach_add_(tensors, number)


def foreach_addcdiv_(
    tensors: list[torch.Tensor], numerators: list[torch.Tensor], denominators: list[torch.Tensor], factor: float
) -> None:
    torch._foreach_addcdiv_(tensors, numerators, denominators, factor)


def foreach_addcmul_(
    tensors: list[torch.Tensor], first: list[torch.Tensor], second: list[torch.Tensor], factor: float
) -> None:
    torch._foreach_addcmul_(tensors, first, second, factor)


def foreach_lerp_(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def foreach_mul_(tensors: list[torch.Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_sqrt(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_sqrt(tensors))


# Dynamo and AOTAutograd, which only training uses.

GraphCompiler = Callable[[fx.GraphModule], Callable[..., Sequence[Any]]]


def autograd_backend(
    forward: GraphCompiler, backward: GraphCompiler, inference: GraphCompiler, decompositions: dict[Any, Any]
) -> Callable[..., Any]:
    """A backend for `torch.compile` that splits a call into its passes, and gives each graph to its compiler."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func

    def boxed(compiler: GraphCompiler) -> Callable[..., Any]:
        return lambda graph, _examples: make_boxed_func(compiler(graph))

    return aot_autograd(
        fw_compiler=boxed(forward),
        bw_compiler=boxed(backward),
        inference_compiler=boxed(inference),
        decompositions=decompositions,
    )


def forward_result_count() -> int:
    """While a forward graph is compiled: how many of its outputs the caller gets. The rest are saved for backward."""
    from torch._guards import TracingContext

    return TracingContext.get().fw_metadata.num_forward_returns  # type: ignore[union-attr]


def compile_settings(max_graphs: int, ignored_log_methods: set[Any]) -> Callable[[], tuple[Any, Any]]:
    """Returns a function that makes the two context managers under which a compiled module is called."""
    import torch._dynamo.config as dynamo_config
    import torch._functorch.config as functorch_config

    return lambda: (
        dynamo_config.patch(
            recompile_limit=max_graphs,
            optimize_ddp=False,
            specialize_float=True,
            skip_nnmodule_hook_guards=False,
            ignore_logger_methods=ignored_log_methods,
        ),
        functorch_config.patch(donated_buffer=False),  # which would forbid retain_graph
    )


def export_with_autograd(
    module: nn.Module, inputs: Sequence[torch.Tensor], decompositions: dict[Any, Any], gradients: bool
) -> fx.GraphModule:
    """With `gradients`, those of the first result follow the results."""
    from torch._export.utils import _compiling_state_context
    from torch._functorch.aot_autograd import aot_export_module

    # Libraries skip their checks of tensor values once told that they are traced.
    with _compiling_state_context():
        graph, _ = aot_export_module(
            module,
            inputs,
            decompositions=decompositions,
            trace_joint=gradients,
            output_loss_index=0 if gradients else None,
        )
    assert isinstance(graph, fx.GraphModule)
    return graph


def is_gradient_input(node: fx.Node) -> bool:
    """Of a backward graph, whose other inputs are what the forward pass saved."""
    return node.op == "placeholder" and node.name.startswith("tangents")


def wrapped_error(error: BaseException) -> BaseException | None:
    """Dynamo keeps a backend's error in an attribute of its own."""
    return getattr(error, "inner_exception", error.__cause__)


def next_autograd_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def autograd_node_number(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def is_compiled_autograd_node(node: Any) -> bool:
    return bool(node.name() == "CompiledFunctionBackward")


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """Of a call of an ATen operator in an exported program, without those that it leaves at their defaults."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return {}
    names = [argument.name for argument in node.target._schema.arguments]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def load_with_traced_inputs(file: Path) -> tuple[Any, list[tuple[torch.dtype, list[int]]]]:
    """A TorchScript module, and the type and shape of each input that it was traced with, if it was."""
    traced = []
    with suppress(Exception):  # its inputs were not all tensors
        shaped: Any = torch.jit.load(file, "cpu", _restore_shapes=True)
        types = [value.type() for value in list(shaped.graph.inputs())[1:]]
        traced = [(each.dtype(), list(each.sizes())) for each in types]
    # The restored shapes would become constants of a converted graph.
    return torch.jit.load(file, "cpu"), traced
