"""A cost per unit that follows recent measurements."""


class RunningRatio:
    """The ratio of two exponentially decaying sums, so that a small batch weighs less than a large one.

    Any thread may add to it; losing a measurement to a race is harmless.
    """

    def __init__(self, first_guess: float, kept: float = 0.95) -> None:
        """`kept` is the decay factor, by which each new measurement multiplies the earlier ones."""
        self._kept = kept
        self._above = 0.0
        self._below = 0.0
        self.value = first_guess

    def add(self, above: float, below: float) -> None:
        self._above = self._above * self._kept + above
        self._below = self._below * self._kept + below
        self.value = self._above / self._below
