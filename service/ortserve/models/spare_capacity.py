"""When the server has room for work that no caller waits for."""

import math
import time
from collections.abc import Callable, Sequence

from ortserve.executor.executor import Executor

_IDLE_S = 0.025  # longer than a client that sends one request after another takes between two
_SHARE_WHILE_BUSY = 0.01  # of the time


class SpareCapacity:
    """Of the whole server, since all models share its cores.

    Shadows run freely while it is idle, and not at all while a caller's row waits for a stream. In between, a stream
    is free but the next request is near, and they get a small share of the time: a server that is never idle must
    still be able to judge a new version.
    """

    def __init__(
        self, executors: Callable[[], Sequence[Executor]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._executors = executors
        self._clock = clock
        self._rested_at = 0.0

    @property
    def idle_seconds(self) -> float:
        return min((each.idle_seconds for each in self._executors()), default=math.inf)

    def is_available(self) -> bool:
        if self._clock() >= self._rested_at:
            return not any(each.queued_rows for each in self._executors())
        return self.idle_seconds >= _IDLE_S

    def note_use(self, seconds: float) -> None:
        self._rested_at = self._clock() + seconds * (1 / _SHARE_WHILE_BUSY - 1)
