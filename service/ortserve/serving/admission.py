"""Decides, before any input is decoded, whether a model has time for a request."""

import math
from collections.abc import Sequence

from ortserve.config.server import Settings
from ortserve.errors import OverloadedError
from ortserve.serving.graph_queue import GraphQueue
from ortserve.serving.running_ratio import RunningRatio


class Admission:
    """One model's accepted work, in measured seconds. Only the event loop changes `unencoded_inputs`."""

    def __init__(self, settings: Settings, queues: Sequence[GraphQueue]) -> None:
        self._settings, self._queues = settings, queues
        self.unencoded_inputs = 0
        self._encode_s = RunningRatio(0)

    @property
    def queued_seconds(self) -> float:
        input_s = self._encode_s.value + self._queues[0].row_seconds
        return sum([queue.seconds for queue in self._queues]) + self.unencoded_inputs * input_s

    def require_room(self) -> None:
        """The request's own work does not count, so that a large one is not refused for ever."""
        if (seconds := self.queued_seconds) > (most_s := self._settings.max_queue_seconds):
            wait_s = min(seconds, self._settings.timeout_ms / 1000)  # no request stays beyond its deadline
            raise OverloadedError(
                f"the queue is full (max_queue_seconds is {most_s:g}); try again later", max(math.ceil(wait_s), 1)
            )

    def note_encoding(self, seconds: float, inputs: int) -> None:
        self._encode_s.add(seconds / self._queues[0].streams, inputs)
