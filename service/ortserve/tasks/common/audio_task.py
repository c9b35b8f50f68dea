"""What the tasks that take a recording share. A long one runs a few windows at a time, so its memory does not grow.

Windows are never padded, which would change what most of these models hear. Only equal lengths share a batch.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.extras import require_extra
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.audio import Window, example_sound, read_windows
from ortserve.tasks.common.base import Cost, Encoded, P, Task
from ortserve.tasks.common.files import file_bytes

_WINDOWS_AT_ONCE = 4
_SHORTEST_S = 0.1  # silence is added up to this, since a model needs a few frames


class AudioRecipe(BaseModel):
    """Sizes are in samples."""

    rate: int
    normalises: bool  # each window to mean 0 and variance 1
    window: int
    margin: int  # at each side of a window, which is only context there; its neighbour answers for it

    def windows(self, data: bytes, most_seconds: float) -> Iterator[Window]:
        return read_windows(data, self.rate, self.window, self.window - 2 * self.margin, most_seconds)

    def row(self, samples: NDArray[np.float32]) -> Tensors:
        if not np.isfinite(samples).all():
            raise InvalidInputError("the recording has samples that are NaN or infinite")
        samples = np.pad(samples, (0, max(int(_SHORTEST_S * self.rate) - len(samples), 0)))
        if self.normalises:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        return {"input_values": samples}


@dataclass(frozen=True)
class _Progress:
    upcoming: Iterator[Window] | None
    running: list[slice]  # of each window that runs now, the samples that it answers for
    findings: list[Any]  # from the windows before those


class AudioTask(Task[P]):
    takes_files = True
    least_cost = Cost.LIGHT

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        require_decoder()
        self.recipe = AudioRecipe.model_validate(interface.settings)

    @abstractmethod
    def finding(self, logits: NDArray[Any], own_samples: slice) -> Any:
        """The little that is kept of one window."""

    @abstractmethod
    def prediction(self, findings: list[Any], parameters: P) -> Any:
        """From those of every window."""

    def encode(self, value: Any, parameters: P) -> Encoded:
        return self._next_step(self.recipe.windows(file_bytes(value, "audio file"), self.limits.max_audio_seconds), [])

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: P) -> Any:
        progress: _Progress = encoded.notes
        findings = [*progress.findings, *map(self.finding, [each["logits"] for each in outputs], progress.running)]
        if progress.upcoming:
            return self._next_step(progress.upcoming, findings)
        return self.prediction(findings, parameters)

    def example(self) -> Any:
        return example_sound()

    def _next_step(self, upcoming: Iterator[Window], findings: list[Any]) -> Encoded:
        windows = list(islice(upcoming, _WINDOWS_AT_ONCE))
        margin = self.recipe.margin
        own = [slice(0 if x.is_first else margin, len(x.samples) - (0 if x.is_last else margin)) for x in windows]
        rows = [self.recipe.row(window.samples) for window in windows]
        return Encoded(rows, notes=_Progress(None if windows[-1].is_last else upcoming, own, findings))


def require_decoder() -> None:
    require_extra("audio", "a model that takes sound", "av")
