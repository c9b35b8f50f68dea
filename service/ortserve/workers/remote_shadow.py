"""In a worker, a shadow that really runs in the server's own process, which alone sees every queue."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ortserve.serving.shadow import Listener, Sample
from ortserve.workers.channel import Channel


@dataclass
class RemoteShadow(Listener):
    number: int
    share: float
    follows: Collection[str]
    has_room: bool
    channel: Channel
    skipped: Counter[int]  # for the worker's next report

    def note_skipped(self, requests: int) -> None:
        self.skipped[self.number] += requests

    def add(self, sample: Sample) -> None:
        self.channel.send("sample", self.number, sample)
