"""Labels for a text or a pair of texts. A model with one label is also a reranker, and one with an entailment
label also chooses among a request's own labels.

Scores are those of transformers' pipeline. So, deliberately, a cross-encoder's one score goes through a sigmoid and
several go through a softmax, also where sentence-transformers' `predict` would give the raw values. The order is the
same.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.agreement import score_similarity
from ortserve.tasks.common.base import Capability, Cost, Encoded, QueryAndDocument, Task, View
from ortserve.tasks.common.chunks import pair_in_chunks
from ortserve.tasks.common.labels import RANKING_OUTPUTS, LabelParameters, Labels
from ortserve.tasks.common.prompts import PromptParameters
from ortserve.tasks.common.scoring import sigmoid, softmax
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder, require_text
from ortserve.tasks.common.values import json_type
from ortserve.tasks.common.zero_shot import ZeroShotParameters

_FEW_LABELS = 16


class TextClassificationParameters(ZeroShotParameters, LabelParameters, PromptParameters):
    needs_labels: ClassVar[tuple[str, ...]] = ("multi_label", "hypothesis_template")


class TextClassification(Task[TextClassificationParameters]):
    parameters = TextClassificationParameters
    view = View(form="text-pair", result="ranking")
    capabilities = frozenset({Capability.CLASSIFY_TEXT})
    encodes_together = True
    signature = Signature(
        (column("text"), column("text_pair")), RANKING_OUTPUTS, gives="objects", optional=frozenset({"text_pair"})
    )

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self.encoder = TextEncoder(interface, folder, limits)
        self._labels = Labels.model_validate(interface.settings)
        self._is_cross_encoder = interface.settings.get("cross_encoder", False)
        if len(self._labels.labels) == 1:
            self.capabilities |= {Capability.RERANK}
        entailing = (index for index, label in enumerate(self._labels.labels) if label.lower().startswith("entail"))
        self._entailment = next(entailing, None)
        # A lone label that has a name, such as "toxic", is more likely about one text.
        is_reranker = len(self._labels.labels) == 1 and (self._is_cross_encoder or self._labels.labels == ["LABEL_0"])
        extras = {"takes_labels": self._entailment is not None, "ranks_documents": is_reranker}
        self.view = self.view.model_copy(update=extras)

    def cost(self, values: Sequence[Any], parameters: TextClassificationParameters) -> Cost:
        has_many_labels = len(parameters.candidate_labels or ()) > _FEW_LABELS
        return Cost.HEAVY if has_many_labels else super().cost(values, parameters)

    def expected_tokens(self, values: Sequence[Any], parameters: TextClassificationParameters) -> int:
        return (super().expected_tokens(values, parameters) or 0) * len(parameters.candidate_labels or [None])

    def encode(self, value: Any, parameters: TextClassificationParameters) -> Encoded:
        if parameters.candidate_labels:
            is_lone_text = isinstance(value, dict) and value.keys() == {"text"}
            return self._with_each_label(require_text(value["text"] if is_lone_text else value), parameters)
        if isinstance(value, str):
            return self.encoder.encode(value, prompt_name=parameters.prompt_name)
        if isinstance(value, QueryAndDocument):
            return replace(pair_in_chunks(self.encoder, value, parameters.prompt_name), notes=Capability.RERANK)
        if not isinstance(value, dict):
            raise InvalidInputError(f'expected a string or {{"text": ..., "text_pair": ...}}, not {json_type(value)}')
        text = value.get("text")
        pair = value.get("text_pair")
        if value.keys() - {"text", "text_pair"} or not isinstance(text, str) or not isinstance(pair, str | None):
            raise InvalidInputError('an object needs a string "text", may have a string "text_pair", and nothing else')
        # transformers reads an empty second text as none, and sentence-transformers does not.
        return self.encoder.encode(
            text, pair if self._is_cross_encoder else pair or None, prompt_name=parameters.prompt_name
        )

    def encode_together(self, values: Sequence[Any], parameters: TextClassificationParameters) -> list[Encoded]:
        if parameters.candidate_labels or set(map(type, values)) != {str}:
            return super().encode_together(values, parameters)
        return self.encoder.encode_each(values, parameters.prompt_name)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: TextClassificationParameters) -> Any:
        if encoded.notes is Capability.RERANK:  # also for a model that asks for raw scores: clients expect 0 to 1
            logit = np.max([output["logits"] for output in outputs]).astype(float)
            return (logit if parameters.function_to_apply == "none" else sigmoid(logit)).item()
        if not parameters.candidate_labels:
            return self._labels.rank(outputs[0]["logits"], parameters)
        logits = np.array([output["logits"] for output in outputs])
        if parameters.multi_label or len(logits) == 1:  # entailment against contradiction
            pairs = np.stack([logits[:, 0 if self._entailment else -1], logits[:, self._entailment]], 1)
            return parameters.ranking(softmax(pairs)[:, 1])
        return parameters.ranking(softmax(logits[:, self._entailment]))

    def similarity(self, ours: Any, theirs: Any) -> float:
        if isinstance(ours, float):
            return score_similarity(ours, theirs, is_probability=True)
        if len(self._labels.labels) == 1:
            return score_similarity(ours[0]["score"], theirs[0]["score"], self._labels.activation == "sigmoid")
        return super().similarity(ours, theirs)

    def _with_each_label(self, text: str, parameters: TextClassificationParameters) -> Encoded:
        if self._entailment is None:
            raise InvalidInputError(
                f"candidate_labels needs a model with an entailment label, as one trained on MNLI has; this one has "
                f"{quoted(self._labels.labels, 200)}"
            )
        if parameters.function_to_apply:
            raise InvalidInputError("function_to_apply does not apply to candidate_labels; see multi_label")
        if parameters.prompt_name is not None:
            raise InvalidInputError("prompt_name does not apply to candidate_labels; see hypothesis_template")
        return self.encoder.encode_beside_each(text, parameters.sentences("This example is {}."))

    def example(self) -> Any:
        if self._is_cross_encoder or self.view.ranks_documents:
            return {"text": "a funny film", "text_pair": "A comedy that never lets up."}
        return "A warm, funny film."


TASK = TextClassification
