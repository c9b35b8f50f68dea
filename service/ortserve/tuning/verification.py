"""Checks a loaded model against its bundle's probes, on the device that will serve it."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, cycle, islice

import numpy as np
from pydantic import BaseModel

from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.bundle.folder import Probe
from ortserve.bundle.manifest import GraphSpec
from ortserve.config.model import WHOLE_ADVICE
from ortserve.errors import ConversionError, InvalidInputError, RunError, RuntimeFailedError
from ortserve.runtime.agreement import TOLERANCE, in_order_of, relative_error
from ortserve.runtime.session import Tensors
from ortserve.tuning.plan import Setup

# Between runs on one device only rounding differs, so a leak between rows has less room to hide in.
_NEIGHBOUR_TOLERANCE = {"fp32": 1e-4, "int8": 1e-4, "fp16": TOLERANCE["fp16"], "bf16": 2e-2}
_MOST_PAIRS = 15
_CONCURRENT_RUNS = 8
_LOUDNESS = (3, 1000, -1000)
_LONG_TEXT = 256  # tokens


class Verification(BaseModel):
    reference: str  # what computed the probes' outputs
    compared_with: str | None = None  # the library call whose predictions the build compared with ours
    probes: int
    max_error: float
    tolerance: float
    batching: bool
    padding: bool
    note: str | None = None  # why batching or padding is off

    @property
    def allows(self) -> tuple[bool, bool]:
        """Whether batching and padding are allowed, as a tuple that compares greater when more is allowed."""
        return self.batching, self.padding


def verify(engine: Engine, probes: Sequence[Probe], setup: Setup, skip_long: bool = False) -> Verification:
    """Raises `ConversionError` if a row alone differs from the original. Also checks batching and padding.

    Each of those is allowed only if it leaves the answers unchanged. `skip_long` is for a device that has passed
    before: the longest text would be a third of a warm start.
    """
    engine = engine.for_stream()
    if skip_long:
        probes = [probe for probe in probes if engine.spec.length_of(probe.inputs) < _LONG_TEXT] or probes
    target = engine.runner.target
    reference = engine.spec.reference
    try:
        alone = [Probe(probe.inputs, engine.run([probe.inputs], alone=True)[0]) for probe in probes]
    except InvalidInputError as error:
        kind = RuntimeFailedError if isinstance(error, RunError) else ConversionError
        raise kind(f"{reference} runs this input, but {target} does not: {error}") from error
    error_alone = _error(engine.spec, [probe.outputs for probe in alone], probes)
    tolerance = setup.tolerance or TOLERANCE[setup.rounds_like]
    if error_alone > tolerance or math.isinf(error_alone):
        raise ConversionError(
            f"with {target}, the model differs from {reference}: relative error {error_alone:.2g}, limit {tolerance:g}"
        )
    neighbours = _NeighbourCheck(engine, alone, setup.limits, _NEIGHBOUR_TOLERANCE[setup.rounds_like])
    batching_problem = neighbours.batching_problem()
    padding_problem = batching_problem or neighbours.padding_problem()
    if engine.spec.decoder and engine.spec.sequences:  # the rows that share a decoder's step have any lengths
        batching_problem = padding_problem
    varies = any(-1 in spec.shape for spec in engine.spec.inputs)
    note = None
    if engine.spec.whole:
        note = "each request runs whole, because the first axis is the model's own"
    elif batching_problem:
        may_be_whole = engine.spec.raw_inputs and setup.limits.max_rows > 1
        note = f"rows run one at a time, because {batching_problem}{f'; {WHOLE_ADVICE}' * may_be_whole}"
    elif padding_problem and varies:
        note = f"only rows of equal shape share a batch, because {padding_problem}"
    return Verification(
        reference=reference,
        probes=len(probes),
        max_error=error_alone,
        tolerance=tolerance,
        batching=not batching_problem,
        padding=not padding_problem,
        note=note,
    )


def require_independent_streams(engine: Engine, probes: Sequence[Probe], setup: Setup, rows: int) -> None:
    """Two streams run different batches at once, and must get what each got on its own."""
    batches = [[probe.inputs] * rows for probe in probes[:2]]
    expected = [Probe({}, engine.for_stream().run(batch)[-1]) for batch in batches]

    def largest_error(first: int) -> float:
        own = engine.for_stream()
        turns = [(first + turn) % len(batches) for turn in range(_CONCURRENT_RUNS)]
        return _error(engine.spec, [own.run(batches[at])[-1] for at in turns], [expected[at] for at in turns])

    with ThreadPoolExecutor(2) as pool:
        error = max(pool.map(largest_error, range(2)))
    if error > _NEIGHBOUR_TOLERANCE[setup.rounds_like]:
        raise ConversionError(f"streams that run at once change each other's answers (relative error {error:.2g})")


@dataclass
class _NeighbourCheck:
    """Whether rows run together get the answers that they got `alone`."""

    engine: Engine
    alone: list[Probe]
    limits: Limits
    tolerance: float

    def batching_problem(self) -> str | None:
        engine = self.engine
        limits = self.limits
        if limits.max_rows == 1:
            return "the graph or the config allows only one row in a batch"
        for spec in engine.spec.outputs:
            if not spec.batch_first:
                return f"the output {spec.name!r} does not have the batch as its first axis"
        by_shape: dict[object, list[Probe]] = {}
        for probe in self.alone:
            by_shape.setdefault(engine.item(probe.inputs, padding=False).group, []).append(probe)
        alike = max(by_shape.values(), key=len)
        if len(alike) < 2:
            return "no two test inputs have the same shape, so batching could not be checked"
        # Arbitrary code may mix only some values, say by branching on the batch's sum, so it meets more pairs.
        batches = list(map(list, islice(combinations(alike, 2), _MOST_PAIRS if engine.spec.raw_inputs else 1)))
        # The largest batch too: a model with a per-batch capacity only mixes rows when it is full.
        largest = min(limits.max_rows, limits.max_tokens // engine.spec.length_of(alike[0].inputs))
        if largest > 2:
            batches.append(list(islice(cycle(alike), largest)))
        problem = next(filter(None, (self._problem(batch, "batching") for batch in batches)), None)
        if not problem and engine.spec.summarises_the_batch:
            return "the graph computes a value from all the rows of a batch"
        return problem or (self._loud_neighbour_problem(alike[0]) if engine.spec.raw_inputs else None)

    def _loud_neighbour_problem(self, probe: Probe) -> str | None:
        """Batches `probe` with scaled-up copies. Probes hold small numbers, and a model may mix only large ones."""
        for factor in _LOUDNESS:
            with np.errstate(over="ignore"):
                numbers = {name: x for name, x in probe.inputs.items() if x.dtype != object}
                loud = probe.inputs | {
                    name: np.asarray(np.int64(factor) * x).astype(x.dtype) for name, x in numbers.items()
                }
            with suppress(InvalidInputError):  # the batcher would run the two apart
                if (
                    error := _error(self.engine.spec, self.engine.run([loud, probe.inputs])[1:], [probe])
                ) > self.tolerance:
                    return f"batching changes this model's answers (relative error {error:.2g})"
        return None

    def padding_problem(self) -> str | None:
        if not self.engine.spec.can_be_padded:
            return "the model has no pad token" if self.engine.spec.max_length else "its input has no padding value"
        by_length = {self.engine.spec.length_of(probe.inputs): probe for probe in self.alone}
        lengths = sorted(by_length)
        lengths = lengths[:2] + [length for length in lengths[2:] if length < _LONG_TEXT]
        chosen = [lengths[-1], *lengths[:-1]][: min(self.limits.max_rows, 4)]
        return self._problem([by_length[length] for length in chosen], "padding")

    def _problem(self, batch: list[Probe], what: str) -> str | None:
        try:
            error = _error(self.engine.spec, self.engine.run([probe.inputs for probe in batch]), batch)
        except InvalidInputError as failure:
            return f"a batch of {len(batch)} fails: {failure}"
        return f"{what} changes this model's answers (relative error {error:.2g})" if error > self.tolerance else None


def _error(spec: GraphSpec, results: Sequence[Tensors], probes: Sequence[Probe]) -> float:
    """The error over all probes at once, so that an output that is near zero by chance is judged on its usual scale."""
    errors = []
    for output in spec.outputs:
        actual = [each[output.name] for each in results]
        expected = [probe.outputs[output.name] for probe in probes]
        actual = list(map(in_order_of, expected, actual)) if output.unordered else actual
        if [array.shape for array in actual] != [array.shape for array in expected]:
            return float("inf")
        errors.append(relative_error(np.concatenate(actual, axis=None), np.concatenate(expected, axis=None)))
    return max(errors)
