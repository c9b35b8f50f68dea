"""Admit, encode, batch, run, decode: the path of every call, whichever protocol it came by."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ortserve.batching.batcher import Job, RowError
from ortserve.config.server import Settings
from ortserve.errors import RequestError, UnsupportedBodyError
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.session import Tensors
from ortserve.serving.admission import Admission
from ortserve.serving.calls import Call, DeploymentId, Result, Timings
from ortserve.serving.codec import at_input, decode_input, read_parameters, split_inputs
from ortserve.serving.deadline import deadline
from ortserve.serving.graph_queue import GraphQueue
from ortserve.serving.memory import Reservation
from ortserve.tasks.common.base import Encoded, Parameters, Task

_QUICK_ROWS = 16  # up to here, handing work to a thread costs more than doing it on the event loop

Value = TypeVar("Value")


class Pipeline:
    """Use it from one event loop."""

    def __init__(
        self,
        identity: DeploymentId,
        task: Task[Any],
        queues: Mapping[str, GraphQueue],
        settings: Settings,
        observe_encoding: Callable[[float], None],
    ) -> None:
        self._identity, self._task, self._queues, self._settings = identity, task, queues, settings
        self._observe_encoding = observe_encoding
        self.admission = Admission(settings, list(queues.values()))
        self._runs_on_event_loop = all(queue.runs_on_event_loop for queue in queues.values())
        self._reservations: set[Reservation] = set()
        self._pool = ThreadPoolExecutor(usable_cores(), "encode")  # its own, so that no other model's work is ahead

    @property
    def queued_rows(self) -> int:
        return sum(queue.batcher.depth for queue in self._queues.values())

    @property
    def queued_bytes(self) -> int:
        return sum(each.size_bytes for each in self._reservations)

    @property
    def fault(self) -> str | None:
        faults = (queue.batcher.fault(self._settings.stuck_seconds) for queue in self._queues.values())
        return next(filter(None, faults), None)

    async def predict(self, call: Call, memory: Reservation) -> Result:
        """If it is cancelled, the rows that have not started are neither encoded nor run."""
        if call.has_files and not self._task.takes_files:
            raise UnsupportedBodyError(f"the model {self._identity.model!r} takes JSON, not files; name an image model")
        parameters = read_parameters(self._task, call)
        values = split_inputs(self._task, call.inputs, self._settings.max_inputs)
        self.admission.require_room()
        timeout_ms = min(call.timeout_ms or math.inf, self._settings.timeout_ms)
        self._reservations.add(memory)
        try:
            async with deadline(timeout_ms):
                return await self._answer(values, parameters, memory)
        except RequestError as error:
            if error.input_index is not None:
                error.input_index += call.first_index
            raise
        finally:
            self._reservations.discard(memory)

    def close(self, timeout_s: float | None = None) -> bool:
        """Returns whether its threads ended in time."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        ended = [queue.batcher.close(timeout_s) for queue in self._queues.values()]
        return all(ended)

    async def _answer(self, values: list[Any], parameters: Parameters, memory: Reservation) -> Result:
        quick = len(values) <= _QUICK_ROWS and self._task.is_quick(values)
        started, upcoming = time.monotonic(), values[::-1]
        self.admission.unencoded_inputs += len(values)
        try:
            encoded = await self._step(quick, self._encode, upcoming, parameters, memory)
        finally:
            upcoming.clear()  # stops a thread whose request has gone
            self.admission.unencoded_inputs -= len(values)
        submitted = time.monotonic()
        jobs = await self._run(encoded, quick)
        finished, first_run = time.monotonic(), min([job.started for job in jobs.values()])
        quick = not self._task.may_block and sum([len(job.results) for job in jobs.values()]) <= _QUICK_ROWS
        return Result(
            self._identity,
            self._task.signature,
            predictions=await self._step(quick, self._decode, jobs, encoded, parameters),
            truncated=[index for index, each in enumerate(encoded) if each.truncated],
            tokens=sum([job.tokens for job in jobs.values()]),
            timings=Timings(submitted - started, first_run - submitted, finished - first_run),
        )

    async def _step(self, quick: bool, function: Callable[..., Value], *arguments: Any) -> Value:
        if quick:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    def _encode(self, upcoming: list[Any], parameters: Parameters, memory: Reservation) -> list[Encoded]:
        started = time.perf_counter()
        encoded: list[Encoded] = []
        while upcoming:
            try:
                encoded.append(self._task.encode(upcoming.pop(), parameters))
            except RequestError as error:
                raise at_input(len(encoded), error) from None
            memory.grow(sum([array.nbytes for row in encoded[-1].rows for array in row.values()]))
        seconds = time.perf_counter() - started
        self._observe_encoding(seconds)
        self.admission.note_encoding(seconds, max(len(encoded), 1))
        return encoded

    async def _run(self, encoded: list[Encoded], quick: bool) -> dict[str, Job]:
        """Returns a finished job for each graph that had rows."""
        rows: dict[str, list[Tensors]] = {}
        for each in encoded:
            rows.setdefault(each.graph, []).extend(each.rows)
        here = quick and self._runs_on_event_loop
        jobs: dict[str, Job] = {}
        try:
            for graph in rows:
                jobs[graph] = self._queues[graph].submit(rows[graph], wake=not here)
            if here:
                await asyncio.sleep(0)  # the requests that arrived with this one join its batch
            for graph, job in jobs.items():
                if here and not job.done():
                    self._queues[graph].batcher.run_here()
                if not job.done():
                    await asyncio.wrap_future(job)
                job.result()
        except BaseException as error:
            for name, job in jobs.items():
                self._queues[name].batcher.abandon(job)
            if not isinstance(error, RowError):
                raise
            owners = [index for index, each in enumerate(encoded) if each.graph == graph for _ in each.rows]
            raise at_input(owners[error.index], error.__cause__ or error) from None
        return jobs

    def _decode(self, jobs: dict[str, Job], encoded: list[Encoded], parameters: Parameters) -> list[Any]:
        results = {graph: iter(job.results) for graph, job in jobs.items()}
        predictions: list[Any] = []
        try:
            for each in encoded:
                outputs = [next(results[each.graph]) for _ in each.rows]
                predictions.append(decode_input(self._task, outputs, each, parameters))
        except RequestError as error:
            raise at_input(len(predictions), error) from None
        return predictions
