from pathlib import Path
from typing import Any, NamedTuple

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.base import Encoded, Task, json_type
from ortserve.tasks.labels import Labels
from ortserve.tasks.text import TextEncoder


class QueryAndDocument(NamedTuple):
    """A pair even if the document is empty, as it is to sentence-transformers."""

    query: str
    document: str
    most_document_tokens: int | None


class TextClassification(Task):
    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._encoder = TextEncoder(interface, folder, limits)
        self.labels = Labels.model_validate(interface.settings)

    def encode(self, value: Any) -> Encoded:
        if isinstance(value, str):
            return self._encoder.encode(value)
        if isinstance(value, QueryAndDocument):
            return self._encoder.encode(*value)
        if not isinstance(value, dict):
            raise InvalidInputError(f'expected a string or {{"text": ..., "text_pair": ...}}, not {json_type(value)}')
        text, pair = value.get("text"), value.get("text_pair")
        if value.keys() - {"text", "text_pair"} or not isinstance(text, str) or not isinstance(pair, str | None):
            raise InvalidInputError('an object needs a string "text", may have a string "text_pair", and nothing else')
        return self._encoder.encode(text, pair or None)  # transformers too reads an empty second text as none

    def decode(self, outputs: list[Tensors], encoded: Encoded, top_k: int) -> Any:
        return self.labels.rank(outputs[0]["logits"], top_k)

    def example(self) -> Any:
        return "A warm, funny film."
