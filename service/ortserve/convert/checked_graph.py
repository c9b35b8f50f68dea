"""An exported graph, loaded on its device and compared with PyTorch."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ortserve.convert.export import Export
from ortserve.convert.options import DebugOptions, LogLevel
from ortserve.convert.reference import Outcome
from ortserve.convert.structure import Layout, flatten, unflatten
from ortserve.convert.tensor_io import run_in_place, run_on_host
from ortserve.errors import InvalidInputError
from ortserve.graph.files import save_graph
from ortserve.graph.guards import Guard, holds
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session

CallShapes = tuple[tuple[int, ...], ...]

_MAX_KNOWN_SHAPES = 4096


@dataclass(frozen=True)
class Placement:
    target: Target
    resources: Resources
    debug: DebugOptions
    tolerance: float | None = None  # in place of the precision's


class CheckedGraph:
    """Serves the calls of one layout, at the shapes that its guards allow. `run` is thread-safe."""

    def __init__(self, exported: Export, layout: Layout, placement: Placement) -> None:
        self.input_names = exported.input_names
        self.output_names = exported.output_names
        self.result_layout = exported.result_layout
        self._layout = layout
        self._number_outputs = exported.number_outputs
        self._changed_inputs = exported.changed_inputs
        self._guards = exported.guards
        self._lowering_guards = exported.lowering_guards
        usual = TOLERANCE["fp16" if placement.resources.tf32 else placement.target.precision]
        self._tolerance = placement.tolerance or usual
        self._verdicts: dict[Any, bool] = {}
        self._unneeded_guards: list[Guard] = []
        self._trusted_shapes: set[CallShapes] = set()
        folder = Path(tempfile.mkdtemp(prefix="ortserve-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.file = folder / "model.onnx"
        self._devices = exported.output_devices
        provider = provider_of(placement.target)
        self._reads_cuda_memory = provider.reads_cuda_memory
        self._may_be_misplaced = self._reads_cuda_memory or any(each.type != "cpu" for each in self._devices)
        provider.make_safe(exported.model, placement.target)
        save_graph(exported.model, self.file)
        level = placement.debug.logging.log_level
        self.session = Session(
            self.file, placement.target, placement.resources, log_level=level if level < LogLevel.WARNING else 4
        )

    def trusts(self, shapes: CallShapes) -> bool | None:
        """Whether the graph may serve `shapes`.

        None if the guards allow them, but no similar shapes have been compared with PyTorch yet.
        """
        if shapes in self._trusted_shapes:
            return True
        verdict = self.accepts(shapes) and self._verdicts.get(self._shape_class(shapes))
        if verdict and len(self._trusted_shapes) < _MAX_KNOWN_SHAPES:
            self._trusted_shapes.add(shapes)
        return verdict

    def accepts(self, shapes: CallShapes) -> bool:
        return self._all_hold(self._guards, shapes)

    def portable_guards(self) -> list[Guard]:
        """The guards for a server, which cannot compare new shapes with PyTorch.

        They include each size that lowering froze, unless a check has passed at another size.
        """
        frozen = [guard for guard in self._lowering_guards if guard[0] == "Equality"]
        return self._guards + [guard for guard in frozen if guard not in self._unneeded_guards]

    def run(self, tensors: Sequence[torch.Tensor]) -> Outcome:
        leaves: list[Any]
        if self._reads_cuda_memory and (on_gpu := [tensor for tensor in tensors if tensor.is_cuda]):
            leaves = run_in_place(self.session, self.input_names, tensors, on_gpu[0].device)
        else:
            leaves = run_on_host(self.session, self.input_names, tensors)
        if self._may_be_misplaced:
            leaves = [leaf.to(device) for leaf, device in zip(leaves, self._devices, strict=True)]
        for index in self._number_outputs:
            leaves[index] = cast(Any, leaves[index].item())
        changed = (
            {position: leaves.pop() for position in reversed(self._changed_inputs)} if self._changed_inputs else {}
        )
        return Outcome(unflatten(self.result_layout, leaves), changed)

    def check(self, tensors: Sequence[torch.Tensor], expected: Outcome) -> str | None:
        """Returns how the graph's answer differs from `expected`, if it does, and remembers that for such shapes."""
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        try:
            problem = difference(self.run(tensors), expected, self._tolerance)
        except InvalidInputError as error:
            problem = str(error)
        if len(self._verdicts) >= _MAX_KNOWN_SHAPES:
            self._verdicts.clear()
        self._verdicts[self._shape_class(shapes)] = problem is None
        if problem is None:
            unneeded = [guard for guard in self._lowering_guards if not self._all_hold([guard], shapes)]
            self._unneeded_guards += [guard for guard in unneeded if guard not in self._unneeded_guards]
        return problem and f"{problem}, at input shapes {[list(shape) for shape in shapes]}"

    def _shape_class(self, shapes: CallShapes) -> tuple[str, CallShapes]:
        """The key under which a check's verdict is kept. Shapes with the same key pass or fail together.

        Tracing is only unreliable about sizes 0 and 1, and about shapes outside the lowering guards.
        """
        above_one = tuple(tuple(max(size, 2) for size in shape) for shape in shapes)
        if not all(
            self._all_hold([each], shapes) or self._all_hold([each], above_one) for each in self._lowering_guards
        ):
            return "exactly", shapes
        return "like", tuple(tuple(min(size, 2) for size in shape) for shape in shapes)

    def _all_hold(self, guards: list[Guard], shapes: CallShapes) -> bool:
        named = dict(zip(self.input_names, shapes, strict=True))
        return all(holds(guard, named) for guard in guards)


def difference(actual: Outcome, expected: Outcome, tolerance: float) -> str | None:
    got, got_layout = flatten(
        (actual.result, sorted(actual.changed_inputs.items())), (torch.Tensor, float), share=False
    )
    wanted, wanted_layout = flatten(
        (expected.result, sorted(expected.changed_inputs.items())), (torch.Tensor, float), share=False
    )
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
