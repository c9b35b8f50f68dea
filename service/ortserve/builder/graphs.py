"""Converts one graph of a model, and records the probes to check it against."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortserve.builder import samples
from ortserve.builder.sources.original import SourceGraph, WrittenGraph
from ortserve.bundle.folder import PROBES_FILE, Probe, graph_file, write_rows
from ortserve.bundle.manifest import GraphSpec, OutputSpec
from ortserve.child import WARNING, Progress
from ortserve.errors import ConversionError, SourceError, first_line
from ortserve.graph.guards import Guard, describe, holds
from ortserve.graph.rows import summarises_the_batch
from ortserve.runtime.session import Tensors

_PROBED_SHAPES = 3


def write_graph(
    name: str, graph: SourceGraph, probes: list[Probe], folder: Path, convert: bool, progress: Progress
) -> GraphSpec:
    """Without `convert` only the probes are written, since PyTorch will run the model."""
    file, batches = graph_file(folder, name), [_batch([probe.inputs], graph) for probe in probes]
    written = WrittenGraph({output: output for output in probes[0].outputs}, [])
    if convert:
        progress("converting to ONNX")
        written = graph.original.write_graph(file, batches)
    served = []
    for probe in probes:
        if (broken := broken_guard(written.guards, probe.inputs, graph.spec)) is None:
            served.append(probe)
        elif graph.spec.raw_inputs:
            progress(f"{WARNING}the converted model is only valid where {broken}; other shapes will be refused")
        else:
            raise ConversionError(
                f"the model branches on its input's shape: the converted model would only be valid where {broken}"
            )

    batch_first = _batch_first_outputs(graph, served[0])
    served = [_without_batch_axis(probe, batch_first) for probe in served]
    write_rows(folder, name, PROBES_FILE, served)
    outputs = tuple(
        _output_spec(output, graph_name, output in batch_first, graph, served)
        for output, graph_name in written.output_names.items()
    )
    found = {
        "outputs": outputs,
        "reference": graph.original.name,
        "guards": tuple(written.guards),
        "summarises_the_batch": convert and graph.spec.raw_inputs and summarises_the_batch(ir.load(file)),
    }
    return graph.spec.model_copy(update=found)


def original_outputs(graph: SourceGraph, spec: GraphSpec, row: Tensors) -> Tensors:
    return _without_batch_axis(_probe(row, graph), {each.name for each in spec.outputs if each.batch_first}).outputs


def _output_spec(name: str, graph_name: str, batch_first: bool, graph: SourceGraph, probes: list[Probe]) -> OutputSpec:
    spec = graph.spec
    shapes, lengths = [probe.outputs[name].shape for probe in probes], [spec.length_of(each.inputs) for each in probes]
    shape = _common_shape(shapes)
    per_token = (axis for axis, size in enumerate(shape) if size == -1 and [each[axis] for each in shapes] == lengths)
    return OutputSpec(
        name=name,
        graph_name=graph_name,
        dtype=probes[0].outputs[name].dtype.name,
        shape=shape,
        batch_first=batch_first,
        length_axis=next(per_token, None),
        unordered=name in graph.unordered,
    )


def broken_guard(guards: Sequence[Guard], row: Tensors, spec: GraphSpec) -> str | None:
    shapes = {name: (spec.fixed_batch or 1, *array.shape) for name, array in row.items()}
    return next((describe(guard) for guard in guards if not holds(guard, shapes)), None)


def _without_batch_axis(probe: Probe, batch_first: set[str]) -> Probe:
    return Probe(
        probe.inputs, {name: array[0, ...] if name in batch_first else array for name, array in probe.outputs.items()}
    )


def _batch(rows: Sequence[Tensors], graph: SourceGraph) -> Tensors:
    rows = [rows[0]] * graph.spec.fixed_batch if graph.spec.fixed_batch else rows
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _probe(row: Tensors, graph: SourceGraph) -> Probe:
    try:
        outputs = graph.original.run(_batch([row], graph))
    except ConversionError:
        raise
    except Exception as error:
        shapes = {name: list(array.shape) for name, array in row.items()}
        raise SourceError(f"the model fails on a row with the shapes {shapes}: {first_line(error)}") from error
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values()):
        raise SourceError("the model returns NaN")
    return Probe(row, outputs)


def record_probes(graph: SourceGraph, sampled: list[Tensors]) -> list[Probe]:
    """With their batch axis. `sampled` are the user's own rows, for a graph with raw inputs."""
    if not graph.spec.raw_inputs:
        return [_probe(row, graph) for row in graph.rows]
    specs = graph.spec.inputs
    probes = [_probe(row, graph) for row in sampled]
    failures: list[SourceError] = []

    def add_probes(shapes: dict[str, tuple[int, ...]]) -> bool:
        before = len(probes)
        for row in samples.invented_rows(specs, shapes, graph.known_words):
            try:
                probes.append(_probe(row, graph))
            except SourceError as error:
                failures.append(error)
        return len(probes) > before

    candidates = [*filter(None, [graph.known_shapes]), *samples.candidate_shapes(specs)]
    working = 0
    for index, shapes in enumerate(candidates):
        if working < _PROBED_SHAPES and shapes not in candidates[:index]:
            working += add_probes(shapes)
    if (smallest := samples.smallest_shapes(specs)) not in candidates:
        add_probes(smallest)
    if not probes:
        raise SourceError(f"{failures[0]}. Check `inputs`, or give real rows as `samples`")
    return probes


def _batch_first_outputs(graph: SourceGraph, probe: Probe) -> set[str]:
    """The outputs whose first axis follows the batch size."""
    size = graph.spec.fixed_batch or 1
    names = {name for name, array in probe.outputs.items() if array.shape[:1] == (size,)}
    if graph.spec.fixed_batch:
        return names
    try:
        outputs = graph.original.run(_batch([probe.inputs] * 3, graph))
    except Exception:  # the model takes one row at a time; the check at load finds that again, and reports it
        return names
    return {name for name in names if name in outputs and outputs[name].shape[:1] == (3,)}


def _common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=False))
