"""Encodes the small requests that arrive together in one go, which costs a fraction of encoding each."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple

from ortserve.tasks.common.base import Encoded, Parameters, Task

_FEW_REQUESTS = 3  # up to here, handing them to a thread costs more than encoding them on the event loop
_MOST_REQUESTS = 256  # at once, so that the model has rows to run while a long backlog is encoded

Outcome = tuple[list[Encoded], float] | None


class _Request(NamedTuple):
    values: Sequence[Any]
    parameters: Parameters
    outcome: "asyncio.Future[Outcome]"


class Gathering:
    """Use it from one event loop. Its thread is its own, so that no large request is ahead of these."""

    def __init__(self, task: Task[Any]) -> None:
        self._task, self._waiting, self._is_busy = task, list[_Request](), False
        self._thread = ThreadPoolExecutor(1, "encode-small")

    def encode(self, values: Sequence[Any], parameters: Parameters) -> "asyncio.Future[Outcome]":
        """The encoded inputs and their share of the time. None says to encode them singly, to find any fault."""
        loop = asyncio.get_running_loop()
        self._waiting.append(_Request(values, parameters, outcome := loop.create_future()))
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._start)
        return outcome

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _start(self) -> None:
        requests = [each for each in self._waiting[:_MOST_REQUESTS] if not each.outcome.done()]
        del self._waiting[:_MOST_REQUESTS]
        if len(requests) <= _FEW_REQUESTS:
            self._finish(requests, self._outcomes(requests))
        else:
            loop = asyncio.get_running_loop()
            self._thread.submit(lambda: loop.call_soon_threadsafe(self._finish, requests, self._outcomes(requests)))

    def _outcomes(self, requests: list[_Request]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for parameters, group in groupby(requests, lambda each: each.parameters):
            alike, started, encoded = list(group), time.monotonic(), None
            values = [value for each in alike for value in each.values]
            with suppress(BaseException):  # a panic in the tokenizer is no Exception
                encoded = iter(self._task.encode_together(values, parameters))
            input_s = (time.monotonic() - started) / len(values)
            for each in alike:
                count = len(each.values)
                outcomes.append(None if encoded is None else (list(islice(encoded, count)), count * input_s))
        return outcomes

    def _finish(self, requests: list[_Request], outcomes: list[Outcome]) -> None:
        for request, outcome in zip(requests, outcomes, strict=True):
            if not request.outcome.done():
                request.outcome.set_result(outcome)
        self._is_busy = bool(self._waiting)
        if self._is_busy:
            asyncio.get_running_loop().call_soon(self._start)
