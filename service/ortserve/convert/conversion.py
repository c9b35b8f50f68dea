"""Finds the most general graph that gives a module's answers for one call and the calls like it."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import nn

from ortserve.convert.checked_graph import CheckedGraph, Placement, difference
from ortserve.convert.export import Dynamism, UntraceableError, export
from ortserve.convert.options import LogLevel
from ortserve.convert.random_draws import ignores_its_draws, random_state
from ortserve.convert.reference import Outcome, Reference
from ortserve.convert.state import overwrite_attributes
from ortserve.convert.structure import Layout, flatten
from ortserve.convert.variations import variations
from ortserve.errors import ConversionError, DeviceError
from ortserve.graph.files import save_graph
from ortserve.graph.guards import holds
from ortserve.runtime.agreement import TOLERANCE
from ortserve.runtime.providers import provider_of

log = logging.getLogger(__name__)

Inputs = Sequence[torch.Tensor]

_CONVERSION_LOCK = threading.RLock()
is_converting = ContextVar("is_converting", default=False)


@contextmanager
def converting() -> Iterator[None]:
    """Holds the process's one conversion lock, and shuts out the caller's torch modes and random state."""
    with _CONVERSION_LOCK, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        # The fused attention path zeroes padded positions, and only without gradients; a graph takes the ordinary one.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        token = is_converting.set(True)
        try:
            with torch.autocast("cpu", enabled=False), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                yield
        finally:
            is_converting.reset(token)
            torch.backends.mha.set_fastpath_enabled(fast_path)


class Conversion:
    """Use under `converting`. An exception that the module itself raises on the call passes through."""

    def __init__(
        self, module: nn.Module, layout: Layout, tensors: Inputs, names: list[str], placement: Placement
    ) -> None:
        self._module = module
        self._layout = layout
        self._tensors = tensors
        self._names = names
        self._placement = placement
        self._counterexample: Inputs | None = None
        self._reference = reference = Reference(module)
        generators = random_state()
        self._expected = reference.run(layout, tensors)
        self._writes_attributes = bool(reference.changed_attributes())
        drew = generators != random_state()
        generators = random_state()
        repeated = reference.run(layout, tensors)
        if (
            drew
            and generators != random_state()
            and not ignores_its_draws(lambda: Reference(module).run(layout, tensors))
        ):
            raise ConversionError("forward draws from Python's or NumPy's random numbers, which a graph would freeze")
        # A cache is filled once; what changes again on the same input is state that later answers may depend on.
        if changed := reference.changed_attributes():
            raise ConversionError(f"forward changes the attribute {changed[0]!r} on every call; a graph keeps no state")
        if difference(repeated, self._expected, TOLERANCE["fp32"]):
            raise ConversionError(
                "the module is random or stateful in eval mode: two equal calls gave different answers. Pass "
                "`training=self.training` to any F.dropout, and keep no state between calls"
            )
        self._refuse_running_state()

    def _refuse_running_state(self) -> None:
        """Refuses state such as a running maximum, which only new input values change and later calls read."""
        reference = self._reference
        changed = set()
        for factor in (3, -3):
            with suppress(Exception):  # the module refuses these values
                reference.run(self._layout, [x if x.dtype == torch.bool else x * factor for x in self._tensors])
            changed.update(reference.changed_attributes())
        if changed:
            overwrite_attributes(reference.module, changed)
            outcome = None
            with suppress(Exception):
                outcome = reference.run(self._layout, self._tensors)
            if outcome is None or difference(outcome, self._expected, TOLERANCE["fp32"]):
                raise ConversionError(
                    f"forward reads and changes the attribute {min(changed)!r}; a graph keeps no state"
                )
            self._reference = Reference(self._module)
            self._writes_attributes = True

    def graph(self) -> CheckedGraph:
        failure = ""
        for example, dynamism in self._attempts():
            try:
                return self._checked(self._exported(example, dynamism))
            except ConversionError as error:
                hopeless = isinstance(error, UntraceableError) and example is self._tensors
                if hopeless or isinstance(error, DeviceError) or dynamism is Dynamism.NONE:
                    raise
                failure = str(error)
            log.debug("an export with dynamic sizes %s was rejected: %s", dynamism.name, failure)
        raise ConversionError(failure)

    def _attempts(self) -> Iterator[tuple[Inputs, Dynamism]]:
        tensors = self._tensors
        if self._placement.target.needs_static_shapes:
            yield tensors, Dynamism.NONE
            return
        if {tensor.shape[0] for tensor in tensors if tensor.ndim} == {1}:
            # Traced at 1, a batch axis is easily frozen by a broadcast or a question about strides.
            doubled = [torch.cat([tensor, tensor]) if tensor.ndim else tensor for tensor in tensors]
            if self._outcome_if_valid(self._reference, doubled):
                yield doubled, Dynamism.ALL
        if self._counterexample is None:
            yield tensors, Dynamism.ALL
        # The call may be a special case, such as the model's longest input. A trace at a nearby shape can cover both.
        if self._counterexample is not None and _shapes(self._counterexample) != _shapes(tensors):
            yield self._counterexample, Dynamism.ALL
        yield tensors, Dynamism.ABOVE_ONE
        yield tensors, Dynamism.NONE

    def _exported(self, example: Inputs, dynamism: Dynamism) -> CheckedGraph:
        debug = self._placement.debug
        verbose = debug.logging.log_level < LogLevel.WARNING
        changed_inputs = list(self._expected.changed_inputs)
        exported = export(self._reference.module, self._layout, example, self._names, changed_inputs, dynamism, verbose)
        shapes = dict(zip(self._names, _shapes(self._tensors), strict=True))
        if not all(holds(guard, shapes) for guard in exported.guards):
            raise ConversionError("the export is not valid at the call's own shapes")
        if (saved := debug.save_onnx_models).save:
            file = Path(saved.path, f"{saved.name_prefix}_torch_exported_inference.onnx")
            save_graph(exported.model, file, inline=True)
        return CheckedGraph(exported, self._layout, self._placement)

    def _checked(self, graph: CheckedGraph) -> CheckedGraph:
        problem = graph.check(self._tensors, self._expected) or self._check_variations(graph, self._reference)
        if self._writes_attributes and not problem:  # the answers must not depend on what the first call left behind
            problem = self._check_variations(graph, Reference(self._module))
        if problem:
            target = self._placement.target
            advice = provider_of(target).advice
            raise ConversionError(
                f"with {target}, the graph does not match PyTorch: {problem}{'' if advice in problem else advice}"
            )
        return graph

    def _check_variations(self, graph: CheckedGraph, reference: Reference) -> str | None:
        for varied in variations(self._tensors, graph.accepts):
            expected = self._outcome_if_valid(reference, varied)
            if expected and (problem := graph.check(varied, expected)):
                self._counterexample = varied
                return problem
        return None

    def _outcome_if_valid(self, reference: Reference, invented: Inputs) -> Outcome | None:
        try:
            outcome = reference.run(self._layout, invented)
        except Exception:  # the module refuses it, in whatever way it likes
            return None
        reference.changed_attributes()
        return None if any(leaf.isnan().any() for leaf in flatten(outcome.result)[0]) else outcome


def _shapes(tensors: Inputs) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]
