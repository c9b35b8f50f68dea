"""Runs a recording in overlapping windows, a few at a time, so that its memory does not grow with its length.

Windows are never padded, which would change what most of these models hear. Only equal lengths share a batch.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ortserve.runtime.session import Tensors
from ortserve.tasks.common.audio import Window, read_windows, stated_seconds
from ortserve.tasks.common.spectrogram import Spectrogram
from ortserve.tasks.common.values import Encoded, Heard

_WINDOWS_AT_ONCE = 4
_SHORTEST_S = 0.1  # silence is added up to this, since a model needs a few frames

Finding = TypeVar("Finding")


class AudioRecipe(BaseModel):
    """Sizes are in samples."""

    rate: int
    normalises: bool  # each window to mean 0 and variance 1
    window: int
    margin: int  # at each end of a window, used only as context; the neighbouring window predicts for it
    spectrogram: Spectrogram | None = None

    def windows(self, data: bytes, most_seconds: float) -> Iterator[Window]:
        return read_windows(data, self.rate, self.window, self.window - 2 * self.margin, most_seconds)

    def own_samples(self, window: Window) -> slice:
        """The samples that a window predicts for: all but the margins that it shares with its neighbours."""
        return slice(
            0 if window.is_first else self.margin, len(window.samples) - (0 if window.is_last else self.margin)
        )

    def row(self, samples: NDArray[np.float32]) -> Tensors:
        samples = np.pad(samples, (0, max(int(_SHORTEST_S * self.rate) - len(samples), 0)))
        if self.spectrogram:
            return self.spectrogram.row(samples)
        if self.normalises:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        return {"input_values": samples}


class WindowedRecording(Generic[Finding]):
    """The state of one recording as it runs, step by step."""

    def __init__(
        self, recipe: AudioRecipe, data: bytes, most_seconds: float, find: Callable[[NDArray[Any], Window], Finding]
    ) -> None:
        """`find` reduces a window's logits to the small result that is kept in `findings`."""
        self.findings: list[Finding] = []
        self.seconds = 0.0  # of the windows that have run
        self._recipe = recipe
        self._find = find
        self._upcoming = recipe.windows(data, most_seconds)
        self._running = list(islice(self._upcoming, _WINDOWS_AT_ONCE))
        self._is_long = not self._running[0].is_last
        self._stated_seconds = stated_seconds(data) if self._is_long else None

    def step(self) -> Encoded:
        """The rows of the next step, with this object as their `notes`."""
        rows = [self._recipe.row(window.samples) for window in self._running]
        return Encoded(rows, notes=self, progress=Heard(self.seconds, self._stated_seconds) if self._is_long else None)

    def take(self, outputs: list[Tensors]) -> bool:
        """Records the outputs of the latest step. Returns whether there is another step."""
        for window, each in zip(self._running, outputs, strict=True):
            self.findings.append(self._find(each["logits"], window))
            own = self._recipe.own_samples(window)
            self.seconds += (own.stop - own.start) / self._recipe.rate
        self._running = list(islice(self._upcoming, _WINDOWS_AT_ONCE))
        return bool(self._running)
