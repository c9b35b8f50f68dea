"""Times one target. Runs in its own process: that gives a true figure for memory, and a crash costs one candidate."""

import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel

from ortserve.batching.buckets import buckets_for
from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.child import Progress
from ortserve.config.model import BucketsConfig
from ortserve.config.source import Source
from ortserve.graph.guards import holds
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers.base import Target
from ortserve.runtime.session import Tensors
from ortserve.tuning.plan import Candidate, Setup
from ortserve.tuning.verification import verify

_WINDOW_S = 0.35
_ENOUGH_BATCHES = 200
_LONGEST_BATCH_S = 0.25  # larger batches add more delay than they gain
_WORTH_A_LARGER_BATCH = 1.03
# Streams suffer less than one thread pool from sharing cores with the web server, which a trial does not see.
_WORTH_FEWER_STREAMS = 1.1
_MOST_ROWS = 256


class TrialRequest(BaseModel):
    folder: Path
    target: Target
    max_size: int | None
    buckets: BucketsConfig | None
    tf32: bool
    cache_dir: Path
    source: Source | None


def trial(request: dict[str, Any], progress: Progress) -> Any:
    asked = TrialRequest.model_validate(request)
    bundle, device, max_size = Bundle(asked.folder), asked.target, asked.max_size
    row = bundle.probes[0].inputs
    static = device.needs_static_shapes or (asked.buckets and device.provider != "torch")
    buckets = buckets_for(bundle.manifest, asked.buckets or BucketsConfig()) if static else []
    most_rows = _most_rows(bundle, row, min(max_size or _MOST_ROWS, buckets[-1][0] if buckets else sys.maxsize))
    tf32 = asked.tf32 and device.provider in ("cuda", "torch") and device.device_kind == "GPU"
    limits = Limits(min(most_rows, 2), 1)
    best: Candidate | None = None
    for streams, threads in _layouts(device):
        setup = Setup(target=device, streams=streams, threads=threads, limits=limits, buckets=buckets, tf32=tf32)
        engine = setup.load(bundle, Cache(asked.cache_dir), asked.source)
        if best is None:
            verification = verify(engine, bundle.probes, setup)
            size, rate = _best_batch_size(engine, row, streams, most_rows if verification.batching else 1)
            memory_mb = psutil.Process().memory_info().rss >> 20
            length = engine.item(row, padding=False).length
            # The budget is in tokens, so short texts make larger batches. A size from the config is not second-guessed.
            limits = Limits(most_rows, (most_rows if max_size and length == 1 else size) * length)
            best = Candidate(target=device, memory_mb=memory_mb, max_error=verification.max_error)
        else:
            rate = _rows_per_second(engine, [row] * size, streams)
        if rate > best.rows_per_second * _WORTH_FEWER_STREAMS:
            best.setup, best.rows_per_second = setup.model_copy(update={"limits": limits}), round(rate, 1)
        del engine
    assert best is not None
    return best.model_dump()


def _layouts(target: Target) -> Iterator[tuple[int, int]]:
    """(streams, threads for each), most streams first."""
    cores = usable_cores()
    if (
        target.provider == "torch"
    ):  # it has one thread pool for the process, and the user's code need not be thread-safe
        yield 1, cores
        return
    if target.device_kind != "CPU":
        yield from ((2, 1), (1, 1))
        return
    yield from dict.fromkeys((cores // threads, threads) for threads in (1, min(4, cores), cores))


def _most_rows(bundle: Bundle, row: Tensors, wanted: int) -> int:
    """Up to `wanted`, and short of the first batch size at which the model's code would take another path."""
    manifest = bundle.manifest
    if manifest.fixed_batch:
        return min(wanted, manifest.fixed_batch)
    for size in range(2, wanted + 1):
        shapes = {name: (size, *array.shape) for name, array in row.items()}
        if not all(holds(guard, shapes) for guard in manifest.guards):
            return size - 1
    return wanted


def _best_batch_size(engine: Engine, row: Tensors, streams: int, most_rows: int) -> tuple[int, float]:
    size, rate = 1, _rows_per_second(engine, [row], streams)
    while size < most_rows:
        larger = min(size * 3, most_rows)
        if larger * streams / rate > _LONGEST_BATCH_S:
            break
        faster = _rows_per_second(engine, [row] * larger, streams)
        if faster < rate * _WORTH_A_LARGER_BATCH and size > 1:
            break
        size, rate = larger, faster
    return size, rate


def _rows_per_second(engine: Engine, rows: Sequence[Tensors], streams: int) -> float:
    def typical_run_s(_: int) -> float:
        engine.run(rows)  # the first run at a shape allocates
        durations: list[float] = []
        while len(durations) < 2 or (sum(durations) < _WINDOW_S and len(durations) < _ENOUGH_BATCHES):
            started = time.perf_counter()
            engine.run(rows)
            durations.append(time.perf_counter() - started)
        return sum(durations) / len(durations)

    with ThreadPoolExecutor(streams) as pool:
        return sum(len(rows) / seconds for seconds in pool.map(typical_run_s, range(streams)))
