"""In a worker, a shadow that really runs in the server's own process, which alone sees every queue."""

import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ortserve.models.shadow import Sample


@dataclass
class RemoteShadow:
    number: int
    share: float
    follows: Collection[str]
    has_room: bool
    # The worker gives these two.
    send: Callable[[int, bytes], None] | None = field(default=None, compare=False)
    count_skipped: Callable[[dict[int, int]], None] | None = field(default=None, compare=False)

    def note_skipped(self, requests: int) -> None:
        assert self.count_skipped
        self.count_skipped({self.number: requests})

    def add(self, sample: Sample) -> None:
        """It is pickled alone, since a hook may have put anything into it, and the channel carries others' rows."""
        assert self.send
        try:
            pickled = pickle.dumps(sample, pickle.HIGHEST_PROTOCOL)
        except Exception:
            self.note_skipped(1)
        else:
            self.send(self.number, pickled)
