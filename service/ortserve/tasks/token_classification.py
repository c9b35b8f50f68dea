"""Entities of whole words, each word labelled by its first token."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Encoded, Parameters, Task, View
from ortserve.tasks.common.labels import Labels, softmax
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder, require_text, whole_characters

_NO_ENTITY = "O"


@dataclass(slots=True)
class _Word:
    position: int  # of its first token in the row
    start: int
    end: int


class TokenClassification(Task[Parameters]):
    view = View(form="text", result="spans")
    signature = Signature((column("text"),), (column("entities"),))

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._encoder = TextEncoder(interface, folder, limits)
        self._labels = Labels.model_validate(interface.settings).labels

    def encode(self, value: Any, parameters: Parameters) -> Encoded:
        encoding = self._encoder.tokenize(require_text(value), offsets=True)
        kept, numbers, offsets = self._encoder.kept_positions(encoding), encoding.word_ids, encoding.offsets
        words: dict[int, _Word] = {}
        for position, original in enumerate(kept):
            if (number := numbers[original]) is not None:
                words.setdefault(number, _Word(position, *offsets[original])).end = offsets[original][1]
        row = {name: array[kept] for name, array in self._encoder.row(encoding).items()}
        return Encoded([row], len(kept) < len(encoding), (value, list(words.values())))

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: Parameters) -> Any:
        text, words = encoded.notes
        probabilities = softmax(outputs[0]["logits"])
        labels, scores = probabilities.argmax(-1), probabilities.max(-1)
        groups: list[tuple[str, list[_Word]]] = []
        for word in words:
            label = self._labels[labels[word.position]]
            kind = label[2:] if label.startswith(("B-", "I-")) else label
            if label.startswith("B-") or not groups or groups[-1][0] != kind:
                groups.append((kind, []))
            groups[-1][1].append(word)
        entities = []
        for kind, members in groups:
            start, end = whole_characters(text, members[0].start, members[-1].end)
            if kind != _NO_ENTITY and start < end:
                score = fmean(scores[word.position] for word in members)
                entities.append({"label": kind, "word": text[start:end], "score": score, "start": start, "end": end})
        return entities

    def example(self) -> Any:
        return "Marie Curie moved from Warsaw to Paris to study at the Sorbonne."


TASK = TokenClassification
