"""An exported graph, loaded on its device and compared with PyTorch."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ortserve.convert.export import Dynamism, Export, UntraceableError, export
from ortserve.convert.options import DebugOptions, LogLevel
from ortserve.convert.probes import variations
from ortserve.convert.reference import Outcome, Reference
from ortserve.convert.structure import Layout, flatten, unflatten
from ortserve.errors import ConversionError, DeviceError, InvalidInputError
from ortserve.graph.files import save_graph
from ortserve.graph.guards import Guard, holds
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session

CallShapes = tuple[tuple[int, ...], ...]

_CONVERSION_LOCK = threading.RLock()
_MAX_KNOWN_SHAPES = 4096


@dataclass(frozen=True)
class Placement:
    target: Target
    resources: Resources
    debug: DebugOptions


@contextmanager
def converting() -> Iterator[None]:
    """Holds the process's one conversion lock, and shuts out the caller's torch modes and random state."""
    with _CONVERSION_LOCK, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        # The fused attention path zeroes padded positions, and only without gradients; a graph takes the ordinary one.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.autocast("cpu", enabled=False):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)


class CheckedGraph:
    """Serves the calls of one layout, at the shapes that its guards allow. `run` is thread-safe."""

    def __init__(self, exported: Export, layout: Layout, placement: Placement) -> None:
        self.input_names, self.output_names = exported.input_names, exported.output_names
        self.result_layout = exported.result_layout
        self._layout = layout
        self._number_outputs, self._changed_inputs = exported.number_outputs, exported.changed_inputs
        self._guards, self._lowering_guards = exported.guards, exported.lowering_guards
        self._tolerance = TOLERANCE["fp16" if placement.resources.tf32 else placement.target.precision]
        self._verdicts: dict[Any, bool] = {}
        self._disproved: list[Guard] = []
        self._trusted_shapes: set[CallShapes] = set()
        folder = Path(tempfile.mkdtemp(prefix="ortserve-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.file = folder / "model.onnx"
        save_graph(exported.model, self.file)
        level = placement.debug.logging.log_level
        self.session = Session(
            self.file, placement.target, placement.resources, log_level=level if level < LogLevel.WARNING else 4
        )

    def trusts(self, shapes: CallShapes) -> bool | None:
        """None where the guards allow `shapes` but nothing like them has been compared with PyTorch yet."""
        if shapes in self._trusted_shapes:
            return True
        verdict = self.accepts(shapes) and self._verdicts.get(self._kind(shapes))
        if verdict and len(self._trusted_shapes) < _MAX_KNOWN_SHAPES:
            self._trusted_shapes.add(shapes)
        return verdict

    def accepts(self, shapes: CallShapes) -> bool:
        return self._all_hold(self._guards, shapes)

    def portable_guards(self) -> list[Guard]:
        """The guards for a server, which has no PyTorch to ask: also each frozen size that no check has disproved."""
        frozen = [guard for guard in self._lowering_guards if guard[0] == "Equality"]
        return self._guards + [guard for guard in frozen if guard not in self._disproved]

    def run(self, tensors: Sequence[torch.Tensor]) -> Outcome:
        arrays = {name: tensor.numpy(force=True) for name, tensor in zip(self.input_names, tensors, strict=True)}
        leaves: list[Any] = [torch.from_numpy(array) for array in self.session.run(arrays).values()]
        for index in self._number_outputs:
            leaves[index] = leaves[index].item()
        new_values = leaves[len(leaves) - len(self._changed_inputs) :]
        return Outcome(unflatten(self.result_layout, leaves), dict(zip(self._changed_inputs, new_values, strict=True)))

    def check(self, tensors: Sequence[torch.Tensor], expected: Outcome) -> str | None:
        """Returns how the graph's answer differs from `expected`, if it does, and remembers that for such shapes."""
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        try:
            problem = difference(self.run(tensors), expected, self._tolerance)
        except InvalidInputError as error:
            problem = str(error)
        if len(self._verdicts) >= _MAX_KNOWN_SHAPES:
            self._verdicts.clear()
        self._verdicts[self._kind(shapes)] = problem is None
        if problem is None:
            unneeded = [guard for guard in self._lowering_guards if not self._all_hold([guard], shapes)]
            self._disproved += [guard for guard in unneeded if guard not in self._disproved]
        return problem and f"{problem}, at input shapes {[list(shape) for shape in shapes]}"

    def _kind(self, shapes: CallShapes) -> tuple[str, CallShapes]:
        """Shapes of one kind pass or fail together. Tracing is only unreliable about sizes 0 and 1, and in lowering."""
        above_one = tuple(tuple(max(size, 2) for size in shape) for shape in shapes)
        if not all(
            self._all_hold([each], shapes) or self._all_hold([each], above_one) for each in self._lowering_guards
        ):
            return "exactly", shapes
        return "like", tuple(tuple(min(size, 2) for size in shape) for shape in shapes)

    def _all_hold(self, guards: list[Guard], shapes: CallShapes) -> bool:
        named = dict(zip(self.input_names, shapes, strict=True))
        return all(holds(guard, named) for guard in guards)


def convert(
    module: nn.Module, layout: Layout, tensors: Sequence[torch.Tensor], names: list[str], placement: Placement
) -> CheckedGraph:
    """The most general graph that gives `module`'s answers for this call and ones like it. Call under `converting`."""
    reference = Reference(module)
    expected = reference.run(layout, tensors)
    keeps_notes = bool(reference.changed_attributes())
    repeated = reference.run(layout, tensors)
    # A cache is filled once; what changes again on the same input is state that later answers may depend on.
    if changed := reference.changed_attributes():
        raise ConversionError(f"forward changes the attribute {changed[0]!r} on every call; a graph keeps no state")
    if difference(repeated, expected, TOLERANCE["fp32"]):
        raise ConversionError("the module is random or stateful in eval mode: two equal calls gave different answers")

    verbose = placement.debug.logging.log_level < LogLevel.WARNING
    failure = None
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    for example, dynamism in _attempts(reference, layout, tensors):
        try:
            exported = export(
                reference.module, layout, example, names, list(expected.changed_inputs), dynamism, verbose
            )
            if not all(holds(guard, dict(zip(names, shapes, strict=True))) for guard in exported.guards):
                raise ConversionError("the export is not valid at the call's own shapes")
            _save_for_debugging(exported, placement.debug)
            graph = CheckedGraph(exported, layout, placement)
            del exported  # it holds a second copy of the weights
            problem = graph.check(tensors, expected) or _check_variations(graph, reference, layout, tensors)
            if keeps_notes and not problem:  # the answers must not depend on what the first call left behind
                problem = _check_variations(graph, Reference(module), layout, tensors)
            if not problem:
                return graph
            failure = ConversionError(f"the graph on {placement.target} does not match PyTorch: {problem}")
        except ConversionError as error:
            if isinstance(error, DeviceError) or (isinstance(error, UntraceableError) and example is tensors):
                raise
            failure = error
    assert failure is not None
    raise failure


def _attempts(
    reference: Reference, layout: Layout, tensors: Sequence[torch.Tensor]
) -> Iterator[tuple[Sequence[torch.Tensor], Dynamism]]:
    if {tensor.shape[0] for tensor in tensors if tensor.ndim} == {1}:
        # Traced at 1, a batch axis is easily frozen by a broadcast or a question about strides.
        doubled = [torch.cat([tensor, tensor]) if tensor.ndim else tensor for tensor in tensors]
        if _outcome_if_valid(reference, layout, doubled):
            yield doubled, Dynamism.ALL
    for dynamism in Dynamism:
        yield tensors, dynamism


def _outcome_if_valid(reference: Reference, layout: Layout, invented: Sequence[torch.Tensor]) -> Outcome | None:
    try:
        outcome = reference.run(layout, invented)
    except Exception:  # the module refuses it, in whatever way it likes
        return None
    reference.changed_attributes()
    return None if any(leaf.isnan().any() for leaf in flatten(outcome.result)[0]) else outcome


def _check_variations(
    graph: CheckedGraph, reference: Reference, layout: Layout, tensors: Sequence[torch.Tensor]
) -> str | None:
    for varied in variations(tensors, graph.accepts):
        expected = _outcome_if_valid(reference, layout, varied)
        if expected and (problem := graph.check(varied, expected)):
            return problem
    return None


def difference(actual: Outcome, expected: Outcome, tolerance: float) -> str | None:
    got, got_layout = flatten((actual.result, actual.changed_inputs), (torch.Tensor, float), share=False)
    wanted, wanted_layout = flatten((expected.result, expected.changed_inputs), (torch.Tensor, float), share=False)
    if got_layout != wanted_layout:
        return "the results differ in structure, or in a value that is not a tensor"
    for index, pair in enumerate(zip(got, wanted, strict=True)):
        ours, theirs = map(torch.as_tensor, pair)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"output {index} is {ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}"
        limit = max(tolerance, TOLERANCE["fp16"]) if theirs.dtype == torch.float16 else tolerance
        if (error := relative_error(_array(ours), _array(theirs))) > limit:
            return f"output {index} has a relative error of {error:.2g} (the limit is {limit:g})"
    return None


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    return np.asarray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True))


def _save_for_debugging(exported: Export, debug: DebugOptions) -> None:
    saved = debug.save_onnx_models
    if saved.save:
        save_graph(exported.model, Path(saved.path) / f"{saved.name_prefix}_torch_exported_inference.onnx", inline=True)
