"""A frozen snapshot of every model. It is all that a request, a scrape or a worker reads."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from hashlib import blake2b
from typing import Literal

from ortserve.config.discovery import ModelEntry
from ortserve.errors import (
    DeviceFailedError,
    InvalidInputError,
    NotLoadedError,
    NotReadyError,
    UnknownModelError,
    listed,
    quoted,
)
from ortserve.loading.prepared import Prepared
from ortserve.loading.version import Version
from ortserve.models.comparison import Comparison
from ortserve.models.rollout import RolloutReport
from ortserve.models.shadow import SampleSink
from ortserve.tasks.common.base import Capability

UNCHECKED = (
    "the cache has no record of a version that `rollout` accepted, so this one is served without a comparison. That "
    "is normal at a first start. Otherwise it may be an edit that was refused; keep the cache on a lasting volume"
)


class Phase(Enum):
    """What a model's supervisor is doing. In any of them, earlier versions may be serving."""

    LOADING = auto()
    COMPARING = auto()  # new versions shadow the serving ones, for the rollout guard
    SETTLED = auto()


@dataclass(frozen=True)
class Setback:
    """A failure to load an on-demand model."""

    number: int  # in a row
    retry_at: float  # by `time.monotonic`. Requests are refused until then
    public_reason: str | None  # if callers may read it


@dataclass(frozen=True)
class ModelState:
    """Its mappings are by the name under `versions`, which is empty for a model without them."""

    entry: ModelEntry
    phase: Phase = Phase.LOADING
    stage: str | None = "waiting"  # the phase in words, for people
    versions: Mapping[str, Version] = field(default_factory=dict)
    traffic: Mapping[str, float] = field(default_factory=dict)  # the share of each that takes unpinned requests
    device_errors: Mapping[str, str] = field(default_factory=dict)  # of those that are being reopened
    load_error: str | None = None  # of the latest edit
    stopped_for: str | None = None  # why the guard refused that edit, as a metric's label
    is_starting: bool = False  # the server was started with it, and it has yet to serve or to fail
    stops_server: bool = False  # it is not optional, and failed at the start
    is_unchecked: bool = False  # it has `rollout`, but there was no accepted version to compare it with
    shadows: tuple[SampleSink, ...] = ()
    comparisons: Mapping[str, Comparison] = field(default_factory=dict)  # they outlast their shadows
    rollout: Callable[[], RolloutReport] | None = None  # if the latest change was guarded
    is_on_demand: bool = False
    prepared: Mapping[str, Prepared] = field(default_factory=dict)  # while it is unloaded. The main one is first
    is_waking: bool = False  # it is being loaded for a request
    setback: Setback | None = None  # since it was last loaded or prepared

    @cached_property
    def main(self) -> Version | None:
        """The one with the most traffic."""
        return self.versions[max(self.traffic, key=self.traffic.__getitem__)] if self.traffic else None

    @cached_property
    def by_pin(self) -> dict[str, Version]:
        """By the name with which a request pins each."""
        return {each.id.version: each for each in self.versions.values()}

    @property
    def essential(self) -> list[Version]:
        """Those with traffic. A fault in a shadow or in a canary that was rolled back must not fail a health check."""
        return [self.versions[name] for name in self.traffic]

    @property
    def is_working(self) -> bool:
        return bool(self.traffic) and self.device_errors.keys().isdisjoint(self.traffic)

    @property
    def is_loadable(self) -> bool:
        """Whether a request would have it loaded now."""
        return (
            self.is_on_demand and not self.traffic and (not self.setback or time.monotonic() >= self.setback.retry_at)
        )

    @property
    def can_answer(self) -> bool:
        return self.is_working or self.state == "unloaded" or self.is_waking

    @property
    def summary(self) -> Prepared | None:
        return next(iter(self.prepared.values()), None)

    @property
    def capabilities(self) -> frozenset[Capability]:
        known = self.main.task if self.main else self.summary
        return known.capabilities if known else frozenset()

    @property
    def source_name(self) -> str | None:
        return self.main.manifest.source if self.main else self.summary.source_name if self.summary else None

    @property
    def state(self) -> Literal["loading", "ready", "unloaded", "failed"]:
        if self.is_on_demand and not self.traffic:
            return "loading" if self.is_waking else "failed" if self.setback else "unloaded"
        return "ready" if self.is_working else "failed" if self.phase is Phase.SETTLED else "loading"

    @property
    def error(self) -> str | None:
        return next(iter(self.device_errors.values()), self.load_error)

    @property
    def warnings(self) -> list[str]:
        """Those that hold now, of all its versions."""
        of_versions = [
            f"version {name}: {text}" if name else text
            for name, version in self.versions.items()
            for text in version.warnings
        ]
        return [UNCHECKED, *of_versions] if self.is_unchecked else of_versions

    def choose(self, pinned: str | None = None, routing_key: bytes | None = None) -> Version:
        """The `pinned` version, or else the key's, or else the one with the most traffic."""
        if not (main := self.main):
            name = self.entry.name
            if self.is_loadable:
                raise NotLoadedError(name)
            if self.setback and self.setback.public_reason:
                raise NotReadyError(f"the model {name!r} cannot be loaded: {self.setback.public_reason}")
            if self.phase is Phase.SETTLED:
                raise NotReadyError(f"the model {name!r} failed to load; GET /models/{name} says why")
            raise NotReadyError(f"the model {name!r} is still loading; try again shortly")
        if pinned is None:
            return self._for_key(routing_key) if routing_key and len(self.traffic) > 1 else main
        if pinned in self.by_pin:
            return self.by_pin[pinned]
        name = self.entry.name
        if pinned in self.entry.config.versions:
            raise NotReadyError(f"version {pinned} of {name!r} is not loaded; GET /models/{name} says why")
        raise UnknownModelError(f"the model {name!r} has no version {quoted(pinned)}; it has {', '.join(self.by_pin)}")

    def require_working(self, version: Version) -> None:
        if version.entry.version in self.device_errors:
            raise DeviceFailedError

    def ready(self, pinned: str | None = None) -> Version:
        version = self.choose(pinned)
        self.require_working(version)
        return version

    def takes_numbers(self) -> bool:
        """Whether every version does, so that a body can be read into arrays before its version is known."""
        self.choose()  # raises unless the model is loaded
        return all(each.task.signature.takes == "numbers" for each in self.versions.values())

    def _for_key(self, key: bytes) -> Version:
        """Weighted rendezvous hashing: all servers pick the same, and a version that gains traffic loses no key."""

        def claim(name: str) -> float:
            number = int.from_bytes(blake2b(name.encode() + b"\0" + key, digest_size=6).digest())
            return math.log((number + 1) / 2**48) / self.traffic[name]

        return self.versions[max(self.traffic, key=claim)]


@dataclass(frozen=True)
class Routes:
    models: Mapping[str, ModelState] = field(default_factory=dict)
    is_draining: bool = False
    may_be_empty: bool = False  # a server that takes requests to load must stay where those can reach it
    worker_fault: str | None = None

    @property
    def has_started(self) -> bool:
        return not any(model.is_starting for model in self.models.values())

    @property
    def fatal_error(self) -> str | None:
        failed = (model for model in self.models.values() if model.stops_server)
        return next((f"{model.entry.name} failed to load: {model.load_error}" for model in failed), None)

    @property
    def why_not_ready(self) -> str | None:
        """A model that is added or changed later never takes the others out of service."""
        if self.is_draining or self.fatal_error:
            return "the server is shutting down"
        if not self.has_started:
            return "models are loading"
        has_model = any(model.main or model.can_answer for model in self.models.values())
        return self.fault if has_model or self.may_be_empty else "no model is served"

    @property
    def fault(self) -> str | None:
        """A failed device, or a thread that is stuck or dead."""
        faults = (each.pipeline.fault for model in self.models.values() for each in model.essential)
        return next(filter(None, faults), self.worker_fault)

    @property
    def default_name(self) -> str | None:
        return next((name for name, model in self.models.items() if model.entry.config.default), None)

    def seen_by(self, names: frozenset[str] | None) -> "Routes":
        """With only these models, and without the chains among them that use any other."""
        if names is None:
            return self
        if names not in self._views:
            models = {name: self.models[name] for name in sorted(names & self.models.keys())}
            while hidden := [name for name, x in models.items() if not models.keys() >= {*x.entry.config.members}]:
                models = {name: model for name, model in models.items() if name not in hidden}
            self._views[names] = replace(self, models=models)
        return self._views[names]

    @cached_property
    def _views(self) -> dict[frozenset[str], "Routes"]:
        return {}

    @property
    def has_unknown_models(self) -> bool:
        """Whether it is too early to say what each one can do."""
        on_demand = (model for model in self.models.values() if model.is_on_demand)
        return not self.has_started or any(not (x.traffic or x.prepared or x.setback) for x in on_demand)

    def on_demand_among(self, uses: Sequence[str]) -> list[str]:
        """Of a chain's members, and of theirs."""
        names = list(uses)
        for name in names:  # which grows meanwhile
            if name in self.models:
                names += [each for each in self.models[name].entry.config.members if each not in names]
        return [name for name in names if name in self.models and self.models[name].is_on_demand]

    def default_first(self) -> list[ModelState]:
        return sorted(self.models.values(), key=lambda model: not model.entry.config.default)

    def main_versions(self) -> list[Version]:
        """Of each model that answers now. The default model's is first."""
        return [model.main for model in self.default_first() if model.main]

    def all_versions(self) -> list[Version]:
        return [each for model in self.models.values() for each in model.versions.values()]

    def find(self, name: str | None) -> ModelState:
        models = self.models
        if name is None:
            for model in models.values():
                if len(models) == 1 or model.entry.config.default:
                    return model
            if models:
                raise InvalidInputError(f"model: name one of {listed(models)}, as in /predict/<model>")
        elif name in models:
            return models[name]
        raise UnknownModelError(f"there is no model {quoted(name)}; this server has {listed(models) or 'none'}")

    def capable(self, *needs: Capability) -> dict[str, ModelState]:
        """By name, the models that have any one of these."""
        return {each.entry.name: each for each in self.default_first() if each.capabilities.intersection(needs)}

    def find_capable(self, name: str | None, needs: Capability) -> ModelState:
        """Clients of such protocols often name a model by its hub id, or not at all."""
        if name is not None and name in self.models:
            return self.models[name]
        fitting = [key for key, each in self.capable(needs).items() if name in (None, each.source_name)]
        if len(fitting) == 1:
            return self.models[fitting[0]]
        if name is None and len(self.models) == 1 and (lone := self.find(None)).is_loadable:
            return lone
        if not self.has_started or (name is None and not fitting and self.has_unknown_models):
            raise NotReadyError("models are loading; try again shortly")
        if name is None:
            raise InvalidInputError(f"model: name {needs.value}; {self._offer(needs)}")
        raise UnknownModelError(f"there is no model {quoted(name)}; name {needs.value}: {self._offer(needs)}")

    def require_capable(self, version: Version, needs: Capability) -> None:
        if needs not in version.task.capabilities:
            of_hooks = "has a hooks.py, which defines its own request format; call /predict"
            cause = of_hooks if version.manifest.hooks else f"is not {needs.value}"
            raise InvalidInputError(f"model: {version.id.model!r} {cause}; {self._offer(needs)}")

    def _offer(self, needs: Capability) -> str:
        return f"this server has {listed(self.capable(needs)) or 'none'}"
