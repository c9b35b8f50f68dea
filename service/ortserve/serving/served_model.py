"""A model's name, and the deployment that answers to it."""

import threading
from dataclasses import dataclass, field
from typing import Literal

from ortserve.config.discovery import ModelEntry
from ortserve.errors import NotReadyError, UnknownModelError, quoted
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob


@dataclass
class ServedModel:
    entry: ModelEntry
    deployment: Deployment | None = None
    error: str | None = None  # of the latest load; an earlier version may still be serving
    stage: str | None = "waiting"  # of the load in progress
    job: LoadJob | None = None  # in progress
    is_reopening: bool = False
    _swapping: threading.Lock = field(default_factory=threading.Lock)

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        return "ready" if self.is_working else "loading" if self.stage else "failed"

    @property
    def is_working(self) -> bool:
        return bool(self.deployment and not self.deployment.pipeline.device.failure)

    def ready(self, version: str | None = None) -> Deployment:
        """The deployment that answers for `version`."""
        name, deployment = self.entry.name, self.deployment
        if not deployment and self.stage:
            raise NotReadyError(f"the model {name!r} is still loading; try again shortly")
        if not deployment:
            raise NotReadyError(f"the model {name!r} failed to load; GET /models/{name} says why")
        deployment.pipeline.device.require_working()
        if version not in (None, deployment.id.version):
            raise UnknownModelError(
                f"the model {name!r} has no version {quoted(version)}; it has {deployment.id.version}"
            )
        return deployment

    def acquire(self, version: str | None = None) -> Deployment:
        """On the event loop. Even if another replaces it, it stays open until the caller lowers its `users` again."""
        with self._swapping:
            deployment = self.ready(version)
            deployment.users += 1
        return deployment

    def swap(self, deployment: Deployment | None) -> Deployment | None:
        """Returns the old one, which gains no more users."""
        with self._swapping:
            old, self.deployment = self.deployment, deployment
        return old
