"""Keeps the model's queue full from a stream of rows, and gives their answers back in order."""

import asyncio
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ortserve.config.server import Settings
from ortserve.errors import DeviceFailedError, NotReadyError, RequestError, first_line
from ortserve.in_process import inputs_that_fit
from ortserve.serving.calls import Call
from ortserve.serving.deployment import Deployment
from ortserve.serving.memory import MemoryBudget, Reservation
from ortserve.tables import Row

_AHEAD_S = 4  # of work in progress: enough to batch texts of like length, and little to lose to a kill
_FEWEST_AHEAD = 32
_FILES_FOR_EACH_STREAM = 16  # a file's encoded size is not known beforehand
_PARTS_AHEAD = 4  # so that encoding one part overlaps with running another


@dataclass(slots=True)
class Answer:
    row: Row
    value: Any = None  # the input, until it has run
    prediction: Any = None
    error: str | None = None
    truncated: bool = False


class Job:
    def __init__(self, deployment: Deployment, parameters: Mapping[str, Sequence[str]], limits: Settings) -> None:
        self._deployment, self._parameters = deployment, parameters
        self._queue = next(iter(deployment.queues.values()))
        self._most_rows, self._most_bytes = inputs_that_fit(deployment, limits), limits.max_queue_bytes // 8
        # Only separate calls are encoded in parallel, which counts for files and hooks.
        self._one_by_one = deployment.task.may_block
        if deployment.task.takes_files:
            self._most_rows = min(self._most_rows, max(_FILES_FOR_EACH_STREAM * self._queue.streams, _FEWEST_AHEAD))

    async def answers(self, rows: Iterator[Row], value_of: Callable[[Row], Any]) -> AsyncGenerator[list[Answer], None]:
        running: deque[tuple[list[Answer], int, asyncio.Task[None]]] = deque()
        rows_ahead = bytes_ahead = 0
        try:
            while True:
                wanted = min(max(int(_AHEAD_S / self._queue.row_seconds), _FEWEST_AHEAD), self._most_rows)
                part, size = self._next_part(rows, value_of, 1 if self._one_by_one else max(wanted // _PARTS_AHEAD, 1))
                if part:
                    running.append((part, size, asyncio.create_task(self._answer(part))))
                    rows_ahead, bytes_ahead = rows_ahead + len(part), bytes_ahead + size
                    await asyncio.sleep(0)
                while running and (
                    running[0][2].done() or not part or rows_ahead >= wanted or bytes_ahead > self._most_bytes
                ):
                    await running[0][2]
                    done, size, _ = running.popleft()
                    rows_ahead, bytes_ahead = rows_ahead - len(done), bytes_ahead - size
                    yield done
                if not part:
                    return
        finally:
            for _, _, task in running:
                task.cancel()
            await asyncio.gather(*(task for _, _, task in running), return_exceptions=True)

    def _next_part(self, rows: Iterator[Row], value_of: Callable[[Row], Any], count: int) -> tuple[list[Answer], int]:
        part: list[Answer] = []
        size = 0
        while len(part) < count and size <= self._most_bytes // _PARTS_AHEAD and (row := next(rows, None)):
            part.append(answer := Answer(row, error=row.problem and f"it {row.problem}"))
            try:
                answer.value = None if row.problem else value_of(row)
            except RequestError as error:
                answer.error = str(error)
            values = answer.value.values() if isinstance(answer.value, dict) else [answer.value]
            size += row.size + sum(len(each) for each in values if isinstance(each, bytes))
        return part, size

    async def _answer(self, part: list[Answer]) -> None:
        """A part that fails is halved, until the rows at fault stand alone."""
        if not (part := [each for each in part if each.error is None]):
            return
        call = Call([each.value for each in part], text_parameters=self._parameters)
        try:
            result = await self._deployment.pipeline.predict(call, Reservation(MemoryBudget(sys.maxsize)))
        except (DeviceFailedError, NotReadyError):
            raise
        except Exception as error:
            if len(part) == 1:
                part[0].error = str(error.args[0]) if isinstance(error, RequestError) else first_line(error)
                return
        else:
            for answer, prediction in zip(part, result.predictions, strict=True):
                answer.prediction, answer.value = prediction, None
            for index in result.truncated:
                part[index].truncated = True
            return
        await asyncio.gather(self._answer(part[: len(part) // 2]), self._answer(part[len(part) // 2 :]))
