"""Extractive question answering: the answer is a span of the context."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Encoded, Parameters, Task, View
from ortserve.tasks.common.labels import softmax
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder, positions_by_text, whole_characters

_LONGEST_ANSWER = 15  # tokens
_OVERLAP = 128  # tokens that a window shares with the next


@dataclass(frozen=True)
class _Window:
    context: str
    first: int  # where the context's tokens start in the row
    offsets: list[tuple[int, int]]  # of those tokens, in `context`


class QuestionAnswering(Task[Parameters]):
    view = View(form="example", result="spans")
    signature = Signature(
        (column("question"), column("context")),
        (column("answer"), column("score", "float32"), column("start", "int64"), column("end", "int64")),
        gives="object",
    )

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._encoder = TextEncoder(interface, folder, limits)

    def encode(self, value: Any, parameters: Parameters) -> Encoded:
        if not isinstance(value, dict) or value.keys() != {"question", "context"}:
            raise InvalidInputError('expected {"question": ..., "context": ...}, and no other keys')
        for key, text in value.items():
            if not isinstance(text, str) or not text.strip():
                raise InvalidInputError(f"{key} must be a string that is not blank")
        encoding = self._encoder.tokenize(value["question"], value["context"], offsets=True)
        special, question, context = positions_by_text(encoding)
        if not context:
            raise InvalidInputError("context has no character that the model reads")
        room = self._encoder.max_length - len(special)
        asked = question if len(question) + len(context) <= room else question[: room // 4]
        size = room - len(asked)
        overlap = min(_OVERLAP, size // 2)
        whole, offsets = self._encoder.row(encoding), encoding.offsets
        rows, windows = [], []
        for start in range(0, max(len(context) - overlap, 1), size - overlap):
            part = context[start : start + size]
            kept = sorted(special + asked + part)
            rows.append({name: array[kept] for name, array in whole.items()})
            windows.append(_Window(value["context"], kept.index(part[0]), [offsets[position] for position in part]))
        return Encoded(rows, len(asked) < len(question), windows)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: Parameters) -> Any:
        return max(map(_best_answer, outputs, encoded.notes), key=lambda answer: answer["score"])

    def example(self) -> Any:
        return {"question": "Where is the key?", "context": "Mara locked the shed and left the key under a flowerpot."}


def _best_answer(outputs: Tensors, window: _Window) -> dict[str, Any]:
    context = slice(window.first, window.first + len(window.offsets))
    starts, ends = softmax(outputs["start_logits"][context]), softmax(outputs["end_logits"][context])
    scores = starts[:, None] * sliding_window_view(np.pad(ends, (0, _LONGEST_ANSWER - 1)), _LONGEST_ANSWER)
    first, more = divmod(int(scores.argmax()), _LONGEST_ANSWER)
    start, end = whole_characters(window.context, window.offsets[first][0], window.offsets[first + more][1])
    return {"answer": window.context[start:end], "score": float(scores[first, more]), "start": start, "end": end}


TASK = QuestionAnswering
