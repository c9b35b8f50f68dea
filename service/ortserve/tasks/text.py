"""Text to token ids, with the `tokenizers` library alone."""

import os
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel
from tokenizers import Tokenizer

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, TooLargeError
from ortserve.tasks.base import Encoded

TOKENIZER_FILE = "tokenizer.json"

# Its thread pool would compete with the model for cores, to tokenise one text at a time.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


class TextSettings(BaseModel):
    max_length: int  # in tokens, special ones included
    truncation_side: Literal["left", "right"] = "right"
    prompt: str = ""
    split_special_tokens: bool = False


class TextEncoder:
    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        self._max_chars = limits.max_text_chars
        self._settings = TextSettings.model_validate(interface.settings)
        self._names = [spec.name for spec in interface.inputs]
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self._tokenizer.no_padding()
        # Its own truncation also builds every pairing of the pieces cut off, which is quadratic for two long texts.
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = self._settings.split_special_tokens

    def encode(self, text: str, pair: str | None = None) -> Encoded:
        if (chars := len(text) + len(pair or "")) > self._max_chars:
            raise TooLargeError(f"the text has {chars} characters, and max_text_chars is {self._max_chars}")
        text = self._settings.prompt + text
        # Unlike `encode`, this skips offsets and releases the GIL. transformers too reads an empty second text as none.
        (encoding,) = self._tokenizer.encode_batch_fast([(text, pair) if pair else text])
        if not len(encoding):
            raise InvalidInputError("the text is empty, and this model needs at least one token")
        columns = np.array([encoding.ids, encoding.attention_mask, encoding.type_ids], dtype=np.int64)
        truncated = len(encoding) > self._settings.max_length
        if truncated:
            columns = columns[:, self._kept_positions(encoding.sequence_ids)]
        row = {"input_ids": columns[0], "attention_mask": columns[1], "token_type_ids": columns[2]}
        return Encoded({name: row[name] for name in self._names}, truncated)

    def _kept_positions(self, sequence_ids: list[int | None]) -> list[int]:
        """The `longest_first` rule: a short text stays whole, and two long ones share the room."""
        special, first, second = (
            [position for position, owner in enumerate(sequence_ids) if owner == wanted] for wanted in (None, 0, 1)
        )
        room = max(self._settings.max_length - len(special), 0)
        shorter, longer = sorted((first, second), key=len)
        kept = special
        share = min(len(shorter), room // 2)
        for positions, count in ((shorter, share), (longer, room - share)):
            start = 0 if self._settings.truncation_side == "right" else len(positions) - count
            kept += positions[start : start + count]
        return sorted(kept)
