"""Entities of whole words, each word labelled by its first token.

This is transformers' `first` aggregation, with two deliberate differences. Words are the tokenizer's own, where the
pipeline guesses them for some tokenizers and takes a comma for part of the word before it. And a long text is covered
in overlapping windows, in which each word is labelled by the window that shows the most text on both sides of it.
"""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Capability, Encoded, Task, View
from ortserve.tasks.common.labels import Labels
from ortserve.tasks.common.scoring import softmax
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder, Window, positions_by_text, require_text, windows
from ortserve.tasks.common.values import TextParameters
from ortserve.tasks.common.words import whole_characters, words_of_tokens

_NO_ENTITY = "O"
_OVERLAP = 128  # tokens that a window shares with the next; at most a quarter of it


@dataclass(frozen=True)
class _Text:
    text: str
    words: NDArray[np.int32]  # for each: its first token, start and end
    windows: list[Window]


class TokenClassification(Task[TextParameters]):
    parameters = TextParameters
    view = View(form="text", result="spans")
    capabilities = frozenset({Capability.FIND_ENTITIES})
    signature = Signature((column("text"),), (column("entities"),))

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self.encoder = TextEncoder(interface, folder, limits)
        self._labels = Labels.model_validate(interface.settings).labels

    def encode(self, value: Any, parameters: TextParameters) -> Encoded:
        encoding = self.encoder.tokenize(text := require_text(value), offsets=True)
        special, tokens, _ = positions_by_text(encoding)
        size = self.encoder.max_length - len(special)
        rows, parts = windows(self.encoder.row(encoding), special, tokens, size, min(_OVERLAP, size // 4))
        words = words_of_tokens(text, encoding, tokens)
        spans = [(index, word.start, word.end) for index, word in enumerate(words) if word.first_token == index]
        return Encoded(rows, notes=_Text(text, np.array(spans, np.int32).reshape(-1, 3), parts))

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: TextParameters) -> Any:
        notes: _Text = encoded.notes
        labels, scores = _token_labels(outputs, notes.windows)
        groups: list[tuple[str, list[list[int]]]] = []
        for word in notes.words.tolist():
            label = self._labels[labels[word[0]]]
            kind = label[2:] if label.startswith(("B-", "I-")) else label
            if label.startswith("B-") or not groups or groups[-1][0] != kind:
                groups.append((kind, []))
            groups[-1][1].append(word)
        entities = []
        for kind, words in groups:
            start, end = whole_characters(notes.text, words[0][1], words[-1][2])
            if kind != _NO_ENTITY and start < end:
                score = fmean(scores[token] for token, _, _ in words)
                entities.append(
                    {"label": kind, "word": notes.text[start:end], "score": score, "start": start, "end": end}
                )
        return entities

    def example(self) -> Any:
        return "Marie Curie moved from Warsaw to Paris to study at the Sorbonne."


def _token_labels(outputs: list[Tensors], parts: list[Window]) -> tuple[list[int], list[float]]:
    """Each window takes over from the one before it in the middle of their overlap."""
    labels: list[int] = []
    scores: list[float] = []
    for output, window in zip(outputs, parts, strict=True):
        handover = (window.start + len(labels)) // 2
        probabilities = softmax(output["logits"][window.in_row][handover - window.start :])
        labels[handover:] = probabilities.argmax(-1).tolist()
        scores[handover:] = probabilities.max(-1).tolist()
    return labels, scores


TASK = TokenClassification
