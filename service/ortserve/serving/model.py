"""A model that is ready to answer: the one path of admit, encode, batch and decode that every protocol takes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ortserve.batching.batcher import Batcher, RowError
from ortserve.batching.queue import Limits
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import DeadlineError, InvalidInputError, RequestError, TooLargeError
from ortserve.runtime.session import Tensors
from ortserve.serving.loader import Loaded
from ortserve.serving.metrics import Metrics
from ortserve.tasks import load_task
from ortserve.tasks.base import Encoded

# Below these, handing work to a thread costs more than doing it on the event loop.
_LIGHT_BODY_BYTES = 4096
_LIGHT_ROWS = 16

Result = TypeVar("Result")


@dataclass(slots=True)
class Answer:
    predictions: list[Any]
    truncated: list[int]


class ServedModel:
    def __init__(self, entry: ModelEntry, loaded: Loaded, settings: Settings, metrics: Metrics, pool: Executor) -> None:
        self.name, self.loaded = entry.name, loaded
        self.version = loaded.bundle.manifest.version
        self.task = load_task(loaded.bundle.manifest, loaded.bundle.folder)
        self._max_inputs, self._pool = settings.max_inputs, pool
        setup = loaded.plan.setup
        self.limits = setup.limits if loaded.verification.batching else Limits(1, 1)
        self._batcher = Batcher(
            loaded.engine.run,
            self.limits,
            streams=setup.streams,
            capacity=settings.max_queue_rows,
            max_wait_s=entry.config.batching.max_wait_ms / 1000,
            observe=metrics.batch_observer(self.name),
        )
        self._is_tiny = setup.tiny and not entry.config.batching.max_wait_ms
        self._encode_seconds = metrics.encode_seconds.labels(self.name)
        metrics.announce(self.name, self.version, loaded.engine.session.execution, lambda: self._batcher.depth)

    async def predict(self, inputs: Any, body_bytes: int, top_k: int, timeout_ms: float | None) -> Answer:
        values = self.task.split(inputs)
        if not values:
            raise InvalidInputError("inputs: the list is empty; send at least one input")
        if len(values) > self._max_inputs:
            raise TooLargeError(f"inputs: there are {len(values)}, and a request may have {self._max_inputs}; split it")
        job = self._batcher.admit(len(values))
        heavy = self.task.takes_files or body_bytes > _LIGHT_BODY_BYTES or len(values) > _LIGHT_ROWS
        try:
            async with asyncio.timeout(timeout_ms and timeout_ms / 1000):
                encoded = await self._call(heavy, self._encode, values)
                padding = self.loaded.verification.padding
                here = self._is_tiny and not heavy
                self._batcher.submit(job, [self.loaded.engine.item(each.row, padding) for each in encoded], not here)
                if here:
                    await asyncio.sleep(0)  # the requests that arrived with this one join its batch
                    if not job.done():
                        self._batcher.run_here()
                outputs = job.result() if job.done() else await asyncio.wrap_future(job)
        except TimeoutError:
            raise DeadlineError(f"no answer within timeout_ms ({timeout_ms:g})") from None
        except RowError as error:
            raise _at(error.index, error.__cause__ or error) from None
        finally:
            job.cancel()
        predictions = await self._call(len(values) > _LIGHT_ROWS, self._decode, outputs, top_k)
        return Answer(predictions, [index for index, each in enumerate(encoded) if each.truncated])

    def close(self) -> None:
        self._batcher.close()

    async def _call(self, heavy: bool, function: Callable[..., Result], *arguments: Any) -> Result:
        if heavy:
            return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)
        return function(*arguments)

    def _encode(self, values: list[Any]) -> list[Encoded]:
        started = time.perf_counter()
        encoded: list[Encoded] = []
        try:
            for value in values:
                encoded.append(self.task.encode(value))
        except RequestError as error:
            raise _at(len(encoded), error) from None
        self._encode_seconds.observe(time.perf_counter() - started)
        return encoded

    def _decode(self, outputs: list[Tensors], top_k: int) -> list[Any]:
        for index, row in enumerate(outputs):
            for name, array in row.items():
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    raise InvalidInputError(f"inputs[{index}]: the model's {name!r} is NaN or infinite for this input")
        return [self.task.decode(row, top_k) for row in outputs]


def _at(index: int, error: BaseException) -> BaseException:
    """Names the input that a request's error is about."""
    return type(error)(f"inputs[{index}]: {error}") if isinstance(error, RequestError) else error
