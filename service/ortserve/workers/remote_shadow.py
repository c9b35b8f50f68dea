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

    def accepts(self, size_bytes: int) -> bool:
        if self.has_room and size_bytes <= MOST_WAITING_BYTES:
            return True
        self.skipped[self.number] += 1
        return False

    def add(self, sample: Sample) -> None:
        self.channel.send("sample", self.number, sample)
