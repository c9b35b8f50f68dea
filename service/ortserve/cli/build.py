"""`ortserve build`."""

import logging
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

import yaml

from ortserve.batching.queue import Limits
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.config.discovery import ModelEntry
from ortserve.config.model import FORMAT
from ortserve.config.server import Settings
from ortserve.config.source import MANIFEST_FILE
from ortserve.errors import BundleError, ConfigError, OrtserveError
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import CPU
from ortserve.serving.load_job import LoadJob
from ortserve.serving.loader import Loader
from ortserve.tuning.opening import open_engine
from ortserve.tuning.plan import Setup
from ortserve.tuning.verification import verify

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_SERVING_KEYS = {
    "default",
    "optional",
    "provider",
    "backend",
    "precision",
    "fallbacks",
    "batching",
    "accuracy",
    "buckets",
    "tf32",
}


def for_each_model(
    target: str, settings: Settings, work: Callable[[Loader, LoadJob], Result]
) -> Iterator[tuple[ModelEntry, Result]]:
    """An optional model that fails is skipped with a warning, unless it is the only one."""
    entries = settings.selection([target]).entries()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # so that Ctrl-C ends the children, and cleans up
    with closing(Loader(settings)) as loader:
        for entry in entries:
            try:
                yield entry, work(loader, LoadJob(entry, partial(log.info, "%s: %s", entry.name)))
            except OrtserveError as error:
                if not entry.config.optional or len(entries) == 1:
                    raise OrtserveError(f"{entry.name}: {error}") from error
                log.warning("%s is optional, and is skipped: %s", entry.name, error)


def build_models(target: str, out: Path | None, settings: Settings) -> None:
    """Checks on the CPU provider: the machine that builds need not have the device that will serve."""

    def build(loader: Loader, job: LoadJob) -> tuple[Bundle, float]:
        if job.entry.config.runs_original:
            raise ConfigError(
                "`provider: torch` runs the original model, so there is nothing to build; serve its folder"
            )
        bundle = loader.bundle(job)
        setup = Setup(target=CPU, streams=1, threads=usable_cores(), limits=Limits(1, 1))
        checks = [
            verify(open_engine(each, setup, Cache(settings.cache_dir)), each.probes, setup)
            for each in bundle.graphs.values()
        ]
        return bundle, max(each.max_error for each in checks)

    for entry, (bundle, error) in for_each_model(target, settings, build):
        folder = _copy_out(entry, bundle, out) if out else bundle.folder
        manifest = bundle.manifest
        for warning in manifest.warnings:
            log.warning("%s: %s", entry.name, warning)
        for note in manifest.notes:
            log.info("%s: %s", entry.name, note)
        print(f"{entry.name}: version {manifest.version}, within {error:.1e} of {manifest.graph.reference}: {folder}")


def _copy_out(entry: ModelEntry, bundle: Bundle, out: Path) -> Path:
    folder = out / entry.name
    if folder.exists() and not (folder / MANIFEST_FILE).exists():
        raise BundleError(f"{folder} exists and is not a bundle, so it is left alone; choose another --out")
    kept = entry.config.model_dump(mode="json", include=_SERVING_KEYS, exclude_defaults=True)
    if limits := {name: each.max_shape for name, each in (entry.config.inputs or {}).items() if each.max_shape}:
        kept["inputs"] = {name: {"max_shape": list(shape)} for name, shape in limits.items()}
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
            copy = shutil.copytree(bundle.folder, Path(scratch, "new"))
            (copy / "model.yaml").write_text(yaml.safe_dump({"format": FORMAT, "source": "."} | kept, sort_keys=False))
            if folder.exists():
                folder.rename(Path(scratch, "old"))
            copy.rename(folder)
    except OSError as error:
        raise BundleError(f"cannot write {folder}: {error}") from error
    return folder
