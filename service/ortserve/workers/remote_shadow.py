"""In a worker, a shadow that really runs in the server's own process, which alone sees every queue."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ortserve.serving.shadow import MOST_WAITING_BYTES, Sample
from ortserve.workers.channel import Channel


@dataclass
class RemoteShadow:
    number: int
    share: float
    follows: Collection[str]
    has_room: bool
    channel: Channel
    skipped: Counter[int]  # for the worker's next report

    def offer(self, sample: Sample) -> None:
        if self.has_room and sample.size_bytes <= MOST_WAITING_BYTES:
            self.channel.send("sample", self.number, sample)
        else:
            self.skipped[self.number] += 1
