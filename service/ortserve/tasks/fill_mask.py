"""The likeliest tokens for each mask in a text."""

from pathlib import Path
from typing import Any

import numpy as np

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, TooLargeError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Capability, Cost, Encoded, MaskedText, Task, View
from ortserve.tasks.common.labels import RankingParameters
from ortserve.tasks.common.scoring import softmax
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder, require_text
from ortserve.tasks.common.values import TextParameters
from ortserve.tasks.common.words import closed_up

_MOST_MASKS = 64  # each runs as a row of its own
_MOST_TOKENS = 1000  # the limit on `top_k`, since each result repeats the whole text


class FillMaskParameters(RankingParameters, TextParameters):
    pass


class FillMask(Task[FillMaskParameters]):
    parameters = FillMaskParameters
    view = View(form="example", result="ranking", label_key="token_str")
    capabilities = frozenset({Capability.FILL_MASK})
    signature = Signature((column("text"),), (column("predictions"),))
    least_cost = Cost.LIGHT  # decoding takes a softmax over the vocabulary, and writes `top_k` texts

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self.encoder = TextEncoder(interface, folder, limits)
        self._mask = interface.settings["mask_token"]
        self._pad_id = interface.settings["pad_id"]
        self._mask_id = interface.settings["mask_id"]
        self._joins = interface.settings["joins"]

    def encode(self, value: Any, parameters: FillMaskParameters) -> Encoded:
        if parameters.top_k > _MOST_TOKENS:
            raise TooLargeError(f"top_k is {parameters.top_k}, and fill-mask returns at most {_MOST_TOKENS} tokens")
        text, targets = value if isinstance(value, MaskedText) else (require_text(value), None)
        encoded = self.encoder.encode(text)
        (row,) = encoded.rows
        positions = np.flatnonzero(row["input_ids"] == self._mask_id)
        if encoded.truncated and len(positions) < text.count(self._mask):
            limit = self.encoder.max_length
            raise InvalidInputError(f"a {self._mask} lies beyond the model's {limit} tokens; shorten the text")
        if not len(positions):
            raise InvalidInputError(f"the text has no mask; write {self._mask} where a token should be filled in")
        if len(positions) > _MOST_MASKS:
            raise TooLargeError(f"the text has {len(positions)} masks, and the limit is {_MOST_MASKS}")
        rows = [row | {"position": np.array(each, np.int64)} for each in positions]
        return Encoded(rows, encoded.truncated, None if targets is None else sorted(set(map(self._token, targets))))

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: FillMaskParameters) -> Any:
        """As in transformers, several masks give a list for each, whose sequences keep the special tokens."""
        alone = len(outputs) == 1
        rankings = [
            self._ranking(row, output["logits"], parameters.top_k, alone, encoded.notes)
            for row, output in zip(encoded.rows, outputs, strict=True)
        ]
        return rankings[0] if alone else rankings

    def example(self) -> Any:
        return f"Paris is the {self._mask} of France."

    def difference(self, ours: Any, theirs: Any) -> str | None:
        if isinstance(ours[0], dict):
            return super().difference(ours, theirs)
        return next(filter(None, map(self.difference, ours, theirs)), None)

    def similarity(self, ours: Any, theirs: Any) -> float:
        return super().similarity(ours, theirs) if self._is_ranking(ours) else min(map(self.similarity, ours, theirs))

    def _token(self, word: str) -> int:
        """As in transformers, a word that is not in the vocabulary stands for its first token."""
        tokenizer = self.encoder.tokenizer
        known = tokenizer.token_to_id(word)
        ids: list[int] = tokenizer.encode(word, add_special_tokens=False).ids if known is None else [known]
        if not ids:
            raise InvalidInputError(f"the target {quoted(word)} has no character that the model reads")
        return ids[0]

    def _ranking(
        self, row: Tensors, logits: Any, top_k: int, skip_special: bool, targets: list[int] | None
    ) -> list[dict[str, Any]]:
        """`targets` is None unless the input was a `MaskedText`."""
        scores = softmax(logits)
        ids = row["input_ids"].copy()
        ranking = []
        best = np.array(targets) if targets else np.argpartition(-scores, min(top_k, len(scores)) - 1)[:top_k]
        for token in best[np.argsort(-scores[best], kind="stable")][:top_k].tolist():
            ids[row["position"]] = token
            sequence = self._text(ids[ids != self._pad_id].tolist(), skip_special)
            ranking.append(
                {"token_str": self._text([token], False), "score": float(scores[token]), "sequence": sequence}
                | ({} if targets is None else {"token": token})
            )
        return ranking

    def _text(self, ids: list[int], skip_special: bool) -> str:
        return closed_up(self.encoder.tokenizer.decode(ids, skip_special), self._joins)


TASK = FillMask
