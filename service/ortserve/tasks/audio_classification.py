"""Labels for a recording.

transformers' pipeline runs a recording whole. Deliberately, one of over 30 seconds runs in windows here, and its logits
are the mean of theirs.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.audio import Window
from ortserve.tasks.common.audio_task import AudioTask
from ortserve.tasks.common.base import Encoded, View
from ortserve.tasks.common.files import file_bytes
from ortserve.tasks.common.labels import RANKING_OUTPUTS, LabelParameters, Labels
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.sound_windows import AudioRecipe, WindowedRecording


class AudioClassification(AudioTask[LabelParameters]):
    parameters = LabelParameters
    view = View(form="audio", result="ranking")
    signature = Signature((column("audio"),), RANKING_OUTPUTS, takes="file", gives="objects")

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._recipe = AudioRecipe.model_validate(interface.settings)
        self._labels = Labels.model_validate(interface.settings)

    def encode(self, value: Any, parameters: LabelParameters) -> Encoded:
        data = file_bytes(value, "audio file")
        recording = WindowedRecording(self._recipe, data, self.limits.max_audio_seconds, self._with_weight)
        return recording.step()

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: LabelParameters) -> Any:
        recording: WindowedRecording[tuple[NDArray[Any], int]] = encoded.notes
        if recording.take(outputs):
            return recording.step()
        logits, lengths = zip(*recording.findings, strict=True)
        return self._labels.rank(np.average(logits, 0, lengths), parameters)

    def _with_weight(self, logits: NDArray[Any], window: Window) -> tuple[NDArray[Any], int]:
        own = self._recipe.own_samples(window)
        return logits, own.stop - own.start


TASK = AudioClassification
