"""Which version of a model answers a request."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b

from ortserve.serving.deployment import Deployment


@dataclass(frozen=True)
class Routing:
    """Both are by the name under `versions`, which is empty for a model without them."""

    deployments: Mapping[str, Deployment] = field(default_factory=dict)
    traffic: Mapping[str, float] = field(default_factory=dict)  # the share of each that takes unpinned requests

    @cached_property
    def main(self) -> Deployment | None:
        """The one with the most traffic."""
        return self.deployments[max(self.traffic, key=self.traffic.__getitem__)] if self.traffic else None

    @cached_property
    def by_version(self) -> dict[str, Deployment]:
        """By what a request pins."""
        return {each.id.version: each for each in self.deployments.values()}

    def for_key(self, key: bytes) -> Deployment:
        """Weighted rendezvous hashing: all servers pick the same, and a version that gains traffic loses no key."""

        def claim(name: str) -> float:
            number = int.from_bytes(blake2b(name.encode() + b"\0" + key, digest_size=6).digest())
            return math.log((number + 1) / 2**48) / self.traffic[name]

        return self.deployments[max(self.traffic, key=claim)]
