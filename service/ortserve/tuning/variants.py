"""A bundle's graph as each target needs it, kept in the cache so that a warm start rewrites nothing."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ortserve.batching.buckets import Bucket
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import GRAPH_FILE, Bundle
from ortserve.bundle.identity import digest
from ortserve.runtime.cpu import processor_identity
from ortserve.runtime.ort import installed_wheels
from ortserve.runtime.providers.base import Target

_CALIBRATED_FILE = "calibrated.txt"
_REWRITING_CODE = ("graph/*.py", "tuning/rewriting.py", "runtime/offline.py")


class Variant(NamedTuple):
    files: list[Path]  # one for each bucket, or one in all if there are none
    calibrated: int  # how many of the bundle's first evaluation inputs set its scales


@cache
def machine_identity() -> str:
    """Changes with the processor, the runtime and the rewrites' code, so that nothing made for others is served."""
    package = Path(__file__).parents[1]
    code = [file.read_text("utf-8") for pattern in _REWRITING_CODE for file in sorted(package.glob(pattern))]
    return digest(processor_identity(), installed_wheels(), code)


def packs_tokens(bundle: Bundle, target: Target) -> bool:
    return target.provider == "cpu" and target.precision != "fp16" and bundle.manifest.pad_values is not None


def variant(bundle: Bundle, target: Target, buckets: Sequence[Bucket], cache: Cache) -> Variant:
    named = {f"{rows}x{length}.onnx": (rows, length) for rows, length in buckets}

    def write(folder: Path) -> None:
        from ortserve.tuning.rewriting import write_variant  # the onnx package would slow every warm start

        pack = packs_tokens(bundle, target) and not buckets
        (folder / _CALIBRATED_FILE).write_text(str(write_variant(bundle, target, named, pack, folder)))

    key = digest(target.provider, target.precision, buckets, bundle.graph_identity, machine_identity())
    folder = cache.derived(f"{bundle.manifest.version}-{key}", write)
    return Variant([folder / name for name in named or [GRAPH_FILE]], int((folder / _CALIBRATED_FILE).read_text()))
