"""Text to token ids, with the `tokenizers` library alone."""

import os
import unicodedata
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel
from tokenizers import Encoding, Tokenizer

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, TooLargeError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Encoded, json_type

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
        self._names = [spec.name for spec in interface.graph.sequences]
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self.tokenizer.no_padding()
        # Its own truncation also builds every pairing of the pieces cut off, which is quadratic for two long texts.
        self.tokenizer.no_truncation()
        self.tokenizer.encode_special_tokens = self._settings.split_special_tokens

    @property
    def max_length(self) -> int:
        return self._settings.max_length

    def encode(self, text: str, pair: str | None = None, most_of_pair: int | None = None) -> Encoded:
        """One row, cut to fit."""
        encoding = self.tokenize(text, pair)
        row = self.row(encoding)
        if len(encoding) <= self.max_length and most_of_pair is None:
            return Encoded([row])
        kept = self.kept_positions(encoding, most_of_pair)
        return Encoded([{name: array[kept] for name, array in row.items()}], len(kept) < len(encoding))

    def tokenize(self, text: str, pair: str | None = None, offsets: bool = False) -> Encoding:
        if (chars := len(text) + len(pair or "")) > self._max_chars:
            raise TooLargeError(f"the text has {chars} characters, and max_text_chars is {self._max_chars}")
        text = self._settings.prompt + text
        # Unlike `encode`, these release the GIL.
        tokenize = self.tokenizer.encode_batch if offsets else self.tokenizer.encode_batch_fast
        encoding: Encoding = tokenize([text if pair is None else (text, pair)])[0]
        if not len(encoding):
            raise InvalidInputError("the text is empty, and this model needs at least one token")
        return encoding

    def row(self, encoding: Encoding) -> Tensors:
        columns = np.array([encoding.ids, encoding.attention_mask, encoding.type_ids], dtype=np.int64)
        row = {"input_ids": columns[0], "attention_mask": columns[1], "token_type_ids": columns[2]}
        return {name: row[name] for name in self._names}

    def kept_positions(self, encoding: Encoding, most_of_pair: int | None = None) -> list[int]:
        """The `longest_first` rule: a short text stays whole, and two long ones share the room."""
        kept, first, second = positions_by_text(encoding)
        room = max(self.max_length - len(kept), 0)
        shorter, longer = sorted((first, second[:most_of_pair]), key=len)
        share = min(len(shorter), room // 2)
        for positions, count in ((shorter, share), (longer, room - share)):
            start = 0 if self._settings.truncation_side == "right" else max(len(positions) - count, 0)
            kept += positions[start : start + count]
        return sorted(kept)


def positions_by_text(encoding: Encoding) -> list[list[int]]:
    """Of the special tokens, the first text and the second."""
    owners = encoding.sequence_ids
    return [[position for position, owner in enumerate(owners) if owner == wanted] for wanted in (None, 0, 1)]


def require_text(value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidInputError(f"expected a string, not {json_type(value)}")
    return value


def whole_characters(text: str, start: int, end: int) -> tuple[int, int]:
    """A span of tokens, without the space that some tokenizers count in, and with the accent that others strip."""
    while start < end and text[start].isspace():
        start += 1
    while end < len(text) and unicodedata.category(text[end]) == "Mn":
        end += 1
    return start, end
