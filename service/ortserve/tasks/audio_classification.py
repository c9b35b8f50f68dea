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
from ortserve.tasks.common.audio_task import AudioTask
from ortserve.tasks.common.base import View
from ortserve.tasks.common.labels import RANKING_OUTPUTS, LabelParameters, Labels
from ortserve.tasks.common.signature import Signature, column


class AudioClassification(AudioTask[LabelParameters]):
    parameters = LabelParameters
    view = View(form="audio", result="ranking")
    signature = Signature((column("audio"),), RANKING_OUTPUTS, takes="file", gives="objects")

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._labels = Labels.model_validate(interface.settings)

    def finding(self, logits: NDArray[Any], own_samples: slice) -> Any:
        return logits, own_samples.stop - own_samples.start

    def prediction(self, findings: list[Any], parameters: LabelParameters) -> Any:
        logits, lengths = zip(*findings, strict=True)
        return self._labels.rank(np.average(logits, 0, lengths), parameters)


TASK = AudioClassification
