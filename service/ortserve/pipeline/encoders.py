"""Where one version's inputs are encoded and decoded: on the event loop, or on threads of its own."""

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

from ortserve.pipeline.threads import in_thread
from ortserve.pipeline.work import Work
from ortserve.runtime.cpu import usable_cores
from ortserve.tasks.common.base import Cost

_TURN_S = 0.02  # after a turn this long, a call goes to the back of the line
_HOOK_THREADS = 32  # hooks may wait for other services, or hang


class Encoders:
    """Heavy inputs have threads of their own, since even one of them can take a second. Use it from one event loop."""

    def __init__(self, has_hooks: bool, processes: int = 1) -> None:
        """`processes` is the number of processes that share the cores."""
        cores = math.ceil(usable_cores() / processes)
        self.threads = {
            Cost.INLINE: 1,
            Cost.LIGHT: max(cores, _HOOK_THREADS) if has_hooks else cores,
            Cost.HEAVY: _HOOK_THREADS if has_hooks else max(cores // 2, 1),
        }
        self._pools = {
            Cost.LIGHT: ThreadPoolExecutor(self.threads[Cost.LIGHT], "encode"),
            Cost.HEAVY: ThreadPoolExecutor(self.threads[Cost.HEAVY], "encode-heavy"),
        }
        # By caller, so that one caller's backlog waits here, and not in the pool ahead of the others.
        self._places = {
            cost: defaultdict[str, asyncio.Semaphore](partial(asyncio.Semaphore, self.threads[cost] + 1))
            for cost in self._pools
        }
        self._busy_since: dict[int, float] = {}  # by thread
        self._turn_ended = threading.Condition()

    async def take_turn(self, step: Callable[[Work], bool], work: Work) -> float:
        """Calls `step` until it returns False or the turn ends, and returns the seconds taken.

        `work.cost` decides whether that happens on the event loop or in one of the pools.
        """
        if work.cost is not Cost.INLINE:
            async with self._places[work.cost][work.call.caller] if work.call.caller else nullcontext():
                return await in_thread(self._pools[work.cost], self._turn, step, work)
        started = time.monotonic()
        while step(work):
            pass
        return time.monotonic() - started

    def fault(self, stuck_s: float) -> str | None:
        if time.monotonic() - min(self._busy_since.copy().values(), default=math.inf) > stuck_s:
            return f"encoding or decoding one input has taken longer than stuck_seconds ({stuck_s:g})"
        return None

    def close(self, timeout_s: float | None) -> bool:
        """Returns whether the threads ended in time."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        with self._turn_ended:
            return self._turn_ended.wait_for(lambda: not self._busy_since, timeout_s)

    def _turn(self, step: Callable[[Work], bool], work: Work) -> float:
        cost = work.cost
        started = self._busy_since[threading.get_ident()] = time.monotonic()
        try:
            while step(work) and work.cost is cost and time.monotonic() - started < _TURN_S:
                pass
        finally:
            with self._turn_ended:
                del self._busy_since[threading.get_ident()]
                self._turn_ended.notify_all()
        return time.monotonic() - started
