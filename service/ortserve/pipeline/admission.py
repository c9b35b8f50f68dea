"""Accepts only the calls that a version can answer in time, and lets the large ones run in order.

Calls in a queue take turns, batch by batch. If many large calls did that, each would end as late as the last, and under
overload all would miss their deadlines. So a large call waits here until earlier ones are nearly done.

A long recording runs in steps, and may take hours. Its steps are not counted as work ahead of other calls: only a few
are let into the queue at a time, so other calls overtake them.

Callers take turns too. So a call waits only for its own caller's work, plus at most as much from each other caller.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from ortserve.config.server import Settings
from ortserve.errors import DeadlineError, OverloadedError
from ortserve.executor.executor import Executor
from ortserve.executor.queue import Queue
from ortserve.executor.running_ratio import RunningRatio
from ortserve.pipeline.shares import Shares
from ortserve.pipeline.totals import SharedTotal
from ortserve.pipeline.work import Work
from ortserve.runtime.session import Tensors

_SMALL_S = 0.25  # a call of up to this much work, or of one batch, goes straight into the queue
PLANNED_SHARE = 0.8  # the share of a call's time limit that is planned; the rest absorbs errors in the estimate
# A call that would wait less than this share of its time limit is always admitted, so that a wrong estimate cannot shut
# it out for ever.
_NOTABLE_SHARE = 0.1
_NOTABLE_S = 0.001  # a call that takes longer than this is published to the other workers at once
_SEQUENCES_OF_LONG_CALLS = 2  # per stream of a decoder, where sequences share each step
_LONGEST_WAIT_S = 0.1  # between checks of the running large calls, some of which belong to other workers

# Seconds of work across all workers: the total, what a small call would wait for, and the running large calls.
WorkTotals = tuple[SharedTotal, SharedTotal, SharedTotal]


class Admission:
    """One version's accepted work, in measured seconds. Use it from one event loop."""

    def __init__(
        self, settings: Settings, executor: Executor, usual_queue_s: float, totals: WorkTotals | None = None
    ) -> None:
        self._settings = settings
        self._most_queued_s = settings.max_queue_seconds or usual_queue_s
        self._timeout_s = settings.timeout_ms / 1000
        self._queues = list(executor.queues.values())
        self._main = executor.main_queue
        self._is_shared = totals is not None
        self._all_work, self._ahead_of_small, self._running_large = totals or (SharedTotal() for _ in range(3))
        self._unencoded_inputs = 0
        self._unqueued_tokens = 0
        self._undecoded_inputs = 0
        self._encode_s = RunningRatio(0)  # for each input
        self._decode_s = RunningRatio(0)  # for each input, with all the encoding threads busy
        self._large: set[Work] = set()
        self._in_order = defaultdict[str, asyncio.Lock](asyncio.Lock)  # by caller
        self._shares = Shares(len(self._all_work.parts))
        self._long: dict[Work, float] = {}  # each long call, with the seconds that one of its steps takes
        lanes = self._main.streams * (_SEQUENCES_OF_LONG_CALLS if self._main.sizes.generates else 1)
        own_lanes = partial(asyncio.Semaphore, math.ceil(lanes / len(self._all_work.parts)))
        self.lanes_for_long_steps = defaultdict[str, asyncio.Semaphore](own_lanes)  # by caller

    @property
    def queued_seconds(self) -> float:
        """The estimated seconds of work left in this process's calls."""
        seconds = self._unencoded_inputs * self._encode_s.value + self._unqueued_tokens * self._main.token_seconds
        seconds += self._undecoded_inputs * self._decode_s.value
        for queue in self._queues:
            seconds += queue.work * queue.token_seconds
        return seconds

    def note_long_step(self, work: Work, queue: Queue, rows: list[Tensors]) -> None:
        """Records a long call's step.

        Refuses a new long call if one step of each of its caller's long calls would take most of the time limit.
        """
        is_new = work not in self._long and not work.call.is_admitted
        own_s = (seconds for other, seconds in self._long.items() if other.call.caller == work.call.caller)
        if is_new and (round_s := sum(own_s)) > self._timeout_s * PLANNED_SHARE:
            raise self._overloaded(f"{len(self._long)} long recordings are in progress", round_s)
        self._long[work] = queue.sizes.tokens(rows) * queue.token_seconds
        self._large.discard(work)

    def require_room(self, is_large: bool, caller: str = "") -> None:
        """Raises if the queue is full, so that a request can be refused before its body is read."""
        self._require_time(0, is_large, 1, None, caller)

    def admit(self, work: Work, expected_tokens: int) -> None:
        """Counts a call as accepted work, or raises if it would not end in time. Call `release` when it ends."""
        main = self._main
        inputs = len(work.values)
        to_decode = inputs if work.cost else 0  # inline inputs are decoded in no time
        run_s = expected_tokens * main.token_seconds
        own_s = inputs * self._encode_s.value + run_s + to_decode * self._decode_s.value
        has_batches = inputs > 1 and _takes_several_batches(main, inputs, expected_tokens)
        work.is_large = has_batches and own_s > _SMALL_S
        # While this call takes turns, in the queue or on the encoding threads, later calls get turns too and delay it.
        takes_turns = (has_batches and not work.is_large) or (to_decode > 1 and own_s > 2 * run_s)
        alone_s = own_s if has_batches else own_s * main.streams  # one batch has only one of the streams
        if not work.call.is_admitted:
            self._require_time(alone_s, work.is_large, 2 if takes_turns else 1, work.call.timeout_ms, work.call.caller)
        if work.call.caller:
            self._shares.add(work, work.call.caller, own_s)
        work.unencoded_inputs = inputs
        work.unqueued_tokens = expected_tokens
        work.undecoded_inputs = to_decode
        self._unencoded_inputs += inputs
        self._unqueued_tokens += expected_tokens
        self._undecoded_inputs += to_decode
        if work.is_large:
            self._large.add(work)
        if self._is_shared and own_s > _NOTABLE_S:
            self.publish()

    def note_round(self, works: Sequence[Work]) -> None:
        """Updates the counts for calls that were encoded together. The small ones have also been queued by now."""
        seconds = 0.0
        inputs = 0
        for work in works:
            seconds += work.encoding_s
            inputs += len(work.steps)
            if work.steps:
                self._unencoded_inputs -= work.unencoded_inputs
                work.unencoded_inputs = 0
            if work.submitted:
                self._unqueued_tokens -= work.unqueued_tokens
                work.unqueued_tokens = 0
        if inputs:
            self._encode_s.add(seconds / self._main.streams, inputs)

    def note_encoded(self, work: Work, inputs: int, seconds: float) -> None:
        """Call it after each turn of encoding, since under overload no call may ever finish its encoding."""
        if inputs:
            self._encode_s.add(seconds / self._main.streams, inputs)
        if work.unencoded_inputs:  # zero for a shadow's call, and for a call that has been released
            self._unencoded_inputs -= inputs
            work.unencoded_inputs -= inputs

    async def wait_for_turn(self, work: Work, queue: Queue, rows: int, tokens: int) -> None:
        """Holds a large job until earlier large calls are nearly done. Then queue its rows, and call `note_queued`."""
        own_s = tokens * queue.token_seconds
        if not (own_s > _SMALL_S and _takes_several_batches(queue, rows, tokens)):
            return
        work.is_large = True
        self._large.add(work)
        self._unqueued_tokens += tokens - work.unqueued_tokens
        work.unqueued_tokens = tokens
        self.publish()
        async with self._in_order[caller := work.call.caller]:
            while (excess_s := self._large_seconds_ahead(caller) - _overlap_seconds(queue)) > 0:
                await asyncio.sleep(min(excess_s, _LONGEST_WAIT_S))
        if not (work.tokens or work.call.is_admitted):  # check again: the estimate is better, and no row has run
            waited_s = time.monotonic() - work.started - work.encoding_s
            self._require_end_in_time(waited_s, work.encoding_s + tokens * queue.token_seconds, work.call.timeout_ms)

    def note_queued(self, work: Work) -> None:
        self._unqueued_tokens -= work.unqueued_tokens
        work.unqueued_tokens = 0
        if work.is_large:
            self.publish()

    def note_decoded(self, work: Work, inputs: int, seconds: float) -> None:
        if inputs and work.undecoded_inputs:
            self._decode_s.add(seconds, inputs)
            self._undecoded_inputs -= inputs
            work.undecoded_inputs -= inputs

    def release(self, work: Work) -> None:
        self._unencoded_inputs -= work.unencoded_inputs
        self._unqueued_tokens -= work.unqueued_tokens
        self._undecoded_inputs -= work.undecoded_inputs
        work.unencoded_inputs = 0
        work.unqueued_tokens = 0
        work.undecoded_inputs = 0
        if work.call.caller:
            self._shares.remove(work, work.call.caller)
        if work.is_large:
            self._large.discard(work)
        if work.is_long:
            self._long.pop(work, None)
        if self._is_shared and (work.is_large or work.tokens * self._main.token_seconds > _NOTABLE_S):
            self.publish()

    def publish(self) -> float:
        """Shares this process's remaining work with other workers. Returns the seconds that a small call would wait."""
        seconds = self._seconds_ahead()
        self._all_work.set(seconds)
        self._running_large_seconds()
        return self._ahead_of_small.set(max(seconds - sum(map(self._beyond_one_batch, self._large)), 0))

    def _seconds_ahead(self) -> float:
        return max(self.queued_seconds - _running_seconds(self._long), 0) if self._long else self.queued_seconds

    def _require_time(self, own_s: float, is_large: bool, rounds: int, timeout_ms: float | None, caller: str) -> None:
        """Raises if a call cannot be answered in time, given that it waits `rounds` times for the work ahead."""
        ahead_s = self._seconds_ahead()
        if self._is_shared:
            ahead_s = self._all_work.set(ahead_s)
            if not self._large:
                self._ahead_of_small.set(self._all_work.own)
        if not ahead_s:
            return
        most_s = self._most_queued_s
        if ahead_s <= most_s and ahead_s * rounds + own_s <= self._limit_seconds(timeout_ms) * PLANNED_SHARE:
            return
        wait_s = ahead_s if is_large else self.publish()
        if caller:
            wait_s = self._shares.wait_within(wait_s, caller, own_s)
        if wait_s > most_s:
            raise self._overloaded(f"max_queue_seconds is {most_s:g}", ahead_s)
        self._require_end_in_time(wait_s * rounds, own_s, timeout_ms)

    def _require_end_in_time(self, wait_s: float, own_s: float, timeout_ms: float | None) -> None:
        limit_s = self._limit_seconds(timeout_ms)
        if wait_s <= limit_s * _NOTABLE_SHARE or wait_s + own_s <= limit_s * PLANNED_SHARE:
            return
        if limit_s < self._timeout_s:
            raise DeadlineError(f"no answer within timeout_ms ({timeout_ms:g}): it would take {wait_s + own_s:.2g} s")
        raise self._overloaded(f"it would not be answered within timeout_ms, {self._settings.timeout_ms:g}", wait_s)

    def _limit_seconds(self, timeout_ms: float | None) -> float:
        return min(timeout_ms / 1000, self._timeout_s) if timeout_ms else self._timeout_s

    def _overloaded(self, cause: str, queued_s: float) -> OverloadedError:
        wait_s = min(queued_s, self._timeout_s)  # no call stays beyond its deadline
        return OverloadedError(f"the queue is full ({cause}); try again later", max(math.ceil(wait_s), 1))

    def _large_seconds_ahead(self, caller: str) -> float:
        if caller:
            return _running_seconds(work for work in self._large if work.call.caller == caller)
        return self._running_large_seconds()

    def _running_large_seconds(self) -> float:
        return self._running_large.set(_running_seconds(self._large))

    def _beyond_one_batch(self, work: Work) -> float:
        seconds = work.unencoded_inputs * self._encode_s.value + work.unqueued_tokens * self._main.token_seconds
        seconds += work.undecoded_inputs * self._decode_s.value
        if work.running:
            queue, job = work.running
            seconds += max(job.work - queue.limits.max_tokens, 0) * queue.token_seconds
        return seconds


def _running_seconds(works: Iterable[Work]) -> float:
    return sum(job.work * queue.token_seconds for queue, job in filter(None, (work.running for work in works)))


def _takes_several_batches(queue: Queue, rows: int, tokens: int) -> bool:
    return rows > 1 and (tokens > queue.limits.max_tokens or rows > queue.limits.max_rows)


def _overlap_seconds(queue: Queue) -> float:
    """How much of the running large calls may remain when the next one starts: enough to keep every stream busy."""
    batch_tokens = max(min(queue.limits.max_tokens, queue.limits.max_rows * queue.row_length), queue.row_length)
    return max(2 * queue.streams * batch_tokens * queue.token_seconds, _SMALL_S)
