"""A model's name, and whichever version answers to it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ortserve.config.discovery import ModelEntry
from ortserve.errors import NotReadyError
from ortserve.serving.model import ServedModel


@dataclass
class Slot:
    entry: ModelEntry
    model: ServedModel | None = None
    error: str | None = None  # of the latest load; an earlier version may still be serving
    stage: str | None = "waiting"  # of the load in progress
    _swapping: threading.Lock = field(default_factory=threading.Lock)

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        return "ready" if self.model else "loading" if self.stage else "failed"

    def ready_model(self) -> ServedModel:
        if model := self.model:
            return model
        name = self.entry.name
        if self.stage:
            raise NotReadyError(f"the model {name!r} is still loading; try again shortly")
        raise NotReadyError(f"the model {name!r} failed to load; GET /models/{name} says why")

    @contextmanager
    def use(self) -> Iterator[ServedModel]:
        """On the event loop. The version stays open until the block ends, even if another replaces it."""
        with self._swapping:
            model = self.ready_model()
            model.users += 1
        try:
            yield model
        finally:
            model.users -= 1

    def swap(self, model: ServedModel | None) -> ServedModel | None:
        """Returns the old version, which gains no more users."""
        with self._swapping:
            old, self.model = self.model, model
        return old
