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

_CORES_FOR_EACH, _BYTES_FOR_EACH = 4, 4 * 2**30
_MOST = 8  # the process that has the queues could not keep up with more


def worker_count(settings: Settings, versions: Iterable[ModelEntry]) -> int:
    if settings.workers != "auto":
        return settings.workers
    # Each worker runs its own copy of a hooks.py, which one that keeps state or loads a large file does not expect.
    if sys.platform != "linux" or any(map(_has_hooks, versions)):
        return 1
    return max(min(usable_cores() // _CORES_FOR_EACH, total_memory() // _BYTES_FOR_EACH, _MOST), 1)


def _has_hooks(entry: ModelEntry) -> bool:
    with suppress(OrtserveError, OSError):  # its load will report that
        source = entry.source()
        return bool(source.hooks or (source.kind == "bundle" and (source.path / HOOKS_FILE).exists()))
    return False
