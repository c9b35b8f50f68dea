"""Silences the logs, warnings and stderr of one thread, and leaves the host program's other threads alone.

Python's own switches for all three are process-wide. So while any thread is quiet, each of the three has a hook that
asks which thread is calling.
"""

import logging
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO


class _ThreadState(threading.local):
    is_quiet = False


_this_thread = _ThreadState()


@contextmanager
def quiet(verbose: bool) -> Iterator[None]:
    """Silences this thread unless `verbose`. The exporter warns about its internals, and prints graphs on failure."""
    if verbose or _this_thread.is_quiet:
        yield
        return
    with _hooks.installed():
        _this_thread.is_quiet = True
        try:
            yield
        finally:
            _this_thread.is_quiet = False


class _Hooks:
    """Installed by the first thread to go quiet and removed by the last, since threads finish in any order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                for hook in (_logging_hook, _warnings_hook, _stderr_hook):
                    self._undo.enter_context(hook())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


_hooks = _Hooks()


@contextmanager
def _logging_hook() -> Iterator[None]:
    """Patches `isEnabledFor`, since filtering each handler is not enough.

    torch adds handlers as it loads, and logging code guarded by `isEnabledFor` would be traced.
    """
    original = logging.Logger.isEnabledFor

    def is_enabled_for(self: logging.Logger, level: int) -> bool:
        return not (_this_thread.is_quiet and level <= logging.ERROR) and original(self, level)

    logging.Logger.isEnabledFor = is_enabled_for  # type: ignore[method-assign]
    try:
        yield
    finally:
        if logging.Logger.isEnabledFor is is_enabled_for:
            logging.Logger.isEnabledFor = original  # type: ignore[method-assign]


class _MatchesInQuietThread(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _this_thread.is_quiet


class _QuietThreadWarning(Warning, metaclass=_MatchesInQuietThread):
    """As a filter's category, it matches every warning of a quiet thread and none of any other."""


@contextmanager
def _warnings_hook() -> Iterator[None]:
    """Adds and removes one filter. `catch_warnings` would also undo filters that other threads add meanwhile."""
    warnings.simplefilter("ignore", _QuietThreadWarning)
    filters = warnings.filters
    try:
        yield
    finally:
        lists: Any = (filters, warnings.filters)  # these differ while another thread is inside `catch_warnings`
        for each in lists:
            with suppress(ValueError):
                each.remove(("ignore", None, _QuietThreadWarning, None, 0))


class _Stderr:
    """Drops the writes of quiet threads.

    It keeps working after it is uninstalled, since a log handler that was made meanwhile still holds it.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if _this_thread.is_quiet else self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        if not _this_thread.is_quiet:
            self._stream.writelines(lines)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _stderr_hook() -> Iterator[None]:
    original = sys.stderr
    replacement: Any = original and _Stderr(original)  # a program without a console has None
    sys.stderr = replacement
    try:
        yield
    finally:
        if sys.stderr is replacement:  # otherwise the host has redirected it meanwhile
            sys.stderr = original
