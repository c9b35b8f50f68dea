"""Runs answered requests again on another version, and compares the answers.

They take that version's ordinary pipeline and queue, one row at a time, and only while the server has room.
"""

import asyncio
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, Protocol

from ortserve.errors import InvalidInputError
from ortserve.loading.version import Version
from ortserve.models.comparison import Comparison
from ortserve.models.spare_capacity import SpareCapacity
from ortserve.pipeline.call import Call
from ortserve.pipeline.memory import unlimited
from ortserve.tasks.common.agreement import DIFFERENT

log = logging.getLogger(__name__)

MOST_WAITING_BYTES = 2**25  # apart from max_queue_bytes, so that a shadow never causes a refusal
_LONGEST_WAIT_S = 30
_LOOK_EVERY_S = 0.05  # for spare capacity

_numbers = count()


class Sample(NamedTuple):
    """An answered request."""

    call: Call
    predictions: list[Any]
    seconds: float
    size_bytes: int
    original_inputs: bytes | None  # pickled, for a model whose hooks may have changed those in the call


class SampleSink(Protocol):
    """What a request needs of a shadow, which may be in another process."""

    number: int
    share: float
    follows: Collection[str]  # the versions whose requests it gets
    has_room: bool

    def add(self, sample: Sample) -> None:
        """Never waits and never fails."""

    def note_skipped(self, requests: int) -> None: ...


class Shadow:
    """It runs from its creation until `stop`. Use it from the event loop."""

    def __init__(
        self,
        version: Version,
        against: Sequence[Version],
        share: float,
        comparison: Comparison,
        spare: SpareCapacity,
        on_compared: Callable[[], object] = lambda: None,
    ) -> None:
        self.number = next(_numbers)
        self.share = share
        self.follows: Collection[str] = frozenset(each.id.version for each in against)
        self.has_room = True  # once it is full, it takes no more until half is done, so workers need few updates
        self.comparison = comparison
        self._version = version
        self._spare = spare
        self._on_compared = on_compared
        self._waiting = deque[tuple[float, Sample]]()
        self._waiting_bytes = 0
        self._arrived = asyncio.Event()
        self._busy_since = 0.0
        self._busy_s = 0.0
        self._is_first_row = True
        self._task = asyncio.create_task(self._work())

    def add(self, sample: Sample) -> None:
        self._waiting.append((time.monotonic(), sample))
        self._waiting_bytes += sample.size_bytes
        self.has_room = self._waiting_bytes < MOST_WAITING_BYTES
        self._arrived.set()

    def note_skipped(self, requests: int) -> None:
        self.comparison.note_skipped(requests)

    def stop(self) -> None:
        self._task.cancel()
        self._waiting.clear()

    async def _work(self) -> None:
        while await self._arrived.wait():
            await self._wait_for_capacity()
            if self._waiting:
                await self._compare(self._take())
                self._on_compared()
            else:
                self._arrived.clear()

    def _take(self) -> Sample:
        _, sample = self._waiting.popleft()
        self._waiting_bytes -= sample.size_bytes
        self.has_room |= self._waiting_bytes <= MOST_WAITING_BYTES // 2
        return sample

    async def _wait_for_capacity(self) -> None:
        await asyncio.sleep(0)  # even samples that fail at once must not keep the event loop to themselves
        while True:
            while self._waiting and time.monotonic() - self._waiting[0][0] > _LONGEST_WAIT_S:
                self._take()
                self.note_skipped(1)
            if self._spare.is_available():
                break
            await asyncio.sleep(_LOOK_EVERY_S)
        self._busy_since = time.monotonic()

    async def _compare(self, sample: Sample) -> None:
        task = self._version.task
        self._busy_s = 0
        try:
            values = task.split(pickle.loads(sample.original_inputs) if sample.original_inputs else sample.call.inputs)
            if len(values) != len(sample.predictions):
                raise InvalidInputError("this version takes another kind of input")
        except Exception as error:
            for _ in sample.predictions:
                self.comparison.note_error(error)
            return
        for index, (value, served) in enumerate(zip(values, sample.predictions, strict=True)):
            if index:
                await self._wait_for_capacity()
            self._is_first_row = True
            call = replace(sample.call, inputs=[value], give_way=self._give_way)
            try:
                (prediction,) = (await self._version.pipeline.predict(call, unlimited())).predictions
            except Exception as error:
                log.debug("%s: version %s failed as a shadow", *self._version.id, exc_info=error)
                self.comparison.note_error(error)
            else:
                self.comparison.note_answer(self._similarity(prediction, served))
            self._note_use()
        self.comparison.note_request(self._busy_s, sample.seconds)

    def _similarity(self, prediction: Any, served: Any) -> float:
        with suppress(Exception):  # the two have different forms
            return self._version.task.similarity(prediction, served)
        return DIFFERENT

    async def _give_way(self) -> None:
        """Between the rows of a long input."""
        if not self._is_first_row:
            self._note_use()
            await self._wait_for_capacity()
        self._is_first_row = False

    def _note_use(self) -> None:
        seconds = time.monotonic() - self._busy_since
        self._spare.note_use(seconds)
        self._busy_s += seconds
