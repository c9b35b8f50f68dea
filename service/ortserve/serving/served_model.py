"""A model's name, and the versions that answer to it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ortserve.config.discovery import ModelEntry
from ortserve.errors import NotReadyError, UnknownModelError, quoted
from ortserve.serving.comparison import Comparison
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob
from ortserve.serving.rollout import Rollout, RolloutReport
from ortserve.serving.routing import Routing
from ortserve.serving.shadow import Listener

UNCHECKED = (
    "the cache has no record of a version that `rollout` accepted, so this one is served without a comparison. That "
    "is normal at a first start. Otherwise it may be an edit that was refused; keep the cache on a lasting volume"
)


@dataclass
class ServedModel:
    """Its collections are replaced, never edited, so that readers need no lock."""

    entry: ModelEntry
    routing: Routing = field(default_factory=Routing)
    load_error: str | None = None  # of the latest load; an earlier version may still be serving
    device_error: str | None = None  # while a version is being reopened
    stage: str | None = "waiting"  # of the load in progress
    job: LoadJob | None = None  # in progress
    shadows: Sequence[Listener] = ()
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # by version; they outlast their shadows
    rollout: Rollout | RolloutReport | None = None  # of the latest edit, if that was guarded
    is_unchecked: bool = False  # it has `rollout`, but there was no accepted version to compare it with
    _swapping: threading.Lock = field(default_factory=threading.Lock)

    @property
    def deployment(self) -> Deployment | None:
        """The version with the most traffic."""
        return self.routing.main

    @property
    def error(self) -> str | None:
        return self.device_error or self.load_error

    @property
    def warnings(self) -> list[str]:
        """Those that hold now, of all its versions."""
        of_versions = [
            f"version {name}: {text}" if name else text
            for name, deployment in self.routing.deployments.items()
            for text in deployment.warnings
        ]
        return [UNCHECKED, *of_versions] if self.is_unchecked else of_versions

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        return "ready" if self.is_working else "loading" if self.stage else "failed"

    @property
    def is_working(self) -> bool:
        return bool(self.deployment) and not any(each.pipeline.device.failure for each in self.essential)

    @property
    def essential(self) -> list[Deployment]:
        """Those with traffic. A fault in a shadow or in a canary that was rolled back must not fail a health check."""
        routing = self.routing
        return [routing.deployments[name] for name in routing.traffic]

    def ready(self, version: str | None = None) -> Deployment:
        """The deployment that answers; see `choose`."""
        deployment = self.choose(version)
        deployment.pipeline.device.require_working()
        return deployment

    def choose(self, version: str | None = None, routing_key: bytes | None = None) -> Deployment:
        """The pinned `version`, or else the key's, or else the one with the most traffic."""
        name, routing = self.entry.name, self.routing
        if not routing.main and self.stage:
            raise NotReadyError(f"the model {name!r} is still loading; try again shortly")
        if not routing.main:
            raise NotReadyError(f"the model {name!r} failed to load; GET /models/{name} says why")
        if version is None:
            return routing.for_key(routing_key) if routing_key and len(routing.traffic) > 1 else routing.main
        if version in routing.by_version:
            return routing.by_version[version]
        if version in self.entry.config.versions:
            raise NotReadyError(f"version {version} of {name!r} is not loaded; GET /models/{name} says why")
        served = ", ".join(routing.by_version)
        raise UnknownModelError(f"the model {name!r} has no version {quoted(version)}; it has {served}")

    def takes_numbers(self) -> bool:
        """Whether every version does, so that a body can be read into arrays before its version is known."""
        self.choose()  # raises unless the model is loaded
        return all(each.task.signature.takes == "numbers" for each in self.routing.deployments.values())

    def acquire(self, version: str | None, routing_key: bytes) -> Deployment:
        """On the event loop. Even if another replaces it, it stays open until the caller lowers its `users` again."""
        with self._swapping:
            deployment = self.choose(version, routing_key)
            deployment.users += 1
        return deployment

    def swap(self, routing: Routing) -> list[Deployment]:
        """Returns the deployments that have gone, which gain no more users."""
        with self._swapping:
            old, self.routing = self.routing, routing
        return [each for each in old.deployments.values() if each not in routing.deployments.values()]
