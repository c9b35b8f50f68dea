"""Keeps the warnings that the server logs, for /models: few operators read a log while all seems well."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from cachetools import LRUCache
from pydantic import BaseModel

_MOST_WARNINGS = 100


class LoggedWarning(BaseModel):
    message: str
    last_seen: datetime


class WarningLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._last_seen = LRUCache[str, float](_MOST_WARNINGS)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        logger = logging.getLogger("ortserve")
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # Without any handler, Python prints warnings to stderr. This handler must not take that from a program.
        is_only_handler = logging.getLogger("ortserve").handlers == [self] and not logging.root.handlers
        if is_only_handler and logging.lastResort and record.levelno >= logging.WARNING:
            logging.lastResort.handle(record)
        if record.levelno == logging.WARNING:
            message = record.getMessage().encode(errors="replace").decode()  # a file's name need not be UTF-8
            self._last_seen[message] = record.created

    def recent(self) -> list[LoggedWarning]:
        """The latest first."""
        assert self.lock
        with self.lock:
            seen = sorted(self._last_seen.items(), key=lambda each: -each[1])
        return [LoggedWarning(message=text, last_seen=datetime.fromtimestamp(time, UTC)) for text, time in seen]
