"""Admit, encode, run, decode: the path of every call, whether from a request, a file, a program or a shadow.

A call's asyncio task takes it through the stages, and each stage does whatever has not been done yet. To save trips to
the event loop, a thread that ends one stage of a small call begins the next: the encoder queues its rows, and a stream
decodes them.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ortserve.batching.batcher import Job, resolve_from_any_thread
from ortserve.config.server import Settings
from ortserve.errors import RequestError, TextTooLongError, UnknownFormatError, UnsupportedBodyError
from ortserve.executor.executor import Executor
from ortserve.executor.queue import Queue
from ortserve.pipeline.admission import Admission, WorkTotals
from ortserve.pipeline.call import Call, Result, VersionId
from ortserve.pipeline.codec import finite, prediction_bytes, read_parameters, split_inputs
from ortserve.pipeline.deadline import Deadlines, within
from ortserve.pipeline.encoders import Encoders
from ortserve.pipeline.leases import Leases
from ortserve.pipeline.memory import Reservation
from ortserve.pipeline.rounds import EncodedCalls, EncodingRounds
from ortserve.pipeline.work import Work
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Cost, Encoded, Task
from ortserve.tasks.common.values import CutShort, TextParameters

_INLINE_BYTES = 2**20  # of a call's rows and outputs. Decoding more inline would hold up the stream


class Pipeline:
    """Use it from one event loop."""

    def __init__(
        self,
        identity: VersionId,
        task: Task[Any],
        executor: Executor,
        settings: Settings,
        observe_encoding: Callable[[float], None],
        totals: WorkTotals | None = None,
    ) -> None:
        """`totals` are for a pipeline in a worker process."""
        self.task = task
        self.executor = executor
        self.leases = Leases()
        self.admission = Admission(settings, executor, task.usual_queue_seconds, totals)
        self._identity = identity
        self._queues = executor.queues
        self._main_queue = executor.main_queue
        self._settings = settings
        self._observe_encoding = observe_encoding
        self._encoders = Encoders(task.interface.hooks, processes=len(totals[0].parts) if totals else 1)
        self._rounds = EncodingRounds(task, self._take_round, self._after_encoding)
        self._deadlines = Deadlines(settings.timeout_ms)
        self._default_parameters = task.parameters()
        self._loop_thread = 0

    @property
    def fault(self) -> str | None:
        stuck_s = self._settings.stuck_seconds
        return self.executor.fault(stuck_s) or self._encoders.fault(stuck_s)

    @property
    def token_seconds(self) -> float:
        return self._main_queue.token_seconds

    async def predict(self, call: Call, memory: Reservation) -> Result:
        """If it is cancelled, the rows that have not started are neither encoded nor run."""
        task = self.task
        if call.has_files and not task.takes_files:
            raise UnsupportedBodyError(
                f'the model {self._identity.model!r} takes JSON, not files; send a body such as {{"inputs": ...}}'
            )
        has_parameters = call.parameters or call.text_parameters
        parameters = read_parameters(task, call) if has_parameters else self._default_parameters
        values = split_inputs(task, call.inputs, self._settings.max_inputs)
        cost = task.least_cost or task.cost(values, parameters)
        work = Work(
            call, values, parameters, memory, cost, time.monotonic(), asyncio.get_running_loop().create_future()
        )
        self._loop_thread = threading.get_ident()
        if not call.give_way:
            tokens = task.expected_tokens(values, parameters) or math.ceil(len(values) * self._main_queue.row_length)
            self.admission.admit(work, tokens)
        try:
            if call.give_way or call.is_admitted:
                with self.leases:
                    return await self._answer(work)
            with self.leases, self._deadlines:
                return await (within(call.timeout_ms, self._answer(work)) if call.timeout_ms else self._answer(work))
        except UnknownFormatError as error:
            if isinstance(call.inputs, bytes):  # the file is the whole body
                raise UnsupportedBodyError(error.args[0]) from None
            raise
        finally:
            if work.running:  # the call was cancelled
                work.running[0].abandon(work.running[1])
            self.admission.release(work)

    def close(self, timeout_s: float | None = None) -> bool:
        """May be called from any thread. Returns whether its threads, and its executor's, ended in time."""
        self._rounds.close()
        ended = [self._encoders.close(timeout_s), self.executor.close(timeout_s)]
        return all(ended)

    async def _answer(self, work: Work) -> Result:
        held_before = work.memory.size_bytes
        if work.cost is Cost.INLINE:
            if self.task.encodes_together:
                self._rounds.add(work)
            else:
                self._encode_here(work)
            await work.woken
            work.running = None
        if work.errors or len(work.predictions) < len(work.values):
            await self._encode(work)
            await self._run_first_steps(work)
            await self._decode(work)
        first_run = min(work.first_run, work.last_run) or work.submitted
        timings = work.submitted - work.started, first_run - work.submitted, max(work.last_run - first_run, 0)
        return Result(
            self._identity,
            self.task.signature,
            work.predictions,
            work.truncated,
            work.tokens,
            work.memory.size_bytes - held_before,
            timings,
            work.started,
            work.batches,
            work.errors,
        )

    # Encode

    def _encode_here(self, work: Work) -> None:
        while self._encode_next(work):
            pass
        work.encoding_s = time.monotonic() - work.started
        if queue := self._queue_if_small(work):
            queue.start()
        self._after_encoding([work])

    def _take_round(self, calls: EncodedCalls) -> None:
        """From any thread."""
        for work, steps in calls:
            for step in steps:
                self._add_step(work, step)
            self._queue_if_small(work)
        for queue in self._queues.values():
            queue.wake()

    def _queue_if_small(self, work: Work) -> Queue | None:
        """Queues a small call's rows, and returns the queue.

        Returns None if the call must wait for its turn, or if it needs no queue or several.
        """
        if work.cost is not Cost.INLINE or work.errors or work.is_large or work.call.give_way:
            return None
        if len(graphs := {step.graph for step in work.steps if step and step.rows}) != 1:
            return None
        queue = self._queues[graphs.pop()]
        work.submitted = time.monotonic()
        self._submit(work, queue, *work.rows_of(range(len(work.steps))), decodes=True)
        return queue

    def _after_encoding(self, works: Sequence[Work]) -> None:
        self.admission.note_round(works)
        for work in works:
            if work.submitted:
                self._observe_encoding(work.encoding_s)
            elif not work.woken.done():
                work.woken.set_result(None)
            if work.running and work.woken.cancelled():  # cancelled while a round was encoding it
                work.running[0].abandon(work.running[1])

    async def _encode(self, work: Work) -> None:
        while (before := len(work.steps)) < len(work.values) and not work.has_failed:
            turn_s = await self._encoders.take_turn(self._encode_next, work)
            work.encoding_s += turn_s
            self.admission.note_encoded(work, len(work.steps) - before, turn_s)
        work.raise_if_failed()
        if not work.submitted:
            self._observe_encoding(work.encoding_s)
            work.submitted = time.monotonic()

    def _encode_next(self, work: Work) -> bool:
        """Returns whether there is more to encode."""
        task = self.task
        index = len(work.steps)
        value = work.values[index]
        try:
            if task.least_cost and work.cost is Cost.LIGHT and task.cost([value], work.parameters) is Cost.HEAVY:
                work.cost = Cost.HEAVY
                return True
            step = task.encode(value, work.parameters)
        except BaseException as error:
            work.fail(index, error)
            work.steps.append(None)
        else:
            self._add_step(work, step)
        return index + 1 < len(work.values) and not work.has_failed

    def _add_step(self, work: Work, step: Encoded) -> None:
        index = len(work.steps)
        if step.truncated and isinstance(work.parameters, TextParameters) and not work.parameters.truncate:
            problem = "the text has more tokens than the model reads, and truncate is false; shorten or split it"
            work.fail(index, TextTooLongError(problem))
            work.steps.append(None)
            return
        work.steps.append(step if self._hold(work, index, step) else None)
        work.is_long |= step.progress is not None
        if step.truncated:
            work.truncated.append(index)
        if work.held_bytes > _INLINE_BYTES:
            work.cost = max(work.cost, Cost.LIGHT)

    def _hold(self, work: Work, index: int, step: Encoded, freed_bytes: int = 0) -> int:
        """Reserves the memory for a step's rows and outputs. Returns how much that is, or 0 if it may not run."""
        try:
            size_bytes = sum(map(self._queues[step.graph].sizes.held_bytes, step.rows)) or 1
        except Exception as error:
            work.fail(index, error)
            return 0
        try:
            work.memory.grow(max(size_bytes - freed_bytes, 0))
        except RequestError as error:  # the request is at fault, so the error names no input
            work.errors[index] = error
            return 0
        work.held_bytes += size_bytes
        return size_bytes

    # Run

    async def _run_first_steps(self, work: Work) -> None:
        by_graph: dict[str, list[int]] = {}
        for index in range(len(work.predictions) + bool(work.next_step), len(work.steps)):
            if (step := work.steps[index]) and index not in work.outputs and index not in work.errors:
                by_graph.setdefault(step.graph, []).append(index)
        for graph, indices in by_graph.items():
            await self._run(work, self._queues[graph], indices)

    async def _run(self, work: Work, queue: Queue, indices: Sequence[int]) -> None:
        """Runs the latest step of each of these inputs, and notes its outputs or its error."""
        rows, owners = work.rows_of(indices)
        if work.call.give_way:
            for row, owner in zip(rows, owners, strict=True):
                if owner not in work.errors:
                    await work.call.give_way()
                    await self._run_rows(work, queue, [row], [owner], decodes=False)
        elif rows:
            if len(rows) > 1 and not (work.is_long and len(indices) == 1):
                await self.admission.wait_for_turn(work, queue, len(rows), queue.sizes.tokens(rows))
            is_whole = work.cost is Cost.INLINE and len(indices) == len(work.values)
            if work.is_long and len(indices) == 1:
                have_run = await self._run_long_step(work, queue, rows, owners)
            else:
                have_run = await self._run_rows(work, queue, rows, owners, decodes=is_whole)
            if not have_run:
                work.raise_if_failed()
                # A row that fails ends its whole job, so the others go on in two halves.
                others = [index for index in indices if index not in work.errors]
                for half in (others[: len(others) // 2], others[len(others) // 2 :]):
                    await self._run(work, queue, half)
        work.raise_if_failed()

    async def _run_long_step(self, work: Work, queue: Queue, rows: list[Tensors], owners: list[int]) -> bool:
        """Each step has the server's whole time limit, so a recording's deadline follows its length."""
        self.admission.note_long_step(work, queue, rows)
        lanes = self.admission.lanes_for_long_steps[work.call.caller]
        with self._deadlines.paused():
            await lanes.acquire()
        try:
            return await self._run_rows(work, queue, rows, owners, decodes=False)
        finally:
            lanes.release()

    async def _run_rows(self, work: Work, queue: Queue, rows: list[Tensors], owners: list[int], decodes: bool) -> bool:
        """Queues the rows and waits for them. Returns whether they all ran."""
        work.woken = asyncio.get_running_loop().create_future()
        self._submit(work, queue, rows, owners, decodes)
        queue.start()
        self.admission.note_queued(work)
        await work.woken
        assert work.running
        _, job = work.running
        work.running = None
        return not job.error

    def _submit(self, work: Work, queue: Queue, rows: list[Tensors], owners: list[int], decodes: bool) -> None:
        """From any thread."""
        on_end = partial(self._take_outputs, work, work.woken, queue, owners, decodes)
        work.running = queue, queue.submit(rows, on_end, work.call.give_way is not None, work.call.caller)

    def _take_outputs(
        self, work: Work, woken: "asyncio.Future[None]", queue: Queue, owners: list[int], decodes: bool, job: Job
    ) -> None:
        """Records a job's outputs or its error, and wakes the call. Runs on the thread that ends the job."""
        if woken.done():
            return
        try:
            if job.error:
                queue.abandon(job)
                work.fail(owners[job.error.index], job.error.__cause__ or job.error)
                return
            work.first_run = min(work.first_run, job.started)
            work.last_run = time.monotonic()
            work.tokens += job.tokens
            work.batches += job.batches
            for owner, outputs in zip(owners, job.results, strict=True):
                work.outputs.setdefault(owner, []).append(outputs)
            while decodes and self._decode_next(work):
                pass
        finally:
            resolve_from_any_thread(self._loop_thread, woken)

    # Decode

    async def _decode(self, work: Work) -> None:
        """An input that runs in steps is finished before the next one, so that one step is held at a time."""
        counted_bytes = 0
        while (index := len(work.predictions)) < len(work.values):
            if not (step := work.next_step):
                turn_s = await self._encoders.take_turn(self._decode_next, work)
                decoded = len(work.predictions) - index
                self.admission.note_decoded(work, decoded, turn_s / self._encoders.threads[work.cost])
                work.raise_if_failed()
                continue
            work.steps[index] = step
            work.next_step = None
            if step.progress:
                work.is_long = True
                self._deadlines.renew()
                if work.call.on_progress:
                    work.call.on_progress(step.progress)
            if size_bytes := self._hold(work, index, step, freed_bytes=counted_bytes):
                counted_bytes = max(size_bytes, counted_bytes)
                await self._run(work, self._queues[step.graph], [index])
            work.raise_if_failed()

    def _decode_next(self, work: Work) -> bool:
        """Returns whether there is more to decode before any rows have to run."""
        index = len(work.predictions)
        step = work.steps[index]
        answer = None
        if step and index not in work.errors:
            try:
                answer = self.task.decode(finite(work.outputs.pop(index, [])), step, work.parameters)
            except BaseException as error:
                work.fail(index, error)
        if type(answer) is Encoded:
            work.next_step = answer
            return False
        if type(answer) is CutShort:
            answer = answer.prediction
            work.truncated = sorted({*work.truncated, index})
        if work.cost is not Cost.INLINE:
            work.memory.grow(prediction_bytes(answer))
        work.predictions.append(answer)
        return index + 1 < len(work.values) and not work.has_failed
