"""Builds a bundle from a source. The server runs this in a child process."""

import os
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortserve.builder import samples
from ortserve.builder.end_to_end import compare_with_reference
from ortserve.builder.files_read import files_read
from ortserve.builder.graphs import broken_guard, original_outputs, record_probes, write_graph
from ortserve.builder.hooks import copy_hooks, example_rows, try_decoding
from ortserve.builder.recording import record_evaluation
from ortserve.builder.sources import load_source
from ortserve.builder.sources.original import SourceGraph
from ortserve.bundle.folder import (
    EVALUATION_FILE,
    USUAL_TEXTS,
    USUAL_TEXTS_FILE,
    Probe,
    StoredGraph,
    write_manifest,
    write_rows,
)
from ortserve.bundle.identity import Origin, bundle_version
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, Manifest
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.runtime.cpu import usable_cores


def build(
    source: dict[str, Any], name: str, recipe: str, commit: str | None, out: str, evaluate: bool, progress: Progress
) -> Any:
    """Fills the new folder `out` from a local `source`, which users know as `name`. Returns its `Origin`.

    Only with `evaluate` is the bundle sure to hold what a lower precision is judged on.
    """
    _share_the_cores()
    local, folder = Source.model_validate(source), Path(out)
    folder.mkdir()
    tempfile.tempdir = str(folder.parent)  # the server removes this, even if we are killed
    if local.hooks:
        copy_hooks(local.hooks, folder)
    progress("loading the model")
    loaded = load_source(local, folder, progress)
    graphs, interface = dict(loaded.graphs), loaded.interface.model_copy(update={"hooks": bool(local.hooks)})
    own_rows = example_rows(interface, folder) if local.hooks else []
    if interface.graph.raw_inputs:  # other tasks' loaders read `samples` themselves
        own_rows += samples.sample_rows(local.samples, interface, folder)
        graphs[MAIN_GRAPH] = replace(graphs[MAIN_GRAPH], evaluation=own_rows)
    with files_read(local.path.parent) if local.kind == "python" else nullcontext(list[Path]()) as read_by_forward:
        probes = {key: record_probes(graph, own_rows[: samples.SAMPLES_AS_PROBES]) for key, graph in graphs.items()}
    files = sorted({*loaded.files, *read_by_forward})
    origin = Origin(commit=commit, files=[os.path.relpath(file, local.path.parent) for file in files])
    version = bundle_version(local, recipe, origin)

    specs = {
        key: write_graph(key, graph, probes[key], folder, local.convert, progress) for key, graph in graphs.items()
    }
    has_no_samples = not any(graph.evaluation for graph in graphs.values())  # then no later build could add anything
    evaluate = local.convert and (evaluate or bool(loaded.judge) or has_no_samples)
    for key, graph in graphs.items() if local.convert else ():
        _write_evaluation(key, graph, specs[key], folder, evaluate, progress)
    manifest = Manifest(
        **dict(interface) | {"graphs": specs},
        version=version,
        source=name,
        has_evaluation=evaluate,
        notes=loaded.notes,
        warnings=loaded.warnings,
    )
    if interface.graph.raw_inputs:
        example = StoredGraph(folder, manifest, MAIN_GRAPH).probes[0].inputs
        manifest.settings["example_shapes"] = {key: array.shape for key, array in example.items()}
        manifest.settings["example_words"] = {key: x.flat[0] for key, x in example.items() if x.dtype == object}
    if loaded.judge and (finding := loaded.judge(StoredGraph(folder, manifest, MAIN_GRAPH).evaluation)):
        kind = "warnings" if finding.is_warning else "notes"
        manifest = manifest.model_copy(update={kind: (*getattr(manifest, kind), finding.text)})
    if loaded.reference:
        progress(f"comparing with {loaded.reference.name}")
        compared_with = compare_with_reference(loaded.reference, manifest, graphs, folder, local.convert)
        manifest = manifest.model_copy(update={"compared_with": compared_with})
    if local.hooks:
        try_decoding(manifest, folder, lambda key, row: original_outputs(graphs[key], specs[key], row))
    write_manifest(folder, manifest)
    return origin.model_dump()


def _share_the_cores() -> None:
    """Call before PyTorch is imported.

    It ignores a container's CPU limit, and its threads wait for each other by spinning. On cores that are limited or
    shared, that makes it many times slower.
    """
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _write_evaluation(
    name: str, graph: SourceGraph, spec: GraphSpec, folder: Path, evaluate: bool, progress: Progress
) -> None:
    if spec.max_length:  # tokenizing is quick, and shows a bad line of `samples` at any precision
        graph = replace(graph, evaluation=(rows := list(graph.evaluation)))
        usual = [Probe(row, {}) for row in rows[:USUAL_TEXTS] if not broken_guard(spec.guards, row, spec)]
        write_rows(folder, name, USUAL_TEXTS_FILE, usual)
    if evaluate:
        write_rows(folder, name, EVALUATION_FILE, record_evaluation(graph, spec, progress))
