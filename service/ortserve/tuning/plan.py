"""How one bundle runs on one machine."""

from pathlib import Path

from pydantic import BaseModel

from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.bundle.folder import Bundle
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session


class Setup(BaseModel):
    target: Target
    streams: int
    threads: int  # for each stream
    limits: Limits

    def load(self, bundle: Bundle, cache_dir: Path) -> Engine:
        resources = Resources(self.threads, self.streams, cache_dir / "compiled")
        return Engine(bundle.manifest, Session(bundle.graph, self.target, resources))


class Candidate(BaseModel):
    """One target at its best setup, or why it does not work."""

    target: Target
    setup: Setup | None = None
    rows_per_second: float = 0
    memory_mb: int = 0
    max_error: float | None = None
    verdict: str = ""


class Plan(BaseModel):
    setup: Setup
    candidates: list[Candidate]
