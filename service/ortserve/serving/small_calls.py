"""A short cut for the small calls that arrive together, which keeps nearly all of their work off the event loop.

A thread encodes and queues them in one go, and each is decoded where its last row finishes. The short cut reports no
errors: a call that meets any trouble takes the pipeline's ordinary path, which does.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any

from ortserve.batching.batcher import Job, resolve_from_any_thread
from ortserve.serving.admission import Admission
from ortserve.serving.codec import finite
from ortserve.serving.graph_queue import Queue
from ortserve.serving.memory import Reservation
from ortserve.tasks.common.base import Encoded, Parameters, Task

_FEW_CALLS = 3  # up to here, handing them to a thread costs more than encoding them on the event loop
_MOST_CALLS = 256  # at once, so that the model has rows to run while a long backlog is encoded


@dataclass(slots=True)
class SmallCall:
    values: Sequence[Any]
    parameters: Parameters
    memory: Reservation
    ended: "asyncio.Future[None]"
    job: Job | None = None
    encoded: Sequence[Encoded] = ()
    predictions: list[Any] | None = None  # stays None after any trouble
    encoding_s: float = 0  # its share
    submitted: float = 0
    finished: float = 0


class SmallCalls:
    """For a task that `encodes_together`. Use it from one event loop."""

    def __init__(
        self, task: Task[Any], queue: Queue, admission: Admission, observe_encoding: Callable[[float], None]
    ) -> None:
        self._task, self._queue, self._admission, self._observe_encoding = task, queue, admission, observe_encoding
        self._waiting, self._is_busy = list[SmallCall](), False
        self._thread = ThreadPoolExecutor(1, "encode-small")  # its own, so that no large request is ahead of these

    def begin(self, values: Sequence[Any], parameters: Parameters, memory: Reservation) -> SmallCall:
        """Await its `ended`, and then call `drop` unless it has predictions."""
        loop = asyncio.get_running_loop()
        self._waiting.append(call := SmallCall(values, parameters, memory, loop.create_future()))
        self._admission.unencoded_inputs += len(values)
        if not self._is_busy:
            self._is_busy, self._loop, self._loop_thread = True, loop, threading.get_ident()
            loop.call_soon(self._start_round)
        return call

    def drop(self, call: SmallCall) -> None:
        if call.job:
            self._queue.abandon(call.job)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _start_round(self) -> None:
        calls = self._waiting[:_MOST_CALLS]
        del self._waiting[:_MOST_CALLS]
        if len(calls) <= _FEW_CALLS:
            self._submit(calls)
            self._end_round(calls)
        else:
            submitting = self._thread.submit(self._submit, calls)
            submitting.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._end_round, calls))

    def _submit(self, calls: list[SmallCall]) -> None:
        for parameters, group in groupby(calls, lambda call: call.parameters):
            with suppress(BaseException):  # a panic in the tokenizer is no Exception
                self._encode([call for call in group if not call.ended.done()], parameters)
        now = time.monotonic()
        for call in calls:
            with suppress(Exception):
                if rows := [row for each in call.encoded for row in each.rows]:
                    call.memory.grow(sum(map(self._queue.sizes.held_bytes, rows)))
                    call.submitted = now
                    call.job = self._queue.add(rows, partial(self._decode, call))
        self._queue.wake()

    def _encode(self, calls: list[SmallCall], parameters: Parameters) -> None:
        started, values = time.monotonic(), [value for call in calls for value in call.values]
        encoded = iter(self._task.encode_together(values, parameters))
        input_s = (time.monotonic() - started) / len(values)
        for call in calls:
            call.encoded, call.encoding_s = list(islice(encoded, len(call.values))), input_s * len(call.values)

    def _end_round(self, calls: list[SmallCall]) -> None:
        inputs, seconds = 0, 0.0
        for call in calls:
            inputs, seconds = inputs + len(call.values), seconds + call.encoding_s
            if call.ended.cancelled():
                self.drop(call)
            elif call.job:
                self._observe_encoding(call.encoding_s)
            else:
                call.ended.set_result(None)
        self._admission.unencoded_inputs -= inputs
        self._admission.note_encoding(seconds, inputs)
        self._admission.note_change(is_large=False)
        self._is_busy = bool(self._waiting)
        if self._is_busy:
            self._loop.call_soon(self._start_round)

    def _decode(self, call: SmallCall, job: Job) -> None:
        call.job, call.finished, outputs = job, time.monotonic(), iter(job.results)
        with suppress(Exception):
            if not (job.error or call.ended.done()):
                call.predictions = [
                    self._task.decode(finite(list(islice(outputs, len(each.rows)))), each, call.parameters)
                    for each in call.encoded
                ]
        resolve_from_any_thread(self._loop_thread, call.ended)
