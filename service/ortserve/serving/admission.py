"""Decides, before any input is decoded, whether a model has time for a request."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ortserve.batching.batcher import BatchRun, Job
from ortserve.config.server import Settings
from ortserve.errors import OverloadedError
from ortserve.serving.graph_queue import Queue
from ortserve.serving.running_ratio import RunningRatio
from ortserve.serving.shares import Share

_NOTABLE_S = 0.001


@dataclass(slots=True, eq=False)
class Work:
    """What is left of one accepted request."""

    unencoded_inputs: int
    jobs: dict[str, Job] = field(default_factory=dict)  # by graph
    batches: tuple[BatchRun, ...] = ()  # that have run, if they are traced


class QueueShares(NamedTuple):
    """The seconds of work that each worker process has accepted for one deployment."""

    all_work: Share
    ahead_of_small: Share  # the part that a small request would wait for


class Admission:
    """One model's accepted work, in measured seconds. Only the event loop changes it."""

    def __init__(self, settings: Settings, queues: Mapping[str, Queue], shares: QueueShares | None = None) -> None:
        self._settings, self._queues, self._main = settings, queues, next(iter(queues.values()))
        self._shares, self.unencoded_inputs = shares, 0
        self.large: set[Work] = set()
        self._encode_s = RunningRatio(0)

    @property
    def queued_seconds(self) -> float:
        seconds = self.unencoded_inputs * self._input_seconds if self.unencoded_inputs else 0.0
        for queue in self._queues.values():
            seconds += queue.work * queue.token_seconds
        return seconds

    def require_room(self, is_large: bool) -> None:
        """The request's own work does not count, so that a large one is not refused for ever.

        Requests take turns, so a small one waits only for one batch of each large one.
        """
        seconds, most_s = self.queued_seconds, self._settings.max_queue_seconds
        if self._shares:
            seconds = self._shares.all_work.set(seconds)
            if not self.large:
                self._shares.ahead_of_small.set(self._shares.all_work.own)
        if seconds > most_s and (is_large or self.publish() > most_s):
            wait_s = min(seconds, self._settings.timeout_ms / 1000)  # no request stays beyond its deadline
            raise OverloadedError(
                f"the queue is full (max_queue_seconds is {most_s:g}); try again later", max(math.ceil(wait_s), 1)
            )

    def note_change(self, is_large: bool) -> None:
        """A request was accepted or has ended. Other workers hear of a small, quick one with the next."""
        if self._shares and (is_large or self._input_seconds > _NOTABLE_S):
            self.publish()

    def publish(self) -> float:
        """Tells any other workers what this one has left. Returns the seconds that a small request would wait."""
        seconds = self.queued_seconds
        ahead_s = seconds - sum(map(self._beyond_one_turn, self.large))
        if not self._shares:
            return ahead_s
        self._shares.all_work.set(seconds)
        return self._shares.ahead_of_small.set(ahead_s)

    def note_encoding(self, seconds: float, inputs: int) -> None:
        self._encode_s.add(seconds / self._main.streams, inputs)

    @property
    def _input_seconds(self) -> float:
        return self._encode_s.value + self._main.row_seconds

    def _beyond_one_turn(self, work: Work) -> float:
        seconds = work.unencoded_inputs * self._input_seconds
        for graph, job in work.jobs.items():
            queue = self._queues[graph]
            seconds += max(job.work - queue.limits.max_tokens, 0) * queue.token_seconds
        return seconds
