"""Loads a source and runs its test inputs, which is all that it takes to know the id of its bundle."""

import hashlib
import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ortserve.builder import samples
from ortserve.builder.files_read import files_read, is_self_contained, with_weights_beside
from ortserve.builder.graphs import are_alike, batch_of, original_outputs, record_probes
from ortserve.builder.hooks import copy_own_code, example_rows, try_importing
from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.sources import load_source
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle, Probe
from ortserve.bundle.identity import Origin, digest
from ortserve.bundle.manifest import MAIN_GRAPH, Interface
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.errors import OrtserveError
from ortserve.runtime.session import Tensors

_COMPARED_PROBES = 3


@dataclass(frozen=True)
class Examined:
    loaded: LoadedModel
    interface: Interface
    probes: dict[str, list[Probe]]  # by graph
    origin: Origin
    own_rows: str  # see `Manifest`


def examine(
    source: Source, recipe: str, commit: str | None, cache: Cache, folder: Path, progress: Progress
) -> Examined:
    """`source` is local. The files that its task needs are written into `folder`."""
    own_files = copy_own_code(source, folder)
    if source.hooks:
        try_importing(folder, own_files)
    progress("loading the model")
    loaded = load_source(source, folder, progress)
    interface = loaded.interface.model_copy(update={"hooks": bool(source.hooks), "own_files": own_files})
    own_rows = users_rows(source, interface, folder)
    if interface.graph.raw_inputs:
        loaded = replace(loaded, graphs={MAIN_GRAPH: replace(loaded.graphs[MAIN_GRAPH], evaluation=own_rows)})
    with files_read(source.path.parent) if source.kind == "python" else nullcontext(list[Path]()) as read_by_forward:
        sampled = own_rows[: samples.SAMPLES_AS_PROBES]
        probes = {name: record_probes(graph, sampled) for name, graph in loaded.graphs.items()}

    files = sorted({*loaded.files, *read_by_forward})
    state = None
    if loaded.load_again:
        state = loaded.load_again(batch_of([probes[MAIN_GRAPH][0].inputs], loaded.graphs[MAIN_GRAPH]))
        state = None if is_self_contained(files) else state
        files = with_weights_beside(files)
    # A commit stands for all the files of a hub model.
    names = [] if commit else [os.path.relpath(file, source.path.parent) for file in files]
    # Only a finished build shows which other files the hooks read. With the same hooks, they are those of the last one.
    recorded = cache.read("origins", recipe, Origin) or Origin()
    origin = Origin(commit=commit, files=names, state=state, outside_files=recorded.outside_files)
    if (earlier := cache.find(source, recipe, origin)) and not _answers_like(earlier, loaded):
        origin.answers = digest(loaded.task, [_hashes(probe.outputs) for each in probes.values() for probe in each])
    return Examined(loaded, interface, probes, origin, digest_of(own_rows))


def users_rows(source: Source, interface: Interface, folder: Path) -> list[Tensors]:
    """For a graph of raw tensors to be checked on. Other tasks' loaders read `samples` themselves."""
    rows = example_rows(interface, folder) if source.hooks else []
    return rows + samples.sample_rows(source.samples, interface, folder) if interface.graph.raw_inputs else []


def digest_of(rows: list[Tensors]) -> str:
    return digest([(_hashes(row), [x.shape for x in row.values()]) for row in rows])


def _answers_like(bundle: Bundle, loaded: LoadedModel) -> bool:
    """If not, it was built from something that its id does not cover, such as another version of a library."""
    if (bundle.manifest.task, set(bundle.graphs)) != (loaded.task, set(loaded.graphs)):
        return False
    with suppress(OrtserveError):
        return bool(bundle.damage()) or all(
            are_alike(original_outputs(loaded.graphs[name], stored.spec, probe.inputs), probe.outputs)
            for name, stored in bundle.graphs.items()
            for probe in stored.probes[:_COMPARED_PROBES]
        )
    return False


def _hashes(tensors: Tensors) -> list[str]:
    contents = (repr(x.tolist()).encode() if x.dtype == object else x.tobytes() for x in tensors.values())
    return [hashlib.sha256(each).hexdigest() for each in contents]
