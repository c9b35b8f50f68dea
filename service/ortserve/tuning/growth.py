"""Measures how a graph's memory grows with the size of a row, for a model whose callers choose that size.

The graph runs on a few small rows, and reports the size of every value that it computes. Each size is then taken to
follow a power of each variable axis: 1 for a convolution's output, 2 for attention's scores.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortserve.bundle.folder import StoredGraph
from ortserve.errors import OrtserveError
from ortserve.graph.editing import Editor, infer_types
from ortserve.graph.files import save_graph
from ortserve.runtime.providers import CPU
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session, Tensors
from ortserve.tuning.plan import Growth, Power

_MOST_MEASURED_BYTES = 2**22  # of the largest value; the next size may be 16 times that
_LARGEST_FACTOR = 256
_TYPICAL_LIMIT_BYTES = 2**29


Axis = tuple[str, int]  # an input's name, and an axis of its rows
Measure = Callable[[dict[Axis, int]], list[int] | None]  # each value's bytes, with the probe repeated along axes


def measure_growth(graph: StoredGraph) -> Growth | None:
    """None if the rows have a fixed shape, or if the graph takes only one size."""
    axes = [(spec.name, axis) for spec in graph.spec.inputs for axis, size in enumerate(spec.shape) if size == -1]
    if not (graph.spec.raw_inputs and axes):
        return None
    model = ir.load(graph.file)
    infer_types(model)
    nodes, results = list(model.graph), list(model.graph.outputs)
    values = [
        value for node in nodes for value in node.outputs if value.name and not isinstance(value.type, ir.SequenceType)
    ]
    editor = Editor(model)
    model.graph.outputs[:] = [_size_of(value, editor) for value in values]
    probe = max((each.inputs for each in graph.probes), key=lambda row: sum(array.size for array in row.values()))
    with tempfile.TemporaryDirectory() as scratch:
        save_graph(model, file := Path(scratch, "sizes.onnx"))
        session = Session(file, CPU, Resources(1), optimize=False)
        measure = partial(_measure, session, probe, graph.spec.fixed_batch or 1, values)
        groups = _groups(axes, probe, measure)
        start = dict.fromkeys(chain(*groups), _starting_factor(groups, measure))
        before = measure(start)
        if not (groups and before):
            return None
        doubled = [measure(start | {axis: 2 * start[axis] for axis in group}) or before for group in groups]
    powers = {
        value: Power(size, tuple(round(math.log2(max(each / size, 1)), 2) if size else 0 for each in after))
        for value, size, after in zip(values, before, zip(*doubled, strict=True), strict=True)
    }
    return Growth(
        groups=[[(name, axis, probe[name].shape[axis] * start[name, axis]) for name, axis in each] for each in groups],
        running=_merged(_alive_at_the_peak(nodes, powers, results)),
        outputs=_merged([powers[each] for each in results if each in powers]),
        is_complete=not any(model.graph.subgraphs()),
    )


def _size_of(value: ir.Value, editor: Editor) -> ir.Value:
    """ONNX's `Attention` hides its scores, so they count as part of its output."""
    size, node = editor.add("Size", value), value.producer()
    if node and (node.domain, node.op_type) == ("", "Attention") and value is node.outputs[0]:
        queries, keys = (editor.add("Shape", each) for each in node.inputs[:2])
        heads = node.attributes.get_int("q_num_heads") or editor.add("Gather", queries, 1)
        scores = editor.add("Mul", *(editor.add("Gather", shape, -2) for shape in (queries, keys)))
        size = editor.add("Add", size, editor.add("Mul", scores, heads))
    return size


def _measure(
    session: Session, probe: Tensors, copies: int, values: list[ir.Value], factors: dict[Axis, int]
) -> list[int] | None:
    """Rows repeat a probe, so they keep its values and its divisors."""
    row = {name: np.tile(x, [factors.get((name, axis), 1) for axis in range(x.ndim)]) for name, x in probe.items()}
    try:
        counts = session.run({name: np.array([array] * copies) for name, array in row.items()}).values()
    except OrtserveError:  # such as past the end of a position table
        return None
    return [int(count) * _item_bytes(value) for count, value in zip(counts, values, strict=True)]


def _groups(axes: list[Axis], probe: Tensors, measure: Measure) -> list[list[Axis]]:
    """Axes that can only grow together, such as the lengths of token ids and their mask, form one group."""
    groups = [[axis] for axis in axes if measure({axis: 2})]
    by_size: dict[int, list[Axis]] = {}
    for name, axis in axes:
        if [(name, axis)] not in groups:
            by_size.setdefault(probe[name].shape[axis], []).append((name, axis))
    for group in [*by_size.values(), list(chain(*by_size.values()))]:
        if group and not any(set(group) & set(other) for other in groups) and measure(dict.fromkeys(group, 2)):
            groups.append(group)
    return groups


def _starting_factor(groups: list[list[Axis]], measure: Measure) -> int:
    """Large enough that constant terms hardly bend the exponents, and so that twice that still runs."""
    axes, smallest, factor = list(chain(*groups)), measure({}) or [], 1
    while factor < _LARGEST_FACTOR and (sizes := measure(dict.fromkeys(axes, 2 * factor))):
        factor *= 2
        if any(after > max(before, _MOST_MEASURED_BYTES) for before, after in zip(smallest, sizes, strict=True)):
            break
    return max(factor // 2, 1)


def _item_bytes(value: ir.Value) -> int:
    return value.dtype.numpy().itemsize if value.dtype else 4


def _alive_at_the_peak(nodes: list[ir.Node], powers: dict[ir.Value, Power], results: list[ir.Value]) -> list[Power]:
    """The values that are in memory together when most is, for a row that is near the usual limit."""
    growing = {value: power for value, power in powers.items() if any(power.exponents)}
    scale = min(
        ((_TYPICAL_LIMIT_BYTES / each.size_bytes) ** (1 / max(sum(each.exponents), 0.5)) for each in growing.values()),
        default=1,
    )
    last_read = {value: node for node in nodes for value in node.inputs}
    alive: dict[ir.Value, Power] = {}
    peak: list[Power] = []
    for node in nodes:
        alive |= {value: growing[value] for value in node.outputs if value in growing}
        peak = max(
            peak,
            list(alive.values()),
            key=lambda together: sum(each.at([scale] * len(each.exponents)) for each in together),
        )
        alive = {
            value: power for value, power in alive.items() if last_read.get(value, node) is not node or value in results
        }
    return peak


def _merged(powers: list[Power]) -> list[Power]:
    by_exponent: Counter[tuple[float, ...]] = Counter()
    for power in powers:
        by_exponent[power.exponents] += power.size_bytes
    return [Power(size, exponent) for exponent, size in by_exponent.items()]
