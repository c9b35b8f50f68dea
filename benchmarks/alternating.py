"""Times functions in turn, so that a change in the machine's speed meets them all."""

import time
from collections.abc import Callable
from statistics import median


def median_ms(*functions: Callable[[], object], rounds: int, warm_up: int = 3) -> list[float]:
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(warm_up + rounds):
        for function, own in zip(functions, times, strict=True):
            started = time.perf_counter()
            function()
            own.append(time.perf_counter() - started)
    return [1000 * median(own[warm_up:]) for own in times]
