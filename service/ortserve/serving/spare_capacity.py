"""When a shadow may run."""

import time
from collections.abc import Callable, Sequence

from ortserve.serving.pipeline import Pipeline

_IDLE_S = 0.025  # longer than a client that sends one request after another takes between two
_SHARE_WHILE_BUSY = 0.01  # of the time


class SpareCapacity:
    """Of the whole server, since all models share its cores.

    Shadows run freely while it is idle, and not at all while a real row waits for a stream. In between, a stream is
    free but the next request is near, and they get a small share of the time: a server that is never idle must still
    be able to judge a new version.
    """

    def __init__(
        self, pipelines: Callable[[], Sequence[Pipeline]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._pipelines, self._clock, self._rested_at = pipelines, clock, 0.0

    def is_available(self) -> bool:
        pipelines = self._pipelines()
        if self._clock() >= self._rested_at:
            return not any(each.queued_rows for each in pipelines)
        return all(each.idle_seconds >= _IDLE_S for each in pipelines)

    def note_use(self, seconds: float) -> None:
        self._rested_at = self._clock() + seconds * (1 / _SHARE_WHILE_BUSY - 1)
