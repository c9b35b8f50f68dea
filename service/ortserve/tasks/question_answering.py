"""Extractive question answering: the answer is a span of the context.

Windows and scores are those of transformers 4.57's pipeline. There are two deliberate differences. An answer ends at
whole words even where a window ends inside one. And an answer that several windows hold gets its best score, where the
pipeline adds them up.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Capability, Encoded, Question, Task, View
from ortserve.tasks.common.scoring import softmax
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder, Window, positions_by_text, windows
from ortserve.tasks.common.values import TextParameters
from ortserve.tasks.common.words import whole_characters, words_of_tokens

LONGEST_ANSWER = 15  # tokens
OVERLAP = 128  # tokens that a window shares with the next; at most half of the model's length
_SPARE_SPANS = 10  # candidates per window, besides two for each answer, since spans of the same words merge
SPANS_PER_WINDOW = 2 + _SPARE_SPANS


@dataclass(frozen=True)
class _Context:
    text: str
    word_spans: NDArray[np.int32]  # for each token, the start and end of its word
    windows: list[Window]
    most_answers: int | None  # for a list of answers, in place of the best one


class QuestionAnswering(Task[TextParameters]):
    parameters = TextParameters
    view = View(form="example", result="spans")
    capabilities = frozenset({Capability.ANSWER})
    signature = Signature(
        (column("question"), column("context")),
        (column("answer"), column("score", "float32"), column("start", "int64"), column("end", "int64")),
        gives="object",
    )

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self.encoder = TextEncoder(interface, folder, limits)

    def encode(self, value: Any, parameters: TextParameters) -> Encoded:
        most_answers = None
        if isinstance(value, Question):
            most_answers = value.most_answers
            value = {"question": value.question, "context": value.context}
        if not isinstance(value, dict) or value.keys() != {"question", "context"}:
            raise InvalidInputError('expected {"question": ..., "context": ...}, and no other keys')
        for key, text in value.items():
            if not isinstance(text, str) or not text.strip():
                raise InvalidInputError(f"{key} must be a string that is not blank")
        encoding = self.encoder.tokenize(value["question"], value["context"], offsets=True)
        special, question, context = positions_by_text(encoding)
        if not context:
            raise InvalidInputError("context has no character that the model reads")
        room = self.encoder.max_length - len(special)
        overlap = min(OVERLAP, self.encoder.max_length // 2)
        # A long question is cut, so that each window still has a quarter that is new.
        fits = len(question) + len(context) <= room
        asked = question if fits else question[: max(room - overlap * 4 // 3 - 1, 0)]
        size = room - len(asked)
        rows, parts = windows(self.encoder.row(encoding), special + asked, context, size, min(overlap, size - 1))
        spans = [(word.start, word.end) for word in words_of_tokens(value["context"], encoding, context)]
        notes = _Context(value["context"], np.array(spans, np.int32), parts, most_answers)
        return Encoded(rows, len(asked) < len(question), notes)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: TextParameters) -> Any:
        """Within a window, spans with the same words in any letter case add up their scores. The best window counts."""
        context: _Context = encoded.notes
        answers: dict[str, dict[str, Any]] = {}
        count = 2 * (context.most_answers or 1) + _SPARE_SPANS
        for row, output, window in zip(encoded.rows, outputs, context.windows, strict=True):
            in_window: dict[str, dict[str, Any]] = {}
            for first, last, score in _best_spans(output, window, self._no_answer_positions(row), count):
                span = context.word_spans[first, 0], context.word_spans[last, 1]
                start, end = whole_characters(context.text, *map(int, span))
                found = {"answer": context.text[start:end], "score": 0.0, "start": start, "end": end}
                in_window.setdefault(context.text[start:end].lower(), found)["score"] += score
            for words, found in in_window.items():
                answers[words] = max(answers.get(words, found), found, key=lambda answer: answer["score"])
        ranked = sorted(answers.values(), key=lambda answer: -answer["score"])
        return ranked[: context.most_answers] if context.most_answers else ranked[0]

    def _no_answer_positions(self, row: Tensors) -> NDArray[np.bool_]:
        """Marks the [CLS] token, at which a model points when a window does not hold the answer."""
        ids = row["input_ids"]
        return np.asarray(ids == self.interface.settings.get("cls_id", ids[0]))  # bundles of format 1 do not state it

    def example(self) -> Any:
        return {"question": "Where is the key?", "context": "Mara locked the shed and left the key under a flowerpot."}


def _best_spans(
    outputs: Tensors, window: Window, no_answer: NDArray[np.bool_], count: int
) -> list[tuple[int, int, float]]:
    """The best `count` spans of a window, each as its first and last token in the whole context, and its score."""
    competes = no_answer.copy()
    competes[window.in_row] = True
    starts, ends = (
        softmax(np.where(competes, outputs[name], -np.inf))[window.in_row] for name in ("start_logits", "end_logits")
    )
    scores = starts[:, None] * sliding_window_view(np.pad(ends, (0, LONGEST_ANSWER - 1)), LONGEST_ANSWER)
    best = [divmod(int(index), LONGEST_ANSWER) for index in np.argsort(-scores, None, "stable")[:count]]
    return [
        (window.start + first, window.start + first + more, float(scores[first, more]))
        for first, more in best
        if first + more < len(ends)
    ]


TASK = QuestionAnswering
