"""Admit, encode, batch, run, decode: the path of every call, whichever protocol it came by."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ortserve.batching.batcher import RowError
from ortserve.config.server import Settings
from ortserve.errors import RequestError, UnknownFormatError, UnsupportedBodyError
from ortserve.runtime.session import Tensors
from ortserve.serving.admission import Admission, QueueShares, Work
from ortserve.serving.calls import Call, DeploymentId, Result, Timings
from ortserve.serving.codec import at_input, finite, prediction_bytes, read_parameters, split_inputs
from ortserve.serving.deadline import Deadline, Deadlines
from ortserve.serving.device_watch import DeviceWatch
from ortserve.serving.graph_queue import Queue
from ortserve.serving.memory import Reservation
from ortserve.serving.small_calls import SmallCall, SmallCalls
from ortserve.serving.threads import EncodingThreads
from ortserve.tasks.common.base import Encoded, Parameters, Task

# Up to these, handing work to a thread costs more than doing it on the event loop.
_QUICK_ROWS = 16
_QUICK_BYTES = 2**20


class Pipeline:
    """Use it from one event loop."""

    def __init__(
        self,
        identity: DeploymentId,
        task: Task[Any],
        queues: Mapping[str, Queue],
        device: DeviceWatch,
        settings: Settings,
        observe_encoding: Callable[[float], None],
        shares: QueueShares | None = None,
    ) -> None:
        self._identity, self._task, self._queues, self._settings = identity, task, queues, settings
        self.device, self._observe_encoding = device, observe_encoding
        self.admission = Admission(settings, queues, shares)
        # Its own, so that no other model's work is ahead.
        self._threads = EncodingThreads(task.interface.hooks, processes=len(shares.all_work.parts) if shares else 1)
        self._small_calls = SmallCalls(task, next(iter(queues.values())), self.admission, observe_encoding)
        self._deadlines = Deadlines(settings.timeout_ms)
        self._default_parameters = task.parameters()

    @property
    def queued_rows(self) -> int:
        return sum(queue.depth for queue in self._queues.values())

    @property
    def idle_seconds(self) -> float:
        if self.admission.queued_seconds:
            return 0
        return time.monotonic() - max(queue.last_batch for queue in self._queues.values())

    @property
    def fault(self) -> str | None:
        stuck_s = self._settings.stuck_seconds
        faults = [self._threads.fault(stuck_s), *(queue.fault(stuck_s) for queue in self._queues.values())]
        return self.device.failure or next(filter(None, faults), None)

    async def predict(self, call: Call, memory: Reservation) -> Result:
        """If it is cancelled, the rows that have not started are neither encoded nor run."""
        task, admission = self._task, self.admission
        if call.has_files and not task.takes_files:
            raise UnsupportedBodyError(
                f'the model {self._identity.model!r} takes JSON, not files; send a body such as {{"inputs": ...}}'
            )
        has_parameters = call.parameters or call.text_parameters
        parameters = read_parameters(task, call) if has_parameters else self._default_parameters
        values = split_inputs(task, call.inputs, self._settings.max_inputs)
        quick = len(values) <= _QUICK_ROWS and task.is_quick(values) and not parameters.multiplies_work
        has_large_input = not quick and (parameters.multiplies_work or any(map(task.is_large, values)))
        self.device.require_working()
        admission.require_room(is_large := has_large_input or len(values) > _QUICK_ROWS)
        work = Work(len(values))
        if is_large:
            admission.large.add(work)
        try:
            with Deadline(call.timeout_ms or math.inf, self._deadlines):
                if quick and task.encodes_together:
                    started, held_before = time.monotonic(), memory.size_bytes
                    small = self._small_calls.begin(values, parameters, memory)
                    try:
                        await small.ended
                    finally:
                        if small.predictions is None:
                            self._small_calls.drop(small)
                    if small.predictions is not None:
                        return self._result_of(small, started, memory.size_bytes - held_before)
                return await self._answer(values, parameters, memory, work, quick, has_large_input)
        except RequestError as error:
            if isinstance(error, UnknownFormatError) and isinstance(call.inputs, bytes):  # it is the whole body
                raise UnsupportedBodyError(error.args[0]) from None
            if error.input_index is not None:
                error.input_index += call.first_index
            raise
        finally:
            admission.large.discard(work)
            admission.note_change(is_large)

    def close(self, timeout_s: float | None = None) -> bool:
        """Returns whether its threads ended in time."""
        self._small_calls.close()
        ended = [self._threads.close(timeout_s), *(queue.close(timeout_s) for queue in self._queues.values())]
        return all(ended)

    def _result_of(self, call: SmallCall, started: float, size_bytes: int) -> Result:
        assert call.job
        assert call.predictions is not None
        truncated, first_run = [index for index, each in enumerate(call.encoded) if each.truncated], call.job.started
        timings = Timings(call.submitted - started, first_run - call.submitted, call.finished - first_run)
        signature, tokens, batches = self._task.signature, call.job.tokens, call.job.batches
        return Result(
            self._identity, signature, call.predictions, truncated, tokens, size_bytes, timings, started, batches
        )

    async def _answer(
        self, values: Sequence[Any], parameters: Parameters, memory: Reservation, work: Work, quick: bool, large: bool
    ) -> Result:
        started, held_before = time.monotonic(), memory.size_bytes
        encoded: list[Encoded] = []
        self.admission.unencoded_inputs += len(values)
        self.admission.note_change(work in self.admission.large)
        try:
            if not quick:
                encoding_s = await self._threads.map(
                    lambda index: self._encode(values[index], index, parameters, memory), len(values), large, encoded
                )
            else:
                encoded += [self._encode(values[index], index, parameters, memory) for index in range(len(values))]
                encoding_s = time.monotonic() - started
        finally:
            self.admission.unencoded_inputs -= len(values)
        work.unencoded_inputs = 0
        self._observe_encoding(encoding_s)
        self.admission.note_encoding(encoding_s, len(values))

        submitted = time.monotonic()
        await self._run(encoded, work)
        first_run, tokens, results = math.inf, 0, {}
        for graph, job in work.jobs.items():
            first_run, tokens, results[graph] = min(first_run, job.started), tokens + job.tokens, iter(job.results)
        outputs = [[next(results[each.graph]) for _ in each.rows] for each in encoded]
        for index, each in enumerate(encoded):
            if each.unfinished:
                try:
                    encoded[index], outputs[index] = await self._run_steps(
                        each, outputs[index], parameters, memory, work
                    )
                except RequestError as error:
                    raise at_input(index, error) from None
        finished = time.monotonic()

        def decode(index: int) -> Any:
            try:
                return self._task.decode(finite(outputs[index]), encoded[index], parameters)
            except RequestError as error:
                raise at_input(index, error) from None

        def decode_and_count(index: int) -> Any:
            memory.grow(prediction_bytes(prediction := decode(index)))
            return prediction

        few = len(values) <= _QUICK_ROWS and memory.size_bytes - held_before <= _QUICK_BYTES
        if few and not (large or self._task.may_block):
            predictions = [decode(index) for index in range(len(values))]
        else:
            await self._threads.map(decode_and_count, len(values), large, predictions := [])
        truncated = [index for index, each in enumerate(encoded) if each.truncated]
        timings = Timings(submitted - started, first_run - submitted, finished - first_run)
        size_bytes = memory.size_bytes - held_before
        signature = self._task.signature
        return Result(
            self._identity, signature, predictions, truncated, tokens, size_bytes, timings, started, work.batches
        )

    def _encode(self, value: Any, index: int, parameters: Parameters, memory: Reservation) -> Encoded:
        try:
            encoded = self._task.encode(value, parameters)
            size_bytes = self._held_bytes(encoded)
        except RequestError as error:
            raise at_input(index, error) from None
        memory.grow(size_bytes)
        return encoded

    def _held_bytes(self, encoded: Encoded) -> int:
        return sum(map(self._queues[encoded.graph].sizes.held_bytes, encoded.rows))

    async def _run_steps(
        self, step: Encoded, outputs: list[Tensors], parameters: Parameters, memory: Reservation, work: Work
    ) -> tuple[Encoded, list[Tensors]]:
        """The rest of an input that runs in steps, holding one at a time. Returns the last step and its outputs."""
        counted_bytes = 0
        while step.unfinished:
            step = await self._threads.call(partial(self._task.follow, finite(outputs), step, parameters))
            size_bytes = self._held_bytes(step)
            memory.grow(max(size_bytes - counted_bytes, 0))
            counted_bytes, outputs, work.jobs = max(size_bytes, counted_bytes), [], {}
            if step.rows:
                await self._run([step], work)
                outputs = work.jobs[step.graph].results
        return step, outputs

    async def _run(self, encoded: list[Encoded], work: Work) -> None:
        """Fills `work.jobs` with a finished one for each graph that had rows."""
        jobs = work.jobs
        rows: dict[str, list[Tensors]] = {}
        for each in encoded:
            rows.setdefault(each.graph, []).extend(each.rows)
        try:
            for graph in rows:
                jobs[graph] = self._queues[graph].submit(rows[graph])
            for graph in jobs:
                await jobs[graph].wait()
                work.batches += jobs[graph].batches
        except BaseException as error:
            for name, job in jobs.items():
                self._queues[name].abandon(job)
            if not isinstance(error, RowError):
                raise
            owners = [index for index, each in enumerate(encoded) if each.graph == graph for _ in each.rows]
            failure = error.__cause__ or error
            raise at_input(owners[error.index], failure) from failure.__cause__
