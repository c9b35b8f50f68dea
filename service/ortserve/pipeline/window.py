"""Feeds a pipeline any number of inputs in little memory, for `ortserve.load` and `ortserve predict`."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, TypeVar

from ortserve.pipeline.call import Call, Result
from ortserve.pipeline.chain import ChainPipeline
from ortserve.pipeline.memory import unlimited
from ortserve.pipeline.pipeline import Pipeline

MOST_INPUTS = 1024  # in progress at once
_AHEAD_S = 4  # seconds of work in progress: enough to batch texts of similar length, and little to lose if killed
_FEWEST_INPUTS = 32
_FILES_FOR_EACH_STREAM = 16  # a file's encoded size is not known beforehand
_PARTS = 4  # in progress at once, so that encoding one overlaps with running another

Item = TypeVar("Item")


class Window:
    """Keeps just enough inputs in progress to fill the queue, across all its users. Use it from one event loop."""

    def __init__(self, pipeline: Pipeline | ChainPipeline, max_queue_bytes: int) -> None:
        executor = pipeline.executor
        row_bytes = sum(array.nbytes for array in executor.main.test_row.values())
        self._pipeline = pipeline
        self._queue = executor.main_queue
        self._most_bytes = max_queue_bytes // 8  # of inputs that have been read ahead
        self._most_inputs = min(max(max_queue_bytes // 2 // row_bytes, 1), MOST_INPUTS)
        if pipeline.task.takes_files:
            for_streams = max(_FILES_FOR_EACH_STREAM * self._queue.streams, _FEWEST_INPUTS)
            self._most_inputs = min(self._most_inputs, for_streams)
        self._running_inputs = 0
        self._in_order = asyncio.Lock()
        self._part_ended = asyncio.Event()

    async def results(
        self, items: Iterator[Item], call_for: Callable[[list[Item]], Call], size_of: Callable[[Item], int]
    ) -> AsyncGenerator[tuple[list[Item], Result | None], None]:
        """Yields each part of `items` in order, with the result of its call: None if the call has no inputs."""
        ahead: deque[tuple[list[Item], int, asyncio.Task[Result | None]]] = deque()
        items_ahead = 0
        bytes_ahead = 0
        try:
            while True:
                wanted = self._wanted_inputs()
                part, size = self._next_part(items, size_of, wanted)
                if part:
                    ahead.append((part, size, await self._start(call_for(part), len(part), wanted)))
                    items_ahead += len(part)
                    bytes_ahead += size
                while ahead and (
                    ahead[0][2].done() or not part or items_ahead >= wanted or bytes_ahead > self._most_bytes
                ):
                    result = await ahead[0][2]
                    done, size, _ = ahead.popleft()
                    items_ahead -= len(done)
                    bytes_ahead -= size
                    yield done, result
                if not part:
                    return
                await asyncio.sleep(0)
        finally:
            for _, _, task in ahead:
                task.cancel()
            await asyncio.gather(*(task for _, _, task in ahead), return_exceptions=True)

    def _wanted_inputs(self) -> int:
        row_s = self._queue.row_length * self._queue.token_seconds
        return min(max(int(_AHEAD_S / row_s), _FEWEST_INPUTS), self._most_inputs)

    def _next_part(self, items: Iterator[Item], size_of: Callable[[Item], int], wanted: int) -> tuple[list[Item], int]:
        # Only separate calls are encoded in parallel, which matters for files and hooks.
        count = 1 if self._pipeline.task.least_cost else max(wanted // _PARTS, 1)
        part = []
        size = 0
        for item in items:
            part.append(item)
            size += size_of(item)
            if len(part) == count or size > self._most_bytes // _PARTS:
                break
        return part, size

    async def _start(self, call: Call, inputs: int, wanted: int) -> "asyncio.Task[Result | None]":
        def end(task: Any) -> None:
            self._running_inputs -= inputs
            self._part_ended.set()

        async with self._in_order:
            while self._running_inputs and self._running_inputs + inputs > wanted:
                self._part_ended.clear()
                await self._part_ended.wait()
            self._running_inputs += inputs
        task = asyncio.create_task(self._predict(call))
        task.add_done_callback(end)
        return task

    async def _predict(self, call: Call) -> Result | None:
        return await self._pipeline.predict(call, unlimited()) if call.inputs else None
