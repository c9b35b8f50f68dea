"""Which models to unload, to make room."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ortserve.loading.meter import Sizes


class Resident(NamedTuple):
    name: str
    sizes: Sizes
    last_used: float
    can_unload: bool  # it is loaded on demand, and no request or chain has it


def to_unload(residents: Iterable[Resident], needed: Sizes, limits: Sizes) -> list[str] | None:
    """The least recently used go first, and none goes in vain. None if unloading all that can be is not enough.

    A device without a limit has room for anything.
    """
    by_age = sorted(residents, key=lambda each: each.last_used)
    used = Counter(needed)
    for each in by_age:
        used.update(each.sizes)

    def is_over(device: str, more: int = 0) -> bool:
        return device in limits and used[device] + more > limits[device]

    chosen = []
    for each in by_age:
        if each.can_unload and any(size and is_over(device) for device, size in each.sizes.items()):
            chosen.append(each)
            used.subtract(each.sizes)
    if any(is_over(device) for device in needed):
        return None
    for each in chosen[::-1]:  # a large one may have made room for the small ones before it
        if not any(size and is_over(device, size) for device, size in each.sizes.items()):
            chosen.remove(each)
            used.update(each.sizes)
    return [each.name for each in chosen]
