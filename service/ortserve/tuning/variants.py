"""A bundle's graph as each target needs it, kept in the cache so that a warm start rewrites nothing."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ortserve import graph
from ortserve.batching.buckets import Bucket, bucket_shapes
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import GRAPH_FILE, Bundle
from ortserve.bundle.identity import digest
from ortserve.runtime.providers.base import Target


@cache
def rewrites_version() -> str:
    """Changes with the rewrites' code, so that an upgrade never serves a graph that older code made."""
    return digest([file.read_text("utf-8") for file in sorted(Path(graph.__file__).parent.glob("*.py"))])


def graph_files(bundle: Bundle, target: Target, buckets: Sequence[Bucket], cache: Cache) -> list[Path]:
    """One file for each bucket, or one in all if there are none."""
    if target.provider != "openvino" and target.precision == "fp32" and not buckets:
        return [bundle.graph]
    names = [f"{rows}x{length}.onnx" for rows, length in buckets] or [GRAPH_FILE]

    def write(folder: Path) -> None:
        # Imported late: the onnx package takes a good part of a warm start to import.
        import onnx_ir as ir

        from ortserve.graph.files import save_graph
        from ortserve.graph.prepare import fix_shapes, prepare

        model = ir.load(bundle.graph)
        prepare(model, target)
        save_graph(model, folder / GRAPH_FILE)
        model = ir.load(folder / GRAPH_FILE)  # now the buckets' files share its weights file
        for name, bucket in zip(names, buckets, strict=False):
            fix_shapes(model, bucket_shapes(bundle.manifest, bucket))
            ir.save(model, folder / name)

    key = digest(target.provider, target.precision, buckets, rewrites_version())
    folder = cache.derived(f"{bundle.manifest.version}-{key}", write)
    return [folder / name for name in names]
