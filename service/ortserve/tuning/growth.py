"""Measures how a graph's memory grows with the size of a row, for a model whose callers choose that size.

The graph runs on two small rows, and reports the size of every value that it computes. Each size is then taken to
follow a power of the row's: 1 for a convolution's output, 2 for attention's scores.
"""

import math
import tempfile
from collections import Counter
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


def measure_growth(graph: StoredGraph) -> Growth | None:
    """None if the rows have a fixed shape, or if the graph takes only one size."""
    varying = [spec for spec in graph.spec.inputs if -1 in spec.shape]
    if not (graph.spec.raw_inputs and varying):
        return None
    model = ir.load(graph.file)
    infer_types(model)
    nodes, results = list(model.graph), list(model.graph.outputs)
    values = [
        value for node in nodes for value in node.outputs if value.name and not isinstance(value.type, ir.SequenceType)
    ]
    editor = Editor(model)
    sizes = [editor.add("Size", value) for value in values]
    model.graph.outputs[:] = sizes
    with tempfile.TemporaryDirectory() as scratch:
        save_graph(model, file := Path(scratch, "sizes.onnx"))
        runs = _run_growing_rows(Session(file, CPU, Resources(1), optimize=False), graph, values)
    if len(runs) < 2:
        return None
    (small_row, small), (large_row, large) = runs[-2:]
    names = [spec.name for spec in varying]
    count, smaller_count = (sum(row[name].size for name in names) for row in (large_row, small_row))
    powers = {
        value: Power(
            after, round(math.log(max(after / before, 1)) / math.log(count / smaller_count), 2) if before else 0
        )
        for value, before, after in zip(values, small, large, strict=True)
    }
    running = _alive_at_the_peak(nodes, powers, results)
    return Growth(
        inputs=names,
        values=count,
        running=_merged(running),
        outputs=_merged([powers[each] for each in results if each in powers]),
    )


def _run_growing_rows(session: Session, graph: StoredGraph, values: list[ir.Value]) -> list[tuple[Tensors, list[int]]]:
    """Each row that ran, and the bytes of each value. Rows repeat a probe, so they keep its values and its divisors."""
    probe = max((each.inputs for each in graph.probes), key=lambda row: sum(array.size for array in row.values()))
    copies, runs, factor = graph.spec.fixed_batch or 1, [], 1
    while factor <= _LARGEST_FACTOR:
        row = {
            spec.name: np.tile(probe[spec.name], [factor if size == -1 else 1 for size in spec.shape])
            for spec in graph.spec.inputs
        }
        try:
            counts = session.run({name: np.array([array] * copies) for name, array in row.items()}).values()
        except OrtserveError:  # such as past the end of a position table
            break
        runs.append((row, [int(n) * _item_bytes(value) for n, value in zip(counts, values, strict=True)]))
        grown = [after for before, after in zip(runs[0][1], runs[-1][1], strict=True) if after > before]
        if max(grown, default=0) > _MOST_MEASURED_BYTES:
            break
        factor *= 2
    return runs


def _item_bytes(value: ir.Value) -> int:
    return value.dtype.numpy().itemsize if value.dtype else 4


def _alive_at_the_peak(nodes: list[ir.Node], powers: dict[ir.Value, Power], results: list[ir.Value]) -> list[Power]:
    """The values that are in memory together when most is, for a row that is near the usual limit."""
    growing = {value: power for value, power in powers.items() if power.exponent > 0}
    scale = min(
        ((_TYPICAL_LIMIT_BYTES / each.size_bytes) ** (1 / max(each.exponent, 0.5)) for each in growing.values()),
        default=1,
    )
    last_read = {value: node for node in nodes for value in node.inputs}
    alive: dict[ir.Value, Power] = {}
    peak: list[Power] = []
    for node in nodes:
        alive |= {value: growing[value] for value in node.outputs if value in growing}
        peak = max(peak, list(alive.values()), key=lambda together: sum(each.at(scale) for each in together))
        alive = {
            value: power for value, power in alive.items() if last_read.get(value, node) is not node or value in results
        }
    return peak


def _merged(powers: list[Power]) -> list[Power]:
    by_exponent: Counter[float] = Counter()
    for power in powers:
        by_exponent[power.exponent] += power.size_bytes
    return [Power(size, exponent) for exponent, size in by_exponent.items()]
