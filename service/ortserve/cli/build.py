"""`ortserve build`."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from ortserve.batching.queue import Limits
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.cli.export import export_model
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import ConfigError, OrtserveError, quoted
from ortserve.loading.load import Load, Purpose
from ortserve.loading.loader import Loader
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import CPU
from ortserve.storage.store import Store, is_store_url
from ortserve.tuning.opening import open_engine
from ortserve.tuning.plan import Setup
from ortserve.tuning.verification import verify

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def for_each_model(
    target: str, settings: Settings, work: Callable[[Loader, Load], Result], purpose: Purpose = Purpose.ALONE
) -> Iterator[tuple[ModelEntry, dict[str, Result]]]:
    """Yields each model and its results by version. An optional model that fails is skipped, if there are others."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # so that Ctrl-C ends the children, and cleans up
    with closing(Loader(settings)) as loader:
        entries = loader.downloads.fetch_selection(settings.selection([target])).entries()
        for entry in entries:
            results = {}
            try:
                for name, version in entry.versions().items():
                    results[name] = work(loader, loader.prepare(version, purpose))
            except OrtserveError as error:
                if not entry.config.optional or len(entries) == 1:
                    raise OrtserveError(f"{version.title}: {error}") from error
                log.warning("%s is optional, and is skipped: %s", entry.name, error)
            else:
                yield entry, results


def build_models(target: str, out: str | None, settings: Settings) -> None:
    """Checks on the CPU provider: the machine that builds need not have the device that will serve."""

    def build(loader: Loader, load: Load) -> tuple[Bundle, float | None]:
        if load.entry.config.runs_original:
            raise ConfigError(
                "`provider: torch` runs the original model, so there is nothing to build; serve its folder"
            )
        bundle = loader.bundle(load)
        setup = Setup(target=CPU, streams=1, threads=usable_cores(), limits=Limits(1, 1))
        checks = [
            verify(open_engine(each, setup, Cache(settings.cache_dir)), each.probes, setup)
            for each in bundle.graphs.values()
        ]
        return bundle, max(each.max_error for each in checks) if checks else None

    destination = None if out is None else Store(out) if is_store_url(out) else Path(out)
    if "://" in (out or "") and isinstance(destination, Path):
        raise ConfigError(
            f"--out: expected a folder, or a URL that starts with s3://, gs:// or az://, not {quoted(out)}"
        )
    if isinstance(destination, Store):
        destination.files()  # so that wrong credentials show before a long conversion
    for entry, results in for_each_model(target, settings, build):
        place = destination and export_model(entry, {name: each[0] for name, each in results.items()}, destination)
        for name, (bundle, error) in results.items():
            title = entry.versions()[name].title
            manifest = bundle.manifest
            for warning in manifest.warnings:
                log.warning("%s: %s", title, warning)
            for note in manifest.notes:
                log.info("%s: %s", title, note)
            closeness = "" if error is None else f"within {error:.1e} of {manifest.graph.reference}, "
            print(f"{title}: built version {manifest.version}, {closeness}in {place or bundle.folder}")
