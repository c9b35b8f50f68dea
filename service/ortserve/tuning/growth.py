"""Measures how a model's memory grows with the size of a row, where its callers choose that size.

The model runs on a few small rows, and reports the size of every value that it computes. Each size is then taken to
follow a power of each variable axis: 1 for a convolution's output, 2 for attention's scores. An input whose
values set a size, such as a number of steps, is measured like one more axis.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.folder import StoredGraph
from ortserve.bundle.manifest import GraphSpec
from ortserve.errors import RunError, RuntimeFailedError
from ortserve.runtime.allocations import Allocation, ReportsAllocations
from ortserve.runtime.session import Tensors
from ortserve.tuning.graph_allocations import GraphAllocations
from ortserve.tuning.plan import VALUES, Growth, Power, extent

_MOST_MEASURED_BYTES = 2**26  # of one value
_LARGEST_FACTOR = 256
_MOST_MORE_VALUES = 2000  # that a loop in PyTorch makes for a longer row; watching each takes time
_TYPICAL_LIMIT_BYTES = 2**29
_STEPS = (2, 3, 1 / 2)  # from one size to the next. Some models need an odd size, and some take no larger one
_GUESSED_BYTES = 2**22  # the most that a guess counts for the probe, so that it always lets 16 times that length in
_MOST_SIZE_VALUES = 4  # in an input that may be a length, a shape or a scale
_BYTES_FOR_EACH_PLACE = 16  # in a range of that length, and a mask made from it

Axis = tuple[str, int]  # an input's name, and an axis of its rows
Factors = dict[Axis, float]  # by which the probe is stretched


def measure_growth(graph: StoredGraph, open_original: Callable[[], object] | None = None) -> Growth | None:
    """None if every row needs the same memory. `open_original` gives the runner, where that is not ONNX Runtime."""
    probe = max((each.inputs for each in graph.probes), key=_fullness)
    axes = [(spec.name, axis) for spec in graph.spec.inputs for axis, size in enumerate(spec.shape) if size == -1]
    numbers = [(name, VALUES) for name, array in probe.items() if _may_set_a_size(array)]
    if not (graph.spec.raw_inputs and (axes or numbers)):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        model = None
        with suppress(RuntimeFailedError):  # the graph cannot be made to count, so its growth is guessed
            model = open_original() if open_original else GraphAllocations(graph.file, Path(scratch))
        runs = _Runs(model if isinstance(model, ReportsAllocations) else None, graph.spec, probe)
        step, groups = _best_step(axes, runs)
        grouped = list(chain(*groups))
        by_shape = _measured(groups, dict.fromkeys(grouped, _starting_factor(grouped, step, runs)), step, runs)
        measured = {(name, axis) for group in by_shape.groups for name, axis, _ in group}
        parts = [by_shape, *_by_values(numbers, groups, step, runs)]
        if others := [axis for axis in axes if axis not in measured]:
            parts.append(_guessed(others, runs))
    parts = [part for part in parts if part.groups]
    return _joined(parts) if parts else None


def _fullness(row: Tensors) -> tuple[int, int]:
    return sum(array.size for array in row.values()), sum(int(np.count_nonzero(array)) for array in row.values())


def _may_set_a_size(array: NDArray[Any]) -> bool:
    is_suited = array.dtype.kind in "iu" or (array.dtype.kind == "f" and array.size <= _MOST_SIZE_VALUES)
    return is_suited and array.itemsize > 1 and extent(array, VALUES) > 0


class _Runs:
    """Runs the model on stretched rows. Each is made by repeating a probe, so it keeps its values and divisors."""

    def __init__(self, model: ReportsAllocations | None, spec: GraphSpec, probe: Tensors) -> None:
        self._model = model
        self._spec = spec
        self.probe = probe

    def length(self, axis: Axis, factor: float = 1) -> float:
        name, number = axis
        stretched = extent(self.probe[name], number) * factor
        return stretched if number == VALUES else max(int(stretched), 1)

    def at(self, factors: Factors) -> list[Allocation]:
        """Empty if the model does not take such a row, such as past the end of a position table."""
        row = dict(self.probe)
        for (name, axis), factor in factors.items():
            if axis == VALUES:
                with np.errstate(all="ignore"):
                    row[name] = np.asarray(row[name] * float(factor)).astype(row[name].dtype)
            else:
                row[name] = np.take(row[name], range(int(self.length((name, axis), factor))), axis, mode="wrap")
        with suppress(RunError):
            return self._model.allocations(self._as_batch(row)) if self._model else []
        return []

    def _as_batch(self, row: Tensors) -> Tensors:
        return {name: np.array([array] * (self._spec.fixed_batch or 1)) for name, array in row.items()}


def _best_step(axes: list[Axis], runs: _Runs) -> tuple[float, list[list[Axis]]]:
    """The first of `_STEPS` by which the most axes can be resized, and the groups of those axes."""
    tried: dict[float, list[list[Axis]]] = {}
    for step in _STEPS:
        tried[step] = _groups([axis for axis in axes if runs.length(axis, step) != runs.length(axis)], step, runs)
        if sum(map(len, tried[step])) == len(axes):
            break
    return max(tried.items(), key=lambda each: sum(map(len, each[1])))


def _groups(axes: list[Axis], step: float, runs: _Runs) -> list[list[Axis]]:
    """Axes that can only grow together, such as the lengths of token ids and their mask, form one group."""
    groups = [[axis] for axis in axes if runs.at({axis: step})]
    by_size: dict[float, list[Axis]] = {}
    for axis in axes:
        if [axis] not in groups:
            by_size.setdefault(runs.length(axis), []).append(axis)
    for group in [*by_size.values(), list(chain(*by_size.values()))]:
        if group and not any(set(group) & set(other) for other in groups) and runs.at(dict.fromkeys(group, step)):
            groups.append(group)
    return groups


def _starting_factor(axes: list[Axis], step: float, runs: _Runs) -> float:
    """How far to stretch the probe before measuring.

    Far enough that constant terms hardly affect the exponents, but so that one more step still runs.
    """
    if not axes or step < 1:
        return 1
    usual = runs.at({})
    smallest = _bytes_by_site(usual)
    enough_bytes = _MOST_MEASURED_BYTES / step**4  # attention over an image grows so fast
    factor = 1.0
    while factor < _LARGEST_FACTOR and (larger := runs.at(dict.fromkeys(axes, step * factor))):
        factor *= step
        if len(larger) > len(usual) + _MOST_MORE_VALUES:
            break
        if any(size > max(smallest[site], enough_bytes) for site, size in _bytes_by_site(larger).items()):
            break
    return max(factor / step, 1)


def _measured(groups: list[list[Axis]], start: Factors, step: float, runs: _Runs) -> Growth:
    allocations = runs.at(start)
    before = _bytes_by_site(allocations)
    exponents: dict[Hashable, tuple[float, ...]] = dict.fromkeys(before, ())
    measured = []
    for group in groups:
        factor = start[group[0]]
        if allocations and (after := _bytes_by_site(runs.at(start | dict.fromkeys(group, factor * step)))):
            ratio = runs.length(group[0], factor * step) / runs.length(group[0], factor)
            for site, size in before.items():
                exponents[site] += (_exponent(size, after[site], ratio),)
            measured.append([(*axis, runs.length(axis, factor)) for axis in group])
    growing = [
        (each, Power(each.size_bytes, exponents[each.site])) for each in allocations if any(exponents[each.site])
    ]
    return Growth(
        groups=measured,
        running=_merged(_held_at_the_peak(growing)),
        outputs=_merged(Power(each.size_bytes, exponents[each.site]) for each in allocations if each.is_result),
    )


def _exponent(before_bytes: int, after_bytes: int, ratio: float) -> float:
    """A value that only one of the runs made is in a branch, and is taken to grow as the row does."""
    if not (before_bytes and after_bytes):
        return 1 if before_bytes else 0
    return round(max(math.log(after_bytes / before_bytes, ratio), 0), 2)


def _by_values(numbers: list[Axis], groups: list[list[Axis]], step: float, runs: _Runs) -> Iterator[Growth]:
    """The extra memory for inputs whose values set a size. The row stays small, so that its shape does not hide it."""
    usual = _bytes_by_site(runs.at({}))
    sizing = []
    for number in numbers:
        doubled = _bytes_by_site(runs.at({number: 2}))
        if any(size > usual[site] > 0 for site, size in doubled.items()):
            sizing.append(number)
        elif not doubled and groups and runs.probe[number[0]].size <= _MOST_SIZE_VALUES:
            # It may be a length that must fit an axis. The model finds a wrong one only after it has made the mask.
            yield Growth(groups=[[(*number, 1)]], running=[Power(_BYTES_FOR_EACH_PLACE, (1,))], outputs=[])
    if not sizing:
        return
    start = dict.fromkeys(chain(*groups), 1.0) | dict.fromkeys(sizing, _starting_factor(sizing, 2, runs))
    growth = _measured([*([number] for number in sizing), *groups], start, step, runs)
    count = len(growth.sizing_inputs())
    running, outputs = (
        [each for each in part if any(each.exponents[:count])] for part in (growth.running, growth.outputs)
    )
    if running:
        yield Growth(groups=growth.groups, running=running, outputs=outputs)


def _guessed(axes: list[Axis], runs: _Runs) -> Growth:
    """The growth along axes that could not be measured. Most take only one size; the others may be quadratic."""
    sizes = [*(array.nbytes for array in runs.probe.values()), *(each.size_bytes for each in runs.at({}))]
    group = [(*axis, runs.length(axis)) for axis in axes]
    return Growth(groups=[group], running=[Power(min(max(sizes), _GUESSED_BYTES), (2,))], outputs=[])


def _joined(parts: list[Growth]) -> Growth:
    """The sum of several growths."""
    joined = Growth(groups=[group for part in parts for group in part.groups], running=[], outputs=[])
    before = 0
    for part in parts:
        after = len(joined.groups) - before - len(part.groups)
        for powers, total in ((part.running, joined.running), (part.outputs, joined.outputs)):
            total.extend(Power(size, (0,) * before + exponents + (0,) * after) for size, exponents in powers)
        before += len(part.groups)
    return joined


def _totals(spans: Iterable[tuple[Allocation, float]]) -> Iterator[tuple[float, int]]:
    """The total bytes held, and the step, wherever that total changes. `spans` pairs each allocation with its size."""
    changes: dict[int, float] = {}
    for allocation, size in spans:
        changes[allocation.made] = changes.get(allocation.made, 0) + size
        changes[allocation.last_held + 1] = changes.get(allocation.last_held + 1, 0) - size
    steps = sorted(changes)
    return zip(accumulate(changes[step] for step in steps), steps, strict=True)


def _bytes_by_site(allocations: list[Allocation]) -> Counter[Hashable]:
    """The most bytes that each site holds at once. In a loop, that is one value, or all if they are collected."""
    by_site: dict[Hashable, list[tuple[Allocation, float]]] = {}
    for each in allocations:
        by_site.setdefault(each.site, []).append((each, each.size_bytes))
    return Counter({site: int(max(_totals(spans))[0]) for site, spans in by_site.items()})


def _held_at_the_peak(growing: list[tuple[Allocation, Power]]) -> list[Power]:
    """The values that are in memory at the peak, for a row that is near the usual memory limit."""
    merged = _merged(power for _, power in growing if power.size_bytes)
    scale = min(
        ((_TYPICAL_LIMIT_BYTES / each.size_bytes) ** (1 / max(sum(each.exponents), 0.5)) for each in merged), default=1
    )
    scaled = ((each, power.at([scale] * len(power.exponents))) for each, power in growing)
    _, peak = max(_totals(scaled), default=(0, 0))
    return [power for each, power in growing if each.made <= peak <= each.last_held]


def _merged(powers: Iterable[Power]) -> list[Power]:
    by_exponent: Counter[tuple[float, ...]] = Counter()
    for power in powers:
        by_exponent[power.exponents] += power.size_bytes
    return [Power(size, exponent) for exponent, size in by_exponent.items()]
