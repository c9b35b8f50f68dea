"""How one bundle runs on one machine."""

from pydantic import BaseModel

from ortserve.batching.buckets import Bucket, BucketedSession
from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.config.source import Source
from ortserve.errors import ConversionError
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session
from ortserve.tuning.variants import graph_files


class Setup(BaseModel):
    target: Target
    streams: int
    threads: int  # for each stream
    limits: Limits
    buckets: list[Bucket] = []
    tf32: bool = False

    def load(self, bundle: Bundle, cache: Cache, source: Source | None = None) -> Engine:
        """Only the torch provider needs the `source`."""
        resources = Resources(self.threads, self.streams, cache.compiled_models(), self.tf32)
        if self.target.provider == "torch":
            from ortserve.convert.torch_session import TorchSession  # the one way that torch enters a server

            assert source
            return Engine(bundle.manifest, TorchSession(source, self.target, resources))
        sessions = [
            Session(file, self.target, resources) for file in graph_files(bundle, self.target, self.buckets, cache)
        ]
        if sessions[0].execution.provider != self.target.provider:
            raise ConversionError(f"{self.target.provider} takes none of this model's operators")
        if not self.buckets:
            return Engine(bundle.manifest, sessions[0])
        by_bucket = dict(zip(self.buckets, sessions, strict=True))
        return Engine(bundle.manifest, BucketedSession(bundle.manifest, by_bucket, bundle.probes[0].inputs))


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
