"""A call's time limit."""

import asyncio
import math

from ortserve.errors import DeadlineError


class Deadline:
    """Like `asyncio.timeout`, at half the cost. It raises `DeadlineError`, and only when its own time has run out."""

    __slots__ = ("_passed", "_task", "_timeout_ms", "_timer")

    def __init__(self, timeout_ms: float) -> None:
        self._timeout_ms, self._passed = timeout_ms, False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._timer = self._timeout_ms < math.inf and task.get_loop().call_later(self._timeout_ms / 1000, self._pass)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if self._timer:
            self._timer.cancel()
        if self._passed and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise DeadlineError(f"no answer within timeout_ms ({self._timeout_ms:g})") from None

    def _pass(self) -> None:
        self._passed = True
        self._task.cancel()
