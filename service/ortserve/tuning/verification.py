"""Checks a loaded model against its bundle's probes, on the device that will serve it."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
from pydantic import BaseModel

from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.bundle.folder import Probe
from ortserve.errors import ConversionError, InvalidInputError
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.session import Tensors

# Between runs on one device only rounding differs, so a leak between rows has less room to hide in.
_NEIGHBOUR_TOLERANCE = {"fp32": 1e-4, "fp16": TOLERANCE["fp16"]}
_LONG_TEXT = 256  # tokens


class Verification(BaseModel):
    reference: str
    probes: int
    max_error: float
    tolerance: float
    batching: bool
    padding: bool
    note: str | None = None  # why batching or padding is off


def verify(engine: Engine, probes: Sequence[Probe], limits: Limits, skip_long: bool = False) -> Verification:
    """Raises `ConversionError` if a row alone differs from the original. Batching and padding must earn their use.

    `skip_long` is for a device that has passed before: the longest text would be a third of a warm start.
    """
    if skip_long:
        probes = [probe for probe in probes if engine.item(probe.inputs, padding=False).length < _LONG_TEXT] or probes
    target, reference = engine.session.target, engine.manifest.reference
    try:
        alone = [Probe(probe.inputs, engine.run([probe.inputs])[0]) for probe in probes]
    except InvalidInputError as error:
        raise ConversionError(f"on {target}, unlike in {reference}, {error}") from error
    error_alone = _error([probe.outputs for probe in alone], probes)
    tolerance = TOLERANCE[target.precision]
    if error_alone > tolerance:
        raise ConversionError(
            f"on {target} the model differs from {reference}: relative error {error_alone:.2g}, limit {tolerance:g}"
        )
    batching_problem = _batching_problem(engine, alone, limits)
    padding_problem = batching_problem or _padding_problem(engine, alone, limits)
    varies = any(-1 in spec.shape for spec in engine.manifest.inputs)
    note = None
    if batching_problem:
        note = f"rows run one at a time, because {batching_problem}"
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


def _batching_problem(engine: Engine, alone: list[Probe], limits: Limits) -> str | None:
    if limits.max_rows == 1:
        return "the graph or the config allows only one row in a batch"
    for spec in engine.manifest.outputs:
        if not spec.batch_first:
            return f"the output {spec.name!r} does not have the batch as its first axis"
    by_shape: dict[object, list[Probe]] = {}
    for probe in alone:
        by_shape.setdefault(engine.item(probe.inputs, padding=False).group, []).append(probe)
    alike = max(by_shape.values(), key=len)
    if len(alike) < 2:
        return "no two probes have the same shape, so batching could not be checked"
    # The largest batch too: a model with a per-batch capacity only mixes rows when it is full.
    largest = min(limits.max_rows, max(2, limits.max_tokens // engine.item(alike[0].inputs, False).length))
    for size in sorted({2, largest}):
        if problem := _neighbour_problem(engine, list(islice(cycle(alike), size)), "batching"):
            return problem
    return None


def _padding_problem(engine: Engine, alone: list[Probe], limits: Limits) -> str | None:
    if engine.manifest.pad_values is None:
        return "tensors have no padding value" if engine.manifest.task == "tensor" else "the model has no pad token"
    by_length = {engine.item(probe.inputs, padding=True).length: probe for probe in alone}
    lengths = sorted(by_length)
    lengths = lengths[:2] + [length for length in lengths[2:] if length < _LONG_TEXT]
    chosen = [lengths[-1], *lengths[:-1]][: min(limits.max_rows, 4)]
    return _neighbour_problem(engine, [by_length[length] for length in chosen], "padding")


def _neighbour_problem(engine: Engine, alone: list[Probe], what: str) -> str | None:
    try:
        error = _error(engine.run([probe.inputs for probe in alone]), alone)
    except InvalidInputError as failure:
        return f"a batch of {len(alone)} fails: {failure}"
    if error > _NEIGHBOUR_TOLERANCE[engine.session.target.precision]:
        return f"{what} changes this model's answers (relative error {error:.2g})"
    return None


def _error(results: Sequence[Tensors], probes: Sequence[Probe]) -> float:
    """Over all probes at once, so that an output that happens to be near zero is judged on its usual scale."""
    errors = []
    for name in probes[0].outputs:
        actual, expected = [result[name] for result in results], [probe.outputs[name] for probe in probes]
        if [array.shape for array in actual] != [array.shape for array in expected]:
            return float("inf")
        errors.append(relative_error(np.concatenate(actual, axis=None), np.concatenate(expected, axis=None)))
    return max(errors)
