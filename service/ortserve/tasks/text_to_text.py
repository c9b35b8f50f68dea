"""A text for a text, such as its summary or its translation."""

from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import PATIENT_QUEUE_SECONDS, Capability, Encoded, Task, View
from ortserve.tasks.common.generated_text import GenerationParameters, TextWriter
from ortserve.tasks.common.prompts import PromptParameters
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TOKENIZER_FILE, TextEncoder, require_text


class TextToTextParameters(GenerationParameters, PromptParameters):
    pass


class TextToText(Task[TextToTextParameters]):
    parameters = TextToTextParameters
    view = View(form="text", result="text")
    capabilities = frozenset({Capability.WRITE_TEXT})
    signature = Signature((column("text"),), (column("text"),), gives="object")
    usual_queue_seconds = PATIENT_QUEUE_SECONDS

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self.encoder = TextEncoder(interface, folder, limits)
        has_one_tokenizer = interface.settings["answer_tokenizer_file"] == TOKENIZER_FILE
        self._writer = TextWriter(interface, folder, self.encoder.tokenizer if has_one_tokenizer else None)

    def encode(self, value: Any, parameters: TextToTextParameters) -> Encoded:
        encoded = self.encoder.encode(require_text(value), prompt_name=parameters.prompt_name)
        return self._writer.asking(encoded, parameters)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: TextToTextParameters) -> Any:
        return self._writer.prediction(outputs, parameters)

    def example(self) -> Any:
        return "The house is wonderful."


TASK = TextToText
