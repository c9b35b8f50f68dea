"""A bundle's graph as each target needs it, kept in the cache so that a warm start rewrites nothing."""

from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ortserve.batching.buckets import Bucket
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import StoredGraph, decoder_file
from ortserve.bundle.identity import digest, file_hash
from ortserve.release import __version__
from ortserve.runtime.ort import installed_wheels
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.tuning.plan import Rewritten, Setup

_NOTES_FILE = "rewritten.json"
_REWRITING_PATHS = frozenset({FastPath.FUSED, FastPath.PACKED, FastPath.BYTES, FastPath.REPLAY})
_REWRITES_VERSION = 4  # raise it when a rewrite gives another graph, or caches keep the old one until the next release


class Variant(NamedTuple):
    files: list[Path]  # one for each bucket, or one in all if there are none
    rewritten: Rewritten
    decoder: Path  # if the graph has one


@cache
def machine_identity(target: Target) -> str:
    """Changes with the device, its driver, the runtime and our rewrites, so nothing made for others is served."""
    return digest(provider_of(target).identity(target), installed_wheels(), __version__, _REWRITES_VERSION)


def variant(
    graph: StoredGraph, setup: Setup, buckets: Sequence[Bucket], cache: Cache, paths: Collection[FastPath] = ()
) -> Variant:
    target = setup.target
    rewrites = sorted(_REWRITING_PATHS.intersection(paths))
    named = {f"{rows}x{length}.onnx": (rows, length) for rows, length in buckets}

    def write(folder: Path) -> None:
        from ortserve.tuning.rewriting import write_variant  # the onnx package would slow every warm start

        (folder / _NOTES_FILE).write_text(write_variant(graph, setup, named, rewrites, folder).model_dump_json())

    key = digest(
        graph.name,
        target.provider,
        target.precision,
        setup.first_layers_in_fp32,
        setup.plain_attention,
        buckets,
        rewrites,
        file_hash(graph.file),
        machine_identity(target),
    )
    folder = cache.derived(f"{graph.manifest.graphs_version}-{key}", write)
    files = [folder / name for name in named or [graph.file.name]]
    return Variant(
        files,
        Rewritten.model_validate_json((folder / _NOTES_FILE).read_bytes()),
        decoder_file(folder / graph.file.name),
    )
