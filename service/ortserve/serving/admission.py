"""Decides, before any input is decoded, whether a model has room for a request."""

import math

from ortserve.batching.batcher import Batcher, BatchReport
from ortserve.config.server import Settings
from ortserve.errors import OverloadedError, TooLargeError

_MEMORY = 0.95  # of the running means, for each batch or request


class _RunningRatio:
    """Of two sums that both forget, so that one small batch does not weigh as much as a large one."""

    def __init__(self, first_guess: float) -> None:
        self.value, self._above, self._below = first_guess, 0.0, 0.0

    def add(self, above: float, below: float) -> None:
        self._above, self._below = self._above * _MEMORY + above, self._below * _MEMORY + below
        self.value = self._above / self._below


class Admission:
    """One model's accepted work, in bytes and in measured seconds.

    Only the event loop changes the counts. Any thread may report a cost; losing one to a race is harmless.
    """

    def __init__(self, settings: Settings, streams: int, rows_per_second: float, row_length: int) -> None:
        self._settings, self._streams = settings, streams
        self.bytes = self.unencoded_rows = 0
        self._token_s = _RunningRatio(1 / rows_per_second / row_length)
        self._row_length = _RunningRatio(row_length)
        self._encode_s = _RunningRatio(0)

    def queued_seconds(self, batcher: Batcher) -> float:
        tokens = batcher.work + self.unencoded_rows * self._row_length.value
        return tokens * self._token_s.value + self.unencoded_rows * self._encode_s.value

    def require_room(self, batcher: Batcher, size_bytes: int = 0) -> None:
        """The request's own work does not count, so that a large one is not refused for ever."""
        most_s, most_bytes = self._settings.max_queue_seconds, self._settings.max_queue_bytes
        if size_bytes > most_bytes:
            raise TooLargeError(
                f"inputs: decoded, they take {size_bytes} bytes, and max_queue_bytes is {most_bytes}; split the request"
            )
        seconds = self.queued_seconds(batcher)
        if seconds > most_s or self.bytes + size_bytes > most_bytes:
            limit = f"max_queue_seconds is {most_s:g}" if seconds > most_s else f"max_queue_bytes is {most_bytes}"
            wait_s = min(seconds, self._settings.timeout_ms / 1000)  # no request stays beyond its deadline
            raise OverloadedError(f"the queue is full ({limit}); try again later", max(math.ceil(wait_s), 1))

    def note_batch(self, report: BatchReport) -> None:
        tokens = sum(report.lengths)
        self._token_s.add(report.run_s / self._streams, tokens)
        self._row_length.add(tokens, len(report.lengths))

    def note_encoding(self, seconds: float, rows: int) -> None:
        self._encode_s.add(seconds / self._streams, rows)
