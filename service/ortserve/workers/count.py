"""How many processes take requests."""

import sys
from collections.abc import Iterable
from contextlib import suppress

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.config.source import HOOKS_FILE
from ortserve.errors import OrtserveError
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.memory import total_memory
from ortserve.storage.downloads import Downloads
from ortserve.storage.store import Store, is_store_url

_CORES_FOR_EACH = 4
_BYTES_FOR_EACH = 4 * 2**30
_MOST = 8  # the process that has the queues could not keep up with more


def worker_count(settings: Settings, versions: Iterable[ModelEntry], downloads: Downloads) -> int:
    if settings.workers != "auto":
        return settings.workers
    count = min(usable_cores() // _CORES_FOR_EACH, total_memory() // _BYTES_FOR_EACH, _MOST)
    # Each worker runs its own copy of a hooks.py, which one that keeps state or loads a large file does not expect.
    if sys.platform != "linux" or count <= 1 or any(_has_hooks(each, downloads) for each in versions):
        return 1
    return count


def _has_hooks(entry: ModelEntry, downloads: Downloads) -> bool:
    """A source in a store is listed and not downloaded, since the server does not listen yet."""
    if entry.config.uses or (entry.has_config_file and (entry.folder / HOOKS_FILE).exists()):
        return True
    with suppress(OrtserveError, OSError):
        if is_store_url(entry.config.source) and HOOKS_FILE in Store(entry.config.source).files():
            return True
    with suppress(OrtserveError, OSError):  # its load will report that
        source = downloads.local_entry(entry).source()
        return bool(source.hooks or (source.kind == "bundle" and (source.path / HOOKS_FILE).exists()))
    return False
