"""Converts one graph of a model, and records the probes to check it against."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortserve.builder import samples
from ortserve.builder.originals.base import SourceGraph, WrittenGraph
from ortserve.bundle.folder import PROBES_FILE, Probe, graph_file, write_rows
from ortserve.bundle.manifest import GraphSpec, OutputSpec
from ortserve.child import Progress
from ortserve.config.model import WHOLE_ADVICE
from ortserve.errors import ConversionError, SourceError, first_line
from ortserve.graph.guards import Guard, describe, holds
from ortserve.graph.missing_values import inputs_with_missing_values
from ortserve.graph.rows import summarises_the_batch
from ortserve.runtime.agreement import relative_error
from ortserve.runtime.session import Tensors

TORCH_ADVICE = ". `provider: torch` serves this model without converting it"
_PROBED_SHAPES = 3
_REPEATED_PROBES = 3
_MOST_GAPS = 16  # in each input of a probe with missing values
_SAME_RUN = 1e-4  # a relative error


def write_graph(
    name: str, graph: SourceGraph, probes: list[Probe], folder: Path, convert: bool, progress: Progress
) -> tuple[GraphSpec, list[str]]:
    """Writes the graph and its probes, and returns the completed spec and any warnings.

    Without `convert` only the probes are written, since PyTorch will run the model.
    """
    file = graph_file(folder, name)
    batches = [batch_of([probe.inputs], graph) for probe in probes]
    written = WrittenGraph({output: output for output in probes[0].outputs}, [])
    if convert:
        progress("converting to ONNX")
        with offering_torch(graph, probes):
            written = graph.original.write_graph(file, batches)
    _require_repeatable(graph, probes)
    _require_independent_rows(graph, probes)
    served = []
    warnings = []
    for probe in probes:
        if (broken := broken_guard(written.guards, probe.inputs, graph.spec)) is None:
            served.append(probe)
        elif graph.spec.raw_inputs:
            warnings.append(f"the converted model is only valid where {broken}; other shapes will be refused")
        else:
            raise ConversionError(
                f"the model branches on its input's shape: the converted model would only be valid where {broken}"
                f"{TORCH_ADVICE * graph.original.runs_in_torch}"
            )

    written_model = ir.load(file) if convert and graph.spec.raw_inputs else None
    missing = inputs_with_missing_values(written_model) if written_model else set()
    served += _probes_with_missing_values(served[0], missing, graph)
    batch_first = _batch_first_outputs(graph, served[0])
    served = [_without_batch_axis(probe, batch_first) for probe in served]
    write_rows(folder, name, PROBES_FILE, served)
    outputs = tuple(
        _output_spec(output, graph_name, output in batch_first, graph, served)
        for output, graph_name in written.output_names.items()
    )
    found = {
        "inputs": tuple(each.model_copy(update={"takes_missing": each.name in missing}) for each in graph.spec.inputs),
        "outputs": outputs,
        "reference": graph.original.name,
        "guards": tuple(written.guards),
        "summarises_the_batch": written_model is not None and summarises_the_batch(written_model),
    }
    return graph.spec.model_copy(update=found), list(dict.fromkeys(warnings))


@contextmanager
def offering_torch(graph: SourceGraph, probes: list[Probe]) -> Iterator[None]:
    """Names `provider: torch` in the error of a failed conversion, if that would serve the model."""
    try:
        yield
    except ConversionError as error:
        if graph.original.runs_in_torch and _is_repeatable(graph, probes):
            raise ConversionError(f"{error}{TORCH_ADVICE}") from error
        raise


def are_alike(outputs: Tensors, others: Tensors) -> bool:
    """Whether the outputs of two runs, on this machine's CPU or a similar one, differ only by rounding."""
    return outputs.keys() == others.keys() and all(
        relative_error(outputs[name], others[name]) <= _SAME_RUN for name in outputs
    )


def _is_repeatable(graph: SourceGraph, probes: list[Probe]) -> bool:
    return all(are_alike(_probe(each.inputs, graph).outputs, each.outputs) for each in probes[:_REPEATED_PROBES])


def _require_repeatable(graph: SourceGraph, probes: list[Probe]) -> None:
    if not _is_repeatable(graph, probes):
        fix = (
            "Pass `training=self.training` to any F.dropout, and keep no state between calls"
            if graph.original.runs_in_torch
            else "Export it again in eval mode, without random operators"
        )
        raise SourceError(f"the model is random or stateful: it gives two answers for one input. {fix}")


def _require_independent_rows(graph: SourceGraph, probes: list[Probe]) -> None:
    """A fixed batch is filled with copies of a row, so a row's answer must not depend on the other rows."""
    if (size := graph.spec.fixed_batch or 1) == 1:
        return
    first, *others = [each for each in probes if _shapes(each.inputs) == _shapes(probes[0].inputs)]
    for other in others:
        batch = {name: np.stack([x, *[other.inputs[name]] * (size - 1)]) for name, x in first.inputs.items()}
        for name, together in graph.original.run(batch).items():
            alone = first.outputs[name]
            is_by_row = alone.shape[:1] == together.shape[:1] == (size,)
            if relative_error(*(x[:1] if is_by_row else x for x in (together, alone))) > _SAME_RUN:
                raise SourceError(
                    f"the model takes exactly {size} rows, and its output {name!r} mixes them; {WHOLE_ADVICE}"
                )


def _probes_with_missing_values(probe: Probe, names: set[str], graph: SourceGraph) -> list[Probe]:
    """A copy of `probe` with NaN in the inputs `names`, so that each device is checked on missing values.

    A model may accept NaN in only some columns, so each position is tried in turn.
    """
    places = [(name, at) for name in sorted(names) for at in islice(np.ndindex(probe.inputs[name].shape), _MOST_GAPS)]
    for name, at in places:
        row = probe.inputs | {name: probe.inputs[name].copy()}
        row[name][at] = np.nan
        with suppress(SourceError):
            probe = _probe(row, graph)
    return [probe] if places else []


def _shapes(row: Tensors) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in row.items()}


def original_outputs(graph: SourceGraph, spec: GraphSpec, row: Tensors) -> Tensors:
    if spec.decoder:
        return graph.original.generate(spec, [row])[0]
    return _without_batch_axis(_probe(row, graph), {each.name for each in spec.outputs if each.batch_first}).outputs


def _output_spec(name: str, graph_name: str, batch_first: bool, graph: SourceGraph, probes: list[Probe]) -> OutputSpec:
    spec = graph.spec
    shapes = [probe.outputs[name].shape for probe in probes]
    lengths = [spec.length_of(each.inputs) for each in probes]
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


def batch_of(rows: Sequence[Tensors], graph: SourceGraph) -> Tensors:
    rows = [rows[0]] * graph.spec.fixed_batch if graph.spec.fixed_batch else rows
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _probe(row: Tensors, graph: SourceGraph) -> Probe:
    try:
        outputs = graph.original.run(batch_of([row], graph))
    except ConversionError:
        raise
    except Exception as error:
        raise SourceError(f"the model fails on a row with the shapes {_shapes(row)}: {first_line(error)}") from error
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values()):
        raise SourceError("the model returns NaN")
    return Probe(row, outputs)


def record_probes(graph: SourceGraph, sampled: list[Tensors]) -> list[Probe]:
    """Runs the original on the test inputs. The recorded outputs still have their batch axis.

    `sampled` are the user's own rows, for a graph with raw inputs.
    """
    if not graph.spec.raw_inputs:
        return [_probe(row, graph) for row in graph.rows]
    specs = graph.spec.inputs
    try:
        probes = [_probe(row, graph) for row in sampled]
    except SourceError as error:
        raise SourceError(f"on one of its `samples`, or on the EXAMPLE of its hooks, {error}") from error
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
        whole = "" if graph.spec.whole else f"; {WHOLE_ADVICE}"
        raise SourceError(f"{failures[0]}. Check the shapes of its inputs, or give real rows as `samples`{whole}")
    return probes


def _batch_first_outputs(graph: SourceGraph, probe: Probe) -> set[str]:
    """The outputs whose first axis follows the batch size."""
    size = graph.spec.fixed_batch or 1
    names = {name for name, array in probe.outputs.items() if array.shape[:1] == (size,)}
    if graph.spec.fixed_batch:
        return names
    try:
        outputs = graph.original.run(batch_of([probe.inputs] * 3, graph))
    except Exception:  # the model takes one row at a time; the check at load finds that again, and reports it
        return names
    return {name for name in names if name in outputs and outputs[name].shape[:1] == (3,)}


def _common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=False))
