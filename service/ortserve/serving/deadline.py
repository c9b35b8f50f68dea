"""A call's time limit."""

import asyncio
import math
import time
from collections import OrderedDict

from ortserve.errors import DeadlineError


class Deadlines:
    """For calls that all get the same time. Theirs pass in the order in which they began, so one timer serves all."""

    def __init__(self, timeout_ms: float) -> None:
        self.timeout_ms, self.running = timeout_ms, OrderedDict["Deadline", float]()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, deadline: "Deadline") -> None:
        self.running[deadline] = time.monotonic() + self.timeout_ms / 1000
        if not self._timer and self.timeout_ms < math.inf:
            self._timer = asyncio.get_running_loop().call_later(self.timeout_ms / 1000, self._expire)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _expire(self) -> None:
        self._timer = None
        while self.running:
            if (left_s := next(iter(self.running.values())) - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left_s, self._expire)
                return
            self.running.popitem(last=False)[0].task.cancel()


class Deadline:
    """Like `asyncio.timeout`, but cheaper. It raises `DeadlineError`, and only when its own time has run out."""

    __slots__ = ("_deadlines", "_is_alone", "task")

    def __init__(self, timeout_ms: float, usual: Deadlines | None = None) -> None:
        """It joins the `usual` ones unless `timeout_ms` is shorter than theirs."""
        self._deadlines = usual if usual and usual.timeout_ms <= timeout_ms else Deadlines(timeout_ms)
        self._is_alone = self._deadlines is not usual

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self.task = task
        self._deadlines.add(self)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if self._is_alone:
            self._deadlines.close()
        has_passed = self._deadlines.running.pop(self, None) is None
        if has_passed and not self.task.uncancel() and kind is asyncio.CancelledError:
            raise DeadlineError(f"no answer within timeout_ms ({self._deadlines.timeout_ms:g})") from None
