"""Each caller's part of a version's accepted work."""

from collections.abc import Hashable


class Shares:
    """Use it from one event loop."""

    def __init__(self, processes: int = 1) -> None:
        """Each worker sees only its own calls, and assumes that the other workers have similar ones."""
        self._processes = processes
        self._calls: dict[str, dict[Hashable, float]] = {}  # by caller, with the seconds of each
        self._seconds: dict[str, float] = {}

    def add(self, call: Hashable, caller: str, seconds: float) -> None:
        self._calls.setdefault(caller, {})[call] = seconds
        self._seconds[caller] = self._seconds.get(caller, 0) + seconds

    def remove(self, call: Hashable, caller: str) -> None:
        if call in (calls := self._calls.get(caller, {})):
            self._seconds[caller] -= calls.pop(call)
            if not calls:
                del self._calls[caller], self._seconds[caller]

    def wait_within(self, ahead_s: float, caller: str, own_s: float) -> float:
        """How much of the work that is ahead a new call of `own_s` waits for, when callers take turns."""
        others = len(self._calls) - (caller in self._calls)
        if not others and self._processes == 1:
            return ahead_s
        # The recorded seconds were estimates at admission, and the model's cost has been measured again since.
        scale = ahead_s / (sum(self._seconds.values()) or 1) if self._processes == 1 else self._processes
        earlier_s = self._seconds.get(caller, 0) * scale
        return min(ahead_s, earlier_s + (earlier_s + own_s) * max(others, 1))
