"""A text for an image, such as the line of print or handwriting that it shows."""

from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import PATIENT_QUEUE_SECONDS, Capability, Encoded, View
from ortserve.tasks.common.generated_text import GenerationParameters, TextWriter
from ortserve.tasks.common.image_task import ImageTask
from ortserve.tasks.common.signature import Signature, column


class ImageToText(ImageTask[GenerationParameters]):
    parameters = GenerationParameters
    view = View(form="image", result="text")
    capabilities = frozenset({Capability.WRITE_TEXT})
    signature = Signature((column("image"),), (column("text"),), takes="file", gives="object")
    usual_queue_seconds = PATIENT_QUEUE_SECONDS

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._writer = TextWriter(interface, folder)

    def encode(self, value: Any, parameters: GenerationParameters) -> Encoded:
        return self._writer.asking(super().encode(value, parameters), parameters)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: GenerationParameters) -> Any:
        return self._writer.prediction(outputs, parameters)


TASK = ImageToText
