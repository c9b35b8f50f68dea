"""Encodes the small calls that arrive together in one go, which a tokenizer does much faster than one by one."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from typing import Any

from ortserve.pipeline.work import Work
from ortserve.tasks.common.base import Encoded, Task

_FEW_CALLS = 3  # up to this many calls, encoding on the event loop costs less than handing them to a thread
_MOST_CALLS = 256  # in a round, so that the model has rows to run while a long backlog is encoded

EncodedCalls = Sequence[tuple[Work, list[Encoded]]]  # a call with a bad input gets no steps


class EncodingRounds:
    """Use it from one event loop."""

    def __init__(
        self, task: Task[Any], take: Callable[[EncodedCalls], None], on_taken: Callable[[Sequence[Work]], None]
    ) -> None:
        """`take` runs on the thread that encoded a round, and must not raise. `on_taken` follows on the event loop."""
        self._task = task
        self._take = take
        self._on_taken = on_taken
        self._thread = ThreadPoolExecutor(1, "encode-together")  # not shared, so no large call can delay a round
        self._waiting: list[Work] = []
        self._is_busy = False

    def add(self, work: Work) -> None:
        self._waiting.append(work)
        if not self._is_busy:
            self._is_busy = True
            asyncio.get_running_loop().call_soon(self._start)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _start(self) -> None:
        works = self._waiting[:_MOST_CALLS]
        del self._waiting[:_MOST_CALLS]
        if len(works) <= _FEW_CALLS:
            self._encode(works)
            self._end(works)
        else:
            encoding = asyncio.get_running_loop().run_in_executor(self._thread, self._encode, works)
            encoding.add_done_callback(lambda _: self._end(works))

    def _end(self, works: list[Work]) -> None:
        self._on_taken(works)
        self._is_busy = bool(self._waiting)
        if self._is_busy:
            asyncio.get_running_loop().call_soon(self._start)

    def _encode(self, works: list[Work]) -> None:
        alike = groupby([work for work in works if not work.woken.done()], lambda work: work.parameters)
        self._take([call for _, group in alike for call in self._encode_alike(list(group))])

    def _encode_alike(self, works: list[Work]) -> EncodedCalls:
        """Encodes calls that have the same parameters. A group that fails is bisected to isolate the bad call."""
        started = time.monotonic()
        values = [value for work in works for value in work.values]
        try:
            steps = iter(self._task.encode_together(values, works[0].parameters))
        except BaseException:  # includes a tokenizer's panic. The bad call is later encoded again, input by input
            if middle := len(works) // 2:
                return [*self._encode_alike(works[:middle]), *self._encode_alike(works[middle:])]
            return [(works[0], [])]
        input_s = (time.monotonic() - started) / len(values)
        for work in works:
            work.encoding_s = input_s * len(work.values)
        return [(work, list(islice(steps, len(work.values)))) for work in works]
