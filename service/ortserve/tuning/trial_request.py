"""What the tuner asks of a trial's process."""

from pathlib import Path

from pydantic import BaseModel

from ortserve.config.model import AccuracyConfig, BucketsConfig
from ortserve.config.source import Source
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.tuning.plan import Candidate


class TrialRequest(BaseModel):
    folder: Path
    graph: str
    target: Target
    thorough: bool
    max_size: int | None
    buckets: BucketsConfig | None
    tf32: bool
    accuracy: AccuracyConfig
    cache_dir: Path
    source: Source | None
    like: Candidate | None  # a winner whose timings are taken over
    fast_paths: list[FastPath] = []
    limit_s: float | None = None  # after which the process ends, wherever it is stuck
