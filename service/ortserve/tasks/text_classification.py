"""Labels for a text or a pair of texts. A model with one label is also a reranker.

Scores are those of transformers' pipeline. So, deliberately, a cross-encoder's one score goes through a sigmoid and
several go through a softmax, also where sentence-transformers' `predict` would give the raw values. The order is the
same.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Capability, Encoded, QueryAndDocument, Task, View, json_type
from ortserve.tasks.common.labels import RANKING_OUTPUTS, Labels, RankingParameters, sigmoid
from ortserve.tasks.common.prompts import PromptParameters
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder


class TextClassificationParameters(RankingParameters, PromptParameters):
    pass


class TextClassification(Task[TextClassificationParameters]):
    parameters = TextClassificationParameters
    view = View(form="text-pair", result="ranking")
    signature = Signature(
        (column("text"), column("text_pair")), RANKING_OUTPUTS, gives="objects", optional=frozenset({"text_pair"})
    )

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._encoder = TextEncoder(interface, folder, limits)
        self._labels = Labels.model_validate(interface.settings)
        self._is_cross_encoder = interface.settings.get("cross_encoder", False)
        if len(self._labels.labels) == 1:
            self.capabilities = frozenset({Capability.RERANK})

    def encode(self, value: Any, parameters: TextClassificationParameters) -> Encoded:
        if isinstance(value, str):
            return self._encoder.encode(value, prompt_name=parameters.prompt_name)
        if isinstance(value, QueryAndDocument):
            return replace(self._encoder.encode(*value, prompt_name=parameters.prompt_name), notes=Capability.RERANK)
        if not isinstance(value, dict):
            raise InvalidInputError(f'expected a string or {{"text": ..., "text_pair": ...}}, not {json_type(value)}')
        text, pair = value.get("text"), value.get("text_pair")
        if value.keys() - {"text", "text_pair"} or not isinstance(text, str) or not isinstance(pair, str | None):
            raise InvalidInputError('an object needs a string "text", may have a string "text_pair", and nothing else')
        # transformers reads an empty second text as none, and sentence-transformers does not.
        return self._encoder.encode(
            text, pair if self._is_cross_encoder else pair or None, prompt_name=parameters.prompt_name
        )

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: TextClassificationParameters) -> Any:
        if encoded.notes is Capability.RERANK:  # also for a model that asks for raw scores: clients expect 0 to 1
            return sigmoid(outputs[0]["logits"].astype(float)).item()
        return self._labels.rank(outputs[0]["logits"], parameters.top_k)

    def example(self) -> Any:
        if self._is_cross_encoder:
            return {"text": "a funny film", "text_pair": "A comedy that never lets up."}
        return "A warm, funny film."


TASK = TextClassification
