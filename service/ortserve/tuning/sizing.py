"""Finds the batch size at which an engine is fastest."""

import math
from collections.abc import Callable

from ortserve.errors import OutOfMemoryError
from ortserve.tuning.plan import Timing

NEAR_TIE = 0.95
_LONGEST_BATCH_S = 0.25  # larger batches add more delay than they gain
# In service, smaller batches of texts pay more for bookkeeping than a trial sees, and larger ones wait longer.
_USUAL_TEXTS = 8
_WORTH_ANOTHER_SIZE = 1.08
_LARGE_ENOUGH_S = 0.02  # a batch that takes this long has no fixed cost left to spread over more texts
_GROWTH = {False: 3, True: 2}  # from one size to the next, by whether the search is thorough

Timer = Callable[[int], Timing]  # of batches with so many rows


def grown(time: Timer, single: Timing, most_rows: int, thorough: bool) -> list[Timing]:
    """Times ever larger batches, for as long as throughput improves."""
    timings = [single]
    best = single
    misses = 0
    # Timings this short are noisy, so one size that gains nothing does not end the search.
    while (rows := timings[-1].rows) < most_rows and misses < 2:
        larger = min(rows * _GROWTH[thorough], most_rows, _most_rows_in_time(best))
        if larger <= rows * 1.25 and larger < most_rows:
            break
        try:
            timings.append(time(larger))
        except OutOfMemoryError:
            break
        best, misses = (timings[-1], 0) if timings[-1].rows_per_second > best.rows_per_second else (best, misses + 1)
    return timings


def best_for_texts(time: Timer, single: Timing, most_rows: int, thorough: bool) -> Timing:
    """The best batch size for texts on a CPU, where a wide range of sizes is about as fast.

    It leaves the usual size only for a gain that shows in two timings.
    """
    # A batch runs each row in about half the time that it takes alone.
    best = usual = time(max(min(_USUAL_TEXTS, most_rows, 2 * _most_rows_in_time(single)), 1))
    if not thorough and usual.batch_s > _LARGE_ENOUGH_S:
        return usual
    for factor in (_GROWTH[thorough], 1 / _GROWTH[thorough]):
        while best is usual or (best.rows > usual.rows) == (factor > 1):
            rows = max(min(math.ceil(best.rows * factor), most_rows, _most_rows_in_time(best)), 1)
            if 0.8 <= rows / best.rows <= 1.25 or (rows > best.rows) != (factor > 1):
                break
            if not (_gains(other := time(rows), best) and _gains(time(rows), time(best.rows))):
                break
            best = other
    return best


def _gains(timing: Timing, over: Timing) -> bool:
    return timing.rows_per_second > over.rows_per_second * _WORTH_ANOTHER_SIZE


def _most_rows_in_time(timing: Timing) -> int:
    return int(timing.rows_per_second * _LONGEST_BATCH_S / timing.streams)
