"""Builds a bundle from a source. The server runs this in a child process."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortserve.bundle.folder import GRAPH_FILE, Probe, finish_bundle
from ortserve.bundle.identity import Origin, bundle_version
from ortserve.bundle.manifest import Manifest, OutputSpec
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.convert import samples
from ortserve.convert.files_read import files_read
from ortserve.convert.hooks import copy_hooks, example_rows, try_decoding
from ortserve.convert.sources import load_source
from ortserve.convert.sources.original import LoadedModel, WrittenGraph
from ortserve.errors import ConversionError, SourceError, first_line
from ortserve.graph.guards import describe, holds
from ortserve.graph.rows import summarises_the_batch
from ortserve.runtime.session import Tensors

_PROBED_SHAPES = 3


def build(source: dict[str, Any], name: str, recipe: str, commit: str | None, out: str, progress: Progress) -> Any:
    """Fills the new folder `out` from a local `source`, which users know as `name`. Returns its `Origin`."""
    local, folder = Source.model_validate(source), Path(out)
    folder.mkdir()
    tempfile.tempdir = str(folder.parent)  # the server removes this, even if we are killed
    if local.hooks:
        copy_hooks(local.hooks, folder)
    progress("loading the model")
    loaded = load_source(local, folder, progress)
    interface = loaded.interface.model_copy(update={"hooks": bool(local.hooks)})
    sampled = example_rows(interface, folder) if local.hooks else []
    sampled = [] if loaded.rows else sampled + samples.sample_rows(local.samples, interface, folder)
    with files_read(local.path.parent) if local.kind == "python" else nullcontext(list[Path]()) as read_by_forward:
        probes = _probes(loaded, sampled[: samples.SAMPLES_AS_PROBES])
    files = sorted({*loaded.files, *read_by_forward})
    origin = Origin(commit=commit, files=[os.path.relpath(file, local.path.parent) for file in files])
    version = bundle_version(local, recipe, origin)

    batches = [_batch([probe.inputs], loaded) for probe in probes]
    graph = WrittenGraph({output: output for output in probes[0].outputs}, [])
    if local.convert:
        progress("converting to ONNX")
        graph = loaded.original.write_graph(folder / GRAPH_FILE, batches)
    served = []
    for probe, batch in zip(probes, batches, strict=True):
        broken = _broken_guard(graph, batch)
        if broken is None:
            served.append(probe)
        elif loaded.rows:
            raise ConversionError(f"the model branches on its input's shape: one graph only holds where {broken}")
        else:
            progress(f"warning: the graph only holds where {broken}; other shapes will be refused")

    batch_first = _batch_first_outputs(loaded, served[0])
    served = [_without_batch_axis(probe, batch_first) for probe in served]
    evaluation = []
    if local.convert:
        progress("recording the original's answers")
        rows = [row for row in sampled or loaded.evaluation if not _broken_guard(graph, _batch([row], loaded))]
        evaluation = [_without_batch_axis(_probe(row, loaded), batch_first) for row in rows]
    outputs = tuple(
        OutputSpec(
            name=output,
            graph_name=graph_name,
            dtype=served[0].outputs[output].dtype.name,
            shape=_common_shape([probe.outputs[output].shape for probe in served]),
            batch_first=output in batch_first,
        )
        for output, graph_name in graph.output_names.items()
    )
    settings = loaded.interface.settings or {
        "example_shapes": {key: array.shape for key, array in served[0].inputs.items()}
    }
    manifest = Manifest(
        task=loaded.interface.task,
        inputs=loaded.interface.inputs,
        settings=settings,
        hooks=interface.hooks,
        version=version,
        source=name,
        reference=loaded.original.name,
        outputs=outputs,
        guards=tuple(graph.guards),
        fixed_batch=loaded.fixed_batch,
        summarises_the_batch=local.convert and not loaded.rows and summarises_the_batch(ir.load(folder / GRAPH_FILE)),
        pad_values=loaded.pad_values,
    )
    if local.hooks:
        try_decoding(manifest, folder, lambda row: _without_batch_axis(_probe(row, loaded), batch_first).outputs)
    finish_bundle(folder, manifest, served, evaluation)
    return origin.model_dump()


def _broken_guard(graph: WrittenGraph, batch: Tensors) -> str | None:
    shapes = {name: array.shape for name, array in batch.items()}
    return next((describe(guard) for guard in graph.guards if not holds(guard, shapes)), None)


def _without_batch_axis(probe: Probe, batch_first: set[str]) -> Probe:
    return Probe(
        probe.inputs, {name: array[0, ...] if name in batch_first else array for name, array in probe.outputs.items()}
    )


def _batch(rows: Sequence[Tensors], loaded: LoadedModel) -> Tensors:
    rows = [rows[0]] * loaded.fixed_batch if loaded.fixed_batch else rows
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _probe(row: Tensors, loaded: LoadedModel) -> Probe:
    try:
        outputs = loaded.original.run(_batch([row], loaded))
    except ConversionError:
        raise
    except Exception as error:
        shapes = {name: list(array.shape) for name, array in row.items()}
        raise SourceError(f"the model fails on a row with the shapes {shapes}: {first_line(error)}") from error
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values()):
        raise SourceError("the model returns NaN")
    return Probe(row, outputs)


def _probes(loaded: LoadedModel, sampled: list[Tensors]) -> list[Probe]:
    if loaded.rows:
        return [_probe(row, loaded) for row in loaded.rows]
    specs = loaded.interface.inputs
    probes = [_probe(row, loaded) for row in sampled]
    failures: list[SourceError] = []

    def add_probes(shapes: dict[str, tuple[int, ...]]) -> bool:
        before = len(probes)
        for row in samples.invented_rows(specs, shapes):
            try:
                probes.append(_probe(row, loaded))
            except SourceError as error:
                failures.append(error)
        return len(probes) > before

    candidates = [*filter(None, [loaded.known_shapes]), *samples.candidate_shapes(specs)]
    working = 0
    for index, shapes in enumerate(candidates):
        if working < _PROBED_SHAPES and shapes not in candidates[:index]:
            working += add_probes(shapes)
    if (smallest := samples.smallest_shapes(specs)) not in candidates:
        add_probes(smallest)
    if not probes:
        raise SourceError(f"{failures[0]}. Check `inputs`, or give real rows as `samples`")
    return probes


def _batch_first_outputs(loaded: LoadedModel, probe: Probe) -> set[str]:
    """The outputs whose first axis follows the batch size."""
    size = loaded.fixed_batch or 1
    names = {name for name, array in probe.outputs.items() if array.shape[:1] == (size,)}
    if loaded.fixed_batch:
        return names
    try:
        outputs = loaded.original.run(_batch([probe.inputs] * 3, loaded))
    except Exception:  # the model takes one row at a time; the check at load finds that again, and reports it
        return names
    return {name for name in names if name in outputs and outputs[name].shape[:1] == (3,)}


def _common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=False))
