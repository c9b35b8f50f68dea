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
from ortserve.tuning.accuracy import Accuracy
from ortserve.tuning.variants import variant


class Setup(BaseModel):
    target: Target
    streams: int
    threads: int  # for each stream
    limits: Limits
    idle_threads: int | None = None  # for a batch that has the server to itself, where that is quicker
    tiny: bool = False  # any batch is over before a stream would have woken, so the event loop runs small requests
    buckets: list[Bucket] = []
    tf32: bool = False
    tolerance: float | None = None  # on the probes, for int8: its error there was measured when it met the budget

    def load(self, bundle: Bundle, cache: Cache, source: Source | None = None) -> Engine:
        """Only the torch provider needs the `source`."""
        resources = Resources(self.threads, self.streams, cache.compiled_models(), self.tf32)
        if self.target.provider == "torch":
            from ortserve.convert.torch_session import TorchSession  # the one way that torch enters a server

            assert source
            return Engine(bundle.manifest, TorchSession(source, self.target, resources))
        files = variant(bundle, self.target, self.buckets, cache).files
        optimize = self.target.provider != "cpu" or bool(self.buckets)  # else the file is optimised already
        sessions = [Session(file, self.target, resources, optimize=optimize) for file in files]
        if sessions[0].execution.provider != self.target.provider:
            raise ConversionError(f"{self.target.provider} takes none of this model's operators")
        if self.buckets:
            by_bucket = dict(zip(self.buckets, sessions, strict=True))
            return Engine(bundle.manifest, BucketedSession(bundle.manifest, by_bucket, bundle.probes[0].inputs))
        if not self.idle_threads:
            return Engine(bundle.manifest, sessions[0])
        wide = Session(files[0], self.target, Resources(self.idle_threads, 1, resources.cache_dir), optimize=optimize)
        return Engine(bundle.manifest, sessions[0], wide)


class Timing(BaseModel):
    streams: int
    threads: int
    rows: int  # in a batch
    rows_per_second: float


class Candidate(BaseModel):
    """One target at its best setup, or why it cannot be used."""

    target: Target
    setup: Setup | None = None
    rows_per_second: float = 0
    timings: list[Timing] = []
    memory_mb: int = 0
    max_error: float | None = None
    accuracy: Accuracy | None = None
    rejected: bool = False
    verdict: str = ""


class Plan(BaseModel):
    setup: Setup
    candidates: list[Candidate]

    @property
    def winner(self) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.target == self.setup.target)
