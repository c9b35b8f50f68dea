"""Builds a bundle from a source. The server runs this in a child process."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ortserve.builder.end_to_end import compare_with_reference, open_on_cpu
from ortserve.builder.examine import digest_of, examine, users_rows
from ortserve.builder.graphs import broken_guard, offering_torch, original_outputs, write_graph
from ortserve.builder.hooks import copy_own_code, require_own_files_kept, try_own_code
from ortserve.builder.labelled_samples import check_labelled_samples
from ortserve.builder.originals.base import SourceGraph
from ortserve.builder.recording import record_evaluation
from ortserve.bundle.cache import Cache, link_or_copy
from ortserve.bundle.folder import (
    EVALUATION_FILE,
    USUAL_TEXTS,
    USUAL_TEXTS_FILE,
    Bundle,
    Probe,
    StoredGraph,
    write_manifest,
    write_rows,
)
from ortserve.bundle.identity import Origin, bundle_version
from ortserve.bundle.manifest import BUILD_RULES, MAIN_GRAPH, GraphSpec, Manifest
from ortserve.child import Progress
from ortserve.config.fields import CHAIN_TASK
from ortserve.config.source import HOOKS_FILE, Source
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.session import Tensors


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
    if local.kind == "chain":
        return _build_chain(local, recipe, folder)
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
        version="",  # see `_finish`
        own_rows=examined.own_rows,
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
        require_own_files_kept(local, folder)

    def run(key: str, row: Tensors) -> Tensors:
        return original_outputs(graphs[key], specs[key], row)

    return _finish(manifest, folder, local, recipe, examined.origin, run)


def change_hooks(
    source: dict[str, Any], recipe: str, origin: dict[str, Any], earlier: str, out: str, progress: Progress
) -> Any:
    """Fills `out` with the graphs of the bundle `earlier`, which has this `origin`, and with the source's hooks.

    Returns the new bundle's `Origin`, or None if the graphs have to be built again.
    """
    progress("taking in the new hooks")
    local = Source.model_validate(source)
    old = Bundle(Path(earlier))
    folder = Path(out)
    folder.mkdir()
    tempfile.tempdir = str(folder.parent)
    kept = old.manifest.files.keys() - {HOOKS_FILE, *old.manifest.own_files}
    for name in kept:
        link_or_copy(old.folder / name, folder / name)
    changes = {"outside_files": {}, "graphs_of": old.manifest.graphs_version, "own_files": copy_own_code(local, folder)}
    manifest = old.manifest.model_copy(update=changes | {"hooks": bool(local.hooks)})
    # With other rows, the graph would have been checked and calibrated differently.
    if old.damage() or digest_of(users_rows(local, manifest, folder)) != manifest.own_rows:
        return None
    engine = cache(partial(open_on_cpu, folder, manifest))
    return _finish(manifest, folder, local, recipe, Origin(**origin), lambda graph, row: engine(graph).run([row])[0])


def _build_chain(source: Source, recipe: str, folder: Path) -> Any:
    manifest = Manifest(
        task=CHAIN_TASK,
        graphs={},
        settings={"file": source.path.name, "function": source.function or "predict"},
        hooks=True,
        own_files=(source.path.name, *copy_own_code(source, folder)),
        version="",
        build_rules=BUILD_RULES,
        source=source.path.name,
    )
    return _finish(manifest, folder, source, recipe, Origin())


def _finish(
    manifest: Manifest,
    folder: Path,
    source: Source,
    recipe: str,
    origin: Origin,
    run: Callable[[str, Tensors], Tensors] | None = None,
) -> Any:
    """Tries the user's own code, which settles the version id, and writes the manifest. Returns the `Origin`."""
    outside_files = try_own_code(manifest, folder, run) if manifest.hooks else {}
    origin = origin.with_outside_files(outside_files)
    version = bundle_version(source, recipe, origin)
    write_manifest(folder, manifest.model_copy(update={"version": version, "outside_files": outside_files}))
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
