"""What is kept of an on-demand version while it is unloaded: enough to list it, and to load it without its source."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortserve.bundle.cache import mark_used
from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import FileStamps, Origin
from ortserve.config.discovery import ModelEntry
from ortserve.config.source import Source
from ortserve.errors import BundleError, BundleGoneError
from ortserve.loading.bundles import Built
from ortserve.loading.meter import Sizes
from ortserve.tasks.common.base import Capability, Task, View


@dataclass(frozen=True)
class Prepared:
    entry: ModelEntry
    bundle: str  # its id
    source_name: str
    task: str
    view: View
    capabilities: frozenset[Capability]
    least_sizes: Sizes
    sizes: Sizes  # as last measured, or else a guess
    folder: Path
    source: Source
    origin: Origin | None
    other_files: FileStamps

    @classmethod
    def of(cls, entry: ModelEntry, built: Built, task: Task[Any], least_sizes: Sizes, sizes: Sizes) -> "Prepared":
        manifest = built.bundle.manifest
        facts = manifest.version, manifest.source, manifest.task, task.view, task.capabilities, least_sizes, sizes
        return cls(entry, *facts, built.bundle.folder, built.source, built.origin, built.other_files)

    def built(self) -> Built:
        with suppress(BundleError):
            if (
                bundle := Bundle(mark_used(self.folder) if self.origin else self.folder)
            ).manifest.version == self.bundle:
                return Built(bundle, self.source, self.origin, self.other_files)
        raise BundleGoneError(f"{self.folder} no longer holds version {self.bundle}")
