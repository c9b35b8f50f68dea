"""A model that is ready to answer: the one path of admit, encode, batch and decode that every protocol takes."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ortserve.batching.batcher import Batcher, BatchReport, Job, RowError
from ortserve.batching.queue import Limits
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import DeadlineError, InvalidInputError, RequestError, TooLargeError
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.session import Tensors
from ortserve.serving.admission import Admission
from ortserve.serving.loader import Loaded
from ortserve.serving.metrics import Metrics
from ortserve.tasks import load_task
from ortserve.tasks.base import Encoded

# Below these, handing work to a thread costs more than doing it on the event loop.
_LIGHT_BODY_BYTES = 4096
_LIGHT_ARRAY_BYTES = 2**21  # arrays need only a look
_LIGHT_ROWS = 16
_REQUEST_BYTES = 16_384  # a waiting request's connection, task and bookkeeping

Result = TypeVar("Result")


@dataclass(slots=True)
class Answer:
    predictions: list[Any]
    truncated: list[int]
    encoded: list[Encoded]
    encode_s: float
    queue_s: float
    inference_s: float


class ServedModel:
    def __init__(self, entry: ModelEntry, loaded: Loaded, settings: Settings, metrics: Metrics) -> None:
        self.name, self.loaded, self._settings = entry.name, loaded, settings
        manifest, setup = loaded.bundle.manifest, loaded.plan.setup
        self.version = manifest.version
        self.task = load_task(manifest, loaded.bundle.folder, settings)
        self.limits = setup.limits if loaded.verification.batching else Limits(1, 1)
        self.users = 0  # requests that have it in hand; see `Slot.use`
        # A row of a fixed shape may be far larger than what was sent for it, as a small image's is.
        fixed = [spec for spec in manifest.inputs if -1 not in spec.shape]
        self._row_bytes = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in fixed)
        length = loaded.engine.item(loaded.bundle.probes[0].inputs, padding=False).length
        self._admission = admission = Admission(settings, setup.streams, loaded.plan.winner.rows_per_second, length)
        count_batch = metrics.batch_observer(self.name)

        def observe(report: BatchReport) -> None:
            admission.note_batch(report)
            count_batch(report)

        max_wait_s = entry.config.batching.max_wait_ms / 1000
        self._batcher = Batcher(
            loaded.engine.run, self.limits, streams=setup.streams, max_wait_s=max_wait_s, observe=observe
        )
        self._is_tiny = setup.tiny and not max_wait_s
        self._pool = ThreadPoolExecutor(usable_cores(), "encode")  # its own, so that no other model's work is ahead
        self._encode_seconds = metrics.encode_seconds.labels(self.name)

    @property
    def queued_rows(self) -> int:
        return self._batcher.depth

    @property
    def queued_seconds(self) -> float:
        return self._admission.queued_seconds(self._batcher)

    @property
    def queued_bytes(self) -> int:
        return self._admission.bytes

    @property
    def fault(self) -> str | None:
        return self._batcher.fault(self._settings.stuck_seconds)

    def require_room(self, size_bytes: int = 0) -> None:
        self._admission.require_room(self._batcher, size_bytes)

    async def predict(self, inputs: Any, body_bytes: int, top_k: int, timeout_ms: float | None) -> Answer:
        """If it is cancelled, the rows that have not started are neither encoded nor run."""
        values, most = self.task.split(inputs), self._settings.max_inputs
        if not values:
            raise InvalidInputError("inputs: the list is empty; send at least one input")
        if len(values) > most:
            raise TooLargeError(f"inputs: there are {len(values)}, and max_inputs is {most}; split the request")
        size = _REQUEST_BYTES + body_bytes + len(values) * self._row_bytes
        self.require_room(size)
        timeout_ms = min(timeout_ms or math.inf, self._settings.timeout_ms)
        light_bytes = _LIGHT_ARRAY_BYTES if _holds_arrays(values[0]) else _LIGHT_BODY_BYTES
        heavy = self.task.may_block or body_bytes > light_bytes or len(values) > _LIGHT_ROWS
        self._admission.bytes += size
        try:
            async with asyncio.timeout(timeout_ms / 1000):
                started = time.monotonic()
                encoded = await self._encoded(values, heavy)
                submitted = time.monotonic()
                job = await self._run(encoded, here=self._is_tiny and not heavy)
                finished = time.monotonic()
                heavy = self.task.may_block or len(job.results) > _LIGHT_ROWS
                predictions = await self._call(heavy, self._decode, job.results, encoded, top_k)
        except TimeoutError:
            raise DeadlineError(f"no answer within timeout_ms ({timeout_ms:g})") from None
        except RowError as error:
            owners = [index for index, each in enumerate(encoded) for _ in each.rows]
            raise _at(owners[error.index], error.__cause__ or error) from None
        finally:
            self._admission.bytes -= size
        truncated = [index for index, each in enumerate(encoded) if each.truncated]
        seconds = (submitted - started, job.started - submitted, finished - job.started)
        return Answer(predictions, truncated, encoded, *seconds)

    def close(self, timeout_s: float | None = None) -> bool:
        """Returns whether its streams ended in time."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        return self._batcher.close(timeout_s)

    async def _encoded(self, values: list[Any], heavy: bool) -> list[Encoded]:
        upcoming = values[::-1]
        self._admission.unencoded_rows += len(values)
        try:
            return await self._call(heavy, self._encode, upcoming)
        finally:
            upcoming.clear()  # stops a thread whose request has gone
            self._admission.unencoded_rows -= len(values)

    async def _run(self, encoded: list[Encoded], here: bool) -> Job:
        engine, padding = self.loaded.engine, self.loaded.verification.padding
        job = self._batcher.submit([engine.item(row, padding) for each in encoded for row in each.rows], wake=not here)
        try:
            if here:
                await asyncio.sleep(0)  # the requests that arrived with this one join its batch
                if not job.done():
                    self._batcher.run_here()
            if not job.done():
                await asyncio.wrap_future(job)
            job.result()
        except BaseException:
            self._batcher.abandon(job)
            raise
        return job

    async def _call(self, heavy: bool, function: Callable[..., Result], *arguments: Any) -> Result:
        if heavy:
            return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)
        return function(*arguments)

    def _encode(self, upcoming: list[Any]) -> list[Encoded]:
        started = time.perf_counter()
        encoded: list[Encoded] = []
        try:
            while upcoming:
                encoded.append(self.task.encode(upcoming.pop()))
        except RequestError as error:
            raise _at(len(encoded), error) from None
        seconds = time.perf_counter() - started
        self._encode_seconds.observe(seconds)
        self._admission.note_encoding(seconds, max(len(encoded), 1))
        return encoded

    def _decode(self, results: list[Tensors], encoded: list[Encoded], top_k: int) -> list[Any]:
        predictions: list[Any] = []
        end = 0
        try:
            for each in encoded:
                start, end = end, end + len(each.rows)
                for row in (outputs := results[start:end]):
                    for name, array in row.items():
                        if array.dtype.kind == "f" and not np.isfinite(array).all():
                            raise InvalidInputError(f"the model's {name!r} is NaN or infinite for this input")
                predictions.append(self.task.decode(outputs, each, top_k))
        except RequestError as error:
            raise _at(len(predictions), error) from None
        return predictions


def _holds_arrays(row: Any) -> bool:
    """A request's rows are all parsed JSON, or all arrays."""
    return type(row) is dict and type(next(iter(row.values()), None)) is np.ndarray


def _at(index: int, error: BaseException) -> BaseException:
    """Names the input that a request's error is about."""
    return type(error)(f"inputs[{index}]: {error}") if isinstance(error, RequestError) else error
