"""The threads that encode and decode for one deployment."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from ortserve.runtime.cpu import usable_cores
from ortserve.tasks.common.large_work import LargeWorkError, reserve_for_small_work

_TURN_S = 0.02  # a request then goes to the back of the line
_HOOK_THREADS = 32  # hooks may wait for other services, or hang


Value = TypeVar("Value")


async def in_thread(pool: ThreadPoolExecutor | None, function: Callable[..., Value], *arguments: Any) -> Value:
    """Unlike `run_in_executor`, it lets go of the arguments when it is cancelled, and not when their turn comes."""
    work = [partial(function, *arguments)]
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, lambda: work.pop()())
    finally:
        work.clear()


class EncodingThreads:
    """Large inputs have threads of their own, since even one of them can take a second."""

    def __init__(self, has_hooks: bool, processes: int = 1) -> None:
        """`processes` says how many divide the cores between them."""
        cores = math.ceil(usable_cores() / processes)
        self._pools = {
            False: ThreadPoolExecutor(max(cores, _HOOK_THREADS), "encode")
            if has_hooks
            else ThreadPoolExecutor(cores, "encode", reserve_for_small_work),
            True: ThreadPoolExecutor(_HOOK_THREADS if has_hooks else max(cores // 2, 1), "encode-large"),
        }
        self._busy_since: dict[int, float] = {}  # by thread

    async def map(self, function: Callable[[int], Any], count: int, large: bool, results: list[Any]) -> float:
        """Appends `function(index)` to `results` for each index. Returns the seconds that this took in threads."""
        seconds = 0.0
        while len(results) < count:
            try:
                seconds += await in_thread(self._pools[large], self._turn, function, count, results)
            except LargeWorkError:
                large = True
        return seconds

    async def call(self, function: Callable[[], Value]) -> Value:
        results: list[Value] = []
        await self.map(lambda _: function(), 1, False, results)
        return results[0]

    def fault(self, stuck_s: float) -> str | None:
        if time.monotonic() - min(self._busy_since.copy().values(), default=math.inf) > stuck_s:
            return f"encoding or decoding one input has taken longer than stuck_seconds ({stuck_s:g})"
        return None

    def close(self, timeout_s: float | None) -> bool:
        """Returns whether the threads ended in time."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        give_up = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while self._busy_since and time.monotonic() < give_up:
            time.sleep(0.01)
        return not self._busy_since

    def _turn(self, function: Callable[[int], Any], count: int, results: list[Any]) -> float:
        started = self._busy_since[threading.get_ident()] = time.monotonic()
        try:
            while len(results) < count and time.monotonic() - started < _TURN_S:
                results.append(function(len(results)))
        finally:
            del self._busy_since[threading.get_ident()]
        return time.monotonic() - started
