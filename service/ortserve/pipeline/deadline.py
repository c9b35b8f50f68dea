"""A call's time limit."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ortserve.errors import DeadlineError

Value = TypeVar("Value")


async def within(timeout_ms: float | None, work: Awaitable[Value]) -> Value:
    try:
        async with asyncio.timeout(timeout_ms and timeout_ms / 1000) as limit:
            return await work
    except TimeoutError:
        if timeout_ms and limit.expired():
            raise _too_late(timeout_ms) from None
        raise


class Deadlines:
    """`with deadlines:` applies the server's default timeout to the current task.

    Calls with the same timeout expire in arrival order, so one timer serves them all. docs/performance.md has the gain.
    """

    def __init__(self, timeout_ms: float) -> None:
        self._timeout_ms = timeout_ms
        self._ends = OrderedDict["asyncio.Task[Any]", float]()
        self._has_timer = timeout_ms == math.inf

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._ends[task] = time.monotonic() + self._timeout_ms / 1000
        if not self._has_timer:
            self._expire()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        task = asyncio.current_task()
        assert task
        has_passed = self._ends.pop(task, None) is None
        if has_passed and not task.uncancel() and kind is asyncio.CancelledError:
            raise _too_late(self._timeout_ms) from None

    def renew(self) -> None:
        with self.paused():
            pass

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends the current task's deadline inside the block. Afterwards, the task has the whole timeout again."""
        task = asyncio.current_task()
        assert task
        was_timed = self._ends.pop(task, None)
        try:
            yield
        finally:
            if was_timed:
                self.__enter__()

    def _expire(self) -> None:
        self._has_timer = False
        while self._ends:
            if (left_s := next(iter(self._ends.values())) - time.monotonic()) > 0:
                asyncio.get_running_loop().call_later(left_s, self._expire)
                self._has_timer = True
                return
            self._ends.popitem(last=False)[0].cancel()


def _too_late(timeout_ms: float) -> DeadlineError:
    return DeadlineError(f"no answer within timeout_ms ({timeout_ms:g})")
