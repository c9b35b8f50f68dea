"""Labels for an image."""

from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Encoded, View
from ortserve.tasks.common.image_task import ImageTask, only_output
from ortserve.tasks.common.labels import RANKING_OUTPUTS, LabelParameters, Labels
from ortserve.tasks.common.signature import Signature, column


class ImageClassification(ImageTask[LabelParameters]):
    parameters = LabelParameters
    view = View(form="image", result="ranking")
    signature = Signature((column("image"),), RANKING_OUTPUTS, takes="file", gives="objects")

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._labels = Labels.model_validate(interface.settings)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: LabelParameters) -> Any:
        return self._labels.rank(only_output(outputs), parameters)


TASK = ImageClassification
