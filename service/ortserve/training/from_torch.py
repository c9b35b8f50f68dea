"""A PyTorch module's gradients as an ONNX graph."""

import copy
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import fx, nn
from torch.nn import functional

from ortserve.convert.quiet import quiet
from ortserve.convert.transparent import Transparent
from ortserve.errors import ConversionError
from ortserve.graph.guard_nodes import fail_unless
from ortserve.graph.guards import evaluate
from ortserve.runtime.session import Tensors
from ortserve.torch_internals import size_expression
from ortserve.training.lowering import onnx_model
from ortserve.training.randomness import lift_draws
from ortserve.training.stage import require_agreement, root_cause
from ortserve.training.step_graph import GRADIENT, Gradients, open_session
from ortserve.training.tracing import trace
from ortserve.training.trainer import LOSS, NEXT, TARGET

_LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "cross_entropy": lambda output, target: functional.cross_entropy(
        output.flatten(0, -2), _target_with_shape(target, output.shape[:-1]).flatten()
    ),
    "bce_with_logits": lambda output, target: functional.binary_cross_entropy_with_logits(
        output, _target_with_shape(target, output.shape)
    ),
    "mse": lambda output, target: functional.mse_loss(output, _target_with_shape(target, output.shape)),
    "l1": lambda output, target: functional.l1_loss(output, _target_with_shape(target, output.shape)),
}


def _target_with_shape(target: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if target.ndim != len(shape):  # such as [N] for [N, 1]
        return target.reshape(shape)
    if target.shape != shape:
        raise ValueError(f"the target has the shape {list(target.shape)}, but the output needs {list(shape)}")
    return target


class _FunctionalModule:
    """The module as functions of its state and a batch."""

    def __init__(self, module: nn.Module, input_names: Sequence[str] | None, loss: Callable[..., Any]) -> None:
        self.module = module
        self._input_names = input_names
        self._loss = loss
        self.buffers = dict(module.named_buffers())
        self.state = {name: each.detach() for name, each in (dict(module.named_parameters()) | self.buffers).items()}

    def output(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(tensors)[:1]

    def loss_and_buffers(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output, *buffers = self._call(tensors[:-1])
        return self._loss(output, tensors[-1]), *(each.detach() for each in buffers)

    def _call(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        state = dict(zip(self.state, tensors, strict=False))
        inputs = tuple(tensors[len(self.state) :])
        state |= {name: state[name].clone() for name in self.buffers}
        args, kwargs = ((), dict(zip(self._input_names, inputs, strict=True))) if self._input_names else (inputs, {})
        result = torch.func.functional_call(self.module, state, args, kwargs)
        if isinstance(result, Mapping | tuple | list):
            result = next(iter(result.values() if isinstance(result, Mapping) else result))
        return result, *(state[name] for name in self.buffers)


def differentiate_module(
    module: nn.Module, inputs: Any, target: Any, loss: Any, unfrozen: Callable[[Sequence[str]], list[str]]
) -> Gradients:
    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module or the path of an .onnx file, not {type(module).__name__}")
    module = copy.deepcopy(module._ort_runner.module if isinstance(module, Transparent) else module).cpu()
    if not module.training:  # otherwise the parts that are in eval mode were put there on purpose
        module.train()
    if any(each.dtype != torch.float32 for each in module.parameters()):
        raise ConversionError("only float32 weights can be trained; use model.float()")
    by_name = isinstance(inputs, dict)
    functions = _FunctionalModule(module, list(inputs) if by_name else None, _LOSSES.get(loss, loss))
    arrays = (inputs if by_name else {"input": inputs}) | {TARGET: target}
    batch = {name: torch.tensor(a.astype(np.float32) if a.dtype == np.float64 else a) for name, a in arrays.items()}
    wanted = unfrozen([name for name, each in module.named_parameters() if each.requires_grad])
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        before = _global_random_state()
        # An error in the model or the batch shows here, as PyTorch's own.
        value = functions.loss_and_buffers(
            *(each.requires_grad_(name in wanted) for name, each in functions.state.items()), *batch.values()
        )[0]
        if _global_random_state() != before:
            raise ConversionError("forward draws from Python's or NumPy's random numbers, which a graph would freeze")
        found = torch.autograd.grad(value, [functions.state[name] for name in wanted], allow_unused=True)
        for name, gradient in zip(wanted, found, strict=True):
            functions.state[name].requires_grad_(gradient is not None)
        try:
            with quiet(verbose=False):
                return _graphs(functions, batch)
        except Exception as error:
            raise ConversionError(f"this model cannot be prepared: {root_cause(error)}") from error


def _global_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _graphs(functions: _FunctionalModule, batch: dict[str, torch.Tensor]) -> Gradients:
    state = functions.state
    graph, assumptions, _ = trace(functions.loss_and_buffers, list(state.values()), batch, gradients=True)
    guards = assumptions.guards(ignore_strides=True)
    draws = lift_draws(graph.graph)
    graph.recompile()
    if any(draw.chance is None for draw in draws):
        raise ConversionError("it draws random numbers other than dropout masks")
    masks = {
        f"mask/{index}": {
            "chance": draw.chance,
            "dtype": str(draw.like.dtype).removeprefix("torch."),
            "shape": [
                size if isinstance(size, int) else assumptions.translate(size_expression(size))
                for size in draw.like.shape
            ],
        }
        for index, draw in enumerate(draws)
    }
    trained = [GRADIENT + name for name, each in state.items() if each.requires_grad]
    step = _named_onnx_model(
        graph, [*state, *batch, *masks], [LOSS, *(NEXT + name for name in functions.buffers), *trained]
    )
    _check(step, graph, state, batch, masks, gradients=len(trained))
    # Tracing takes every size to be at least 2, but an epoch's last batch may have one row.
    single = {name: each[:1] for name, each in batch.items()}
    try:
        loss = functions.loss_and_buffers(*state.values(), *single.values())[:1]
        results = _check(step, graph, state, single, masks, gradients=len(trained))
        if not masks:
            require_agreement(results[:1], loss, gradients=False)
    except (ValueError, RuntimeError, IndexError):
        pass
    else:
        guards = [guard for guard in guards if guard not in [["GreaterThan", ["dim", name, 0], 2] for name in batch]]

    functions.module.eval()
    inputs = {name: each for name, each in batch.items() if name != TARGET}
    with torch.no_grad():
        weights = [each.detach() for each in state.values()]
        graph, _, branches = trace(functions.output, weights, inputs, gradients=False)
    inference = _named_onnx_model(graph, [*state, *inputs], ["output"])
    fail_unless(inference, branches)
    _check(inference, functions.output, state, inputs, {})
    return Gradients(step, inference, _arrays(state), _arrays(batch), guards, masks)


def _named_onnx_model(graph: fx.GraphModule, inputs: list[str], outputs: list[str]) -> ir.Model:
    model = onnx_model(graph)
    for value, name in zip((*model.graph.inputs, *model.graph.outputs), inputs + outputs, strict=True):
        value.name = name
    passes.NameFixPass()(model)
    return model


def _check(
    model: ir.Model,
    reference: Callable[..., Any],
    state: dict[str, torch.Tensor],
    batch: dict[str, torch.Tensor],
    masks: dict[str, Any],
    gradients: int = 0,
) -> list[Any]:
    """Returns the model's results, of which the last are `gradients`."""
    shapes = {name: each.shape for name, each in batch.items()}
    feeds = state | batch
    for name, mask in masks.items():
        drawn = torch.rand([evaluate(size, shapes) for size in mask["shape"]]) < mask["chance"]
        feeds[name] = drawn.to(getattr(torch, mask["dtype"]))
    with torch.no_grad():
        actual = list(open_session(model).run(_arrays(feeds)).values())
        expected = reference(*feeds.values())
    split = len(actual) - gradients
    require_agreement(actual[:split], expected[:split], gradients=False)
    if gradients:
        require_agreement(actual[split:], expected[split:], gradients=True)
    return actual


def _arrays(tensors: dict[str, torch.Tensor]) -> Tensors:
    return {name: tensor.detach().contiguous().numpy() for name, tensor in tensors.items()}
