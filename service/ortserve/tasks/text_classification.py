from dataclasses import replace
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Capability, Encoded, QueryAndDocument, Task, View, json_type
from ortserve.tasks.common.labels import RANKING_OUTPUTS, Labels, RankingParameters, sigmoid
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder


class TextClassification(Task[RankingParameters]):
    parameters = RankingParameters
    view = View(form="text-pair", result="ranking")
    signature = Signature(
        (column("text"), column("text_pair")), RANKING_OUTPUTS, gives="objects", optional=frozenset({"text_pair"})
    )

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._encoder = TextEncoder(interface, folder, limits)
        self._labels = Labels.model_validate(interface.settings)
        if len(self._labels.labels) == 1:
            self.capabilities = frozenset({Capability.RERANK})

    def encode(self, value: Any, parameters: RankingParameters) -> Encoded:
        if isinstance(value, str):
            return self._encoder.encode(value)
        if isinstance(value, QueryAndDocument):
            return replace(self._encoder.encode(*value), notes=Capability.RERANK)
        if not isinstance(value, dict):
            raise InvalidInputError(f'expected a string or {{"text": ..., "text_pair": ...}}, not {json_type(value)}')
        text, pair = value.get("text"), value.get("text_pair")
        if value.keys() - {"text", "text_pair"} or not isinstance(text, str) or not isinstance(pair, str | None):
            raise InvalidInputError('an object needs a string "text", may have a string "text_pair", and nothing else')
        return self._encoder.encode(text, pair or None)  # transformers too reads an empty second text as none

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: RankingParameters) -> Any:
        if encoded.notes is Capability.RERANK:  # also for a model that asks for raw scores: clients expect 0 to 1
            return sigmoid(outputs[0]["logits"].astype(float)).item()
        return self._labels.rank(outputs[0]["logits"], parameters.top_k)

    def example(self) -> Any:
        return "A warm, funny film."


TASK = TextClassification
