"""A model's name, and the deployment that answers to it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ortserve.config.discovery import ModelEntry
from ortserve.errors import NotReadyError, UnknownModelError, quoted
from ortserve.serving.deployment import Deployment


@dataclass
class ServedModel:
    entry: ModelEntry
    deployment: Deployment | None = None
    error: str | None = None  # of the latest load; an earlier version may still be serving
    stage: str | None = "waiting"  # of the load in progress
    _swapping: threading.Lock = field(default_factory=threading.Lock)

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        return "ready" if self.deployment else "loading" if self.stage else "failed"

    def ready(self, version: str | None = None) -> Deployment:
        """The deployment that answers for `version`."""
        name, deployment = self.entry.name, self.deployment
        if not deployment and self.stage:
            raise NotReadyError(f"the model {name!r} is still loading; try again shortly")
        if not deployment:
            raise NotReadyError(f"the model {name!r} failed to load; GET /models/{name} says why")
        if version not in (None, deployment.id.version):
            raise UnknownModelError(
                f"the model {name!r} has no version {quoted(version)}; it has {deployment.id.version}"
            )
        return deployment

    @contextmanager
    def use(self, version: str | None = None) -> Iterator[Deployment]:
        """On the event loop. The deployment stays open until the block ends, even if another replaces it."""
        with self._swapping:
            deployment = self.ready(version)
            deployment.users += 1
        try:
            yield deployment
        finally:
            deployment.users -= 1

    def swap(self, deployment: Deployment | None) -> Deployment | None:
        """Returns the old one, which gains no more users."""
        with self._swapping:
            old, self.deployment = self.deployment, deployment
        return old
