"""Builds a bundle from a source. The server runs this in a child process."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortserve.builder.end_to_end import compare_with_reference
from ortserve.builder.examine import examine
from ortserve.builder.graphs import broken_guard, offering_torch, original_outputs, write_graph
from ortserve.builder.hooks import try_decoding
from ortserve.builder.labelled_samples import check_labelled_samples
from ortserve.builder.originals.base import SourceGraph
from ortserve.builder.recording import record_evaluation
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import (
    EVALUATION_FILE,
    USUAL_TEXTS,
    USUAL_TEXTS_FILE,
    Probe,
    StoredGraph,
    write_manifest,
    write_rows,
)
from ortserve.bundle.identity import bundle_version
from ortserve.bundle.manifest import BUILD_RULES, MAIN_GRAPH, GraphSpec, Manifest
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.runtime.cpu import usable_cores


def identify(source: dict[str, Any], recipe: str, commit: str | None, cache_dir: str, progress: Progress) -> Any:
    """The `Origin` that `build` would return. It converts nothing, and writes nothing to the cache."""
    _share_the_cores()
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        examined = examine(
            Source.model_validate(source), recipe, commit, Cache(Path(cache_dir)), Path(scratch), progress
        )
    return examined.origin.model_dump()


def build(
    source: dict[str, Any],
    recipe: str,
    commit: str | None,
    cache_dir: str,
    name: str,
    out: str,
    evaluate: bool,
    progress: Progress,
) -> Any:
    """Fills the new folder `out` from a local `source`, which users know as `name`. Returns its `Origin`.

    Only with `evaluate` is the bundle sure to hold what a lower precision is judged on.
    """
    _share_the_cores()
    local = Source.model_validate(source)
    folder = Path(out)
    folder.mkdir()
    tempfile.tempdir = str(folder.parent)  # the server removes this, even if we are killed
    examined = examine(local, recipe, commit, Cache(Path(cache_dir)), folder, progress)
    loaded = examined.loaded
    graphs = examined.loaded.graphs
    notes = [*loaded.notes, *check_labelled_samples(loaded, local, progress)]

    specs = {}
    warnings = list(loaded.warnings)
    for key, graph in graphs.items():
        specs[key], more = write_graph(key, graph, examined.probes[key], folder, local.convert, progress)
        warnings += more
    has_no_samples = not any(graph.evaluation for graph in graphs.values())  # then no later build could add anything
    evaluate = local.convert and (evaluate or has_no_samples)
    for key, graph in graphs.items() if local.convert else ():
        _write_evaluation(key, graph, specs[key], folder, evaluate, progress)
    manifest = Manifest(
        **dict(examined.interface) | {"graphs": specs},
        version=bundle_version(local, recipe, examined.origin),
        build_rules=BUILD_RULES,
        source=name,
        has_evaluation=evaluate,
        notes=tuple(notes),
        warnings=tuple(warnings),
    )
    if manifest.graph.raw_inputs:
        example = StoredGraph(folder, manifest, MAIN_GRAPH).probes[0].inputs
        manifest.settings["example_shapes"] = {key: array.shape for key, array in example.items()}
        manifest.settings["example_words"] = {key: x.flat[0] for key, x in example.items() if x.dtype == object}
    if loaded.reference:
        progress(f"comparing with {loaded.reference.name}")
        with offering_torch(graphs[MAIN_GRAPH], examined.probes[MAIN_GRAPH]):
            compared_with = compare_with_reference(loaded.reference, manifest, graphs, folder, local.convert)
        manifest = manifest.model_copy(update={"compared_with": compared_with})
    if local.hooks:
        try_decoding(manifest, folder, lambda key, row: original_outputs(graphs[key], specs[key], row))
    write_manifest(folder, manifest)
    return examined.origin.model_dump()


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
