"""Text to token ids, with the `tokenizers` library alone."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel
from tokenizers import Encoding, Tokenizer
from tokenizers.normalizers import Normalizer

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, TooLargeError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.pieces import PieceNormalizer
from ortserve.tasks.common.prompts import ChatTemplate, Prompt
from ortserve.tasks.common.values import Encoded, json_type

TOKENIZER_FILE = "tokenizer.json"
PROMPT_LENGTH = "prompt_length"  # an input of graphs that leave the prompt out of pooling

_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_CHARS_PER_TOKEN = 8  # twice the usual
_MOST_CHARS_PER_TOKEN = 32
_SPARE_TOKENS = 32

# The tokenizers library's thread pool would compete with the model for cores, just to tokenise a few texts.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


class Filler(BaseModel):
    """Tokens that follow a short text, such as the masks with which ColBERT expands a query."""

    length: int  # of the shortest row
    token_id: int
    is_attended: bool


class TextSettings(BaseModel):
    max_length: int  # in tokens, special ones included
    truncation_side: Literal["left", "right"] = "right"
    prompt: Prompt = Prompt()  # the default
    prompts: dict[str, Prompt] = {}
    split_special_tokens: bool = False
    filler: Filler | None = None
    tokenizer_file: str = TOKENIZER_FILE
    pieces_file: str | None = None  # see `PieceNormalizer`
    graph: str | None = None  # the graph that runs the rows, if not the first


class TextEncoder:
    def __init__(
        self, interface: Interface, folder: Path, limits: InputLimits, like: "TextEncoder | None" = None
    ) -> None:
        """`like` is another encoder of the bundle, with which to share a tokenizer: one can take hundreds of MB."""
        self._max_chars = limits.max_text_chars
        self._settings = TextSettings.model_validate(interface.settings)
        self._graph = self._settings.graph or next(iter(interface.graphs))
        self._names = [spec.name for spec in interface.graphs[self._graph].sequences]
        self._takes_prompt_length = any(spec.name == PROMPT_LENGTH for spec in interface.graphs[self._graph].inputs)
        shared = like if like and like._settings.tokenizer_file == self._settings.tokenizer_file else None
        file = folder / self._settings.tokenizer_file
        self.tokenizer: Tokenizer = (
            shared.tokenizer if shared else read_tokenizer(file, self._settings.split_special_tokens)
        )
        if pieces_file := self._settings.pieces_file:
            self.tokenizer.normalizer = Normalizer.custom(PieceNormalizer(folder / pieces_file))

    @property
    def max_length(self) -> int:
        return self._settings.max_length

    @property
    def truncation_side(self) -> str:
        return self._settings.truncation_side

    def encode(
        self, text: str, pair: str | None = None, most_of_pair: int | None = None, prompt_name: str | None = None
    ) -> Encoded:
        """One row, cut to fit."""
        prompt = self.prompt(prompt_name)
        if prompt.template:
            encoded = self._in_template(prompt.template, text, pair, most_of_pair)
        else:
            self.require_size(text, pair)
            # Which of two texts is the longer decides how both are cut, so one of them stays whole.
            if pair is not None and len(pair) > len(text):
                if most_of_pair is None or self.truncation_side == "right":  # otherwise the pair's start is needed too
                    pair = self._enough_of(pair, beside=prompt.text + text)
            else:
                text = self._enough_of(text, beside=pair or "")
            row = self.row(encoding := self.tokenize(text, pair, prefix=prompt.text))
            if len(encoding) <= self.max_length and most_of_pair is None:
                encoded = Encoded([row])
            else:
                kept = self._kept_positions(encoding, most_of_pair)
                encoded = Encoded([{name: array[kept] for name, array in row.items()}], len(kept) < len(encoding))
        if self._takes_prompt_length:
            encoded.rows[0][PROMPT_LENGTH] = np.array(prompt.tokens, np.int64)
        encoded.graph = self._graph
        return encoded

    def encode_each(self, texts: Sequence[str], prompt_name: str | None = None) -> list[Encoded]:
        """The same as `encode` for each, with one call to the tokenizer for all the ordinary ones."""
        prompt = self.prompt(prompt_name)
        longest = min(_CHARS_PER_TOKEN * self.max_length, self._max_chars)
        if prompt.template or self._takes_prompt_length or max(map(len, texts)) >= longest:
            return [self.encode(text, prompt_name=prompt_name) for text in texts]
        encodings = self.tokenizer.encode_batch_fast([prompt.text + text for text in texts])
        most = self.max_length
        return [
            Encoded([self.row(encoding)], graph=self._graph)
            if 0 < len(encoding) <= most
            else self.encode(text, prompt_name=prompt_name)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def encode_beside_each(self, text: str, others: Sequence[str]) -> Encoded:
        """A row for the text paired with each of the others. Only the text is cut."""
        self.require_size(text)
        text = self._enough_of(text)
        rows = []
        truncated = False
        if len(text) > _MOST_CHARS_PER_TOKEN * self.max_length:  # it has no spaces, and would be slow for each row
            text = self._part_with(text, self.max_length + _SPARE_TOKENS)
        for other in others:
            row = self.row(encoding := self.tokenize(text, other))
            special, first, second = positions_by_text(encoding)
            if (room := self.max_length - len(special) - len(second)) < 1:
                raise InvalidInputError(f"{quoted(other)} leaves no room for the text in {self.max_length} tokens")
            kept = first[:room] if self.truncation_side == "right" else first[-room:]
            rows.append({name: array[sorted(special + kept + second)] for name, array in row.items()})
            truncated |= len(kept) < len(first)
        return Encoded(rows, truncated)

    def _part_with(self, text: str, tokens: int) -> str:
        offsets = self.tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
        if len(offsets) <= tokens:
            return text
        return text[: offsets[tokens][1]] if self.truncation_side == "right" else text[offsets[-tokens][0] :]

    def tokenize(self, text: str, pair: str | None = None, offsets: bool = False, prefix: str = "") -> Encoding:
        self.require_size(text, pair)
        text = prefix + text
        # Unlike `encode`, these release the GIL.
        tokenize = self.tokenizer.encode_batch if offsets else self.tokenizer.encode_batch_fast
        encoding: Encoding = tokenize([text if pair is None else (text, pair)])[0]
        if not len(encoding) and not self._settings.filler:
            raise InvalidInputError("the text is empty, and this model needs at least one token")
        return encoding

    def row(self, encoding: Encoding) -> Tensors:
        if filler := self._settings.filler:
            encoding.pad(filler.length, pad_id=filler.token_id)
        row = {name: np.array(getattr(encoding, _ENCODING_FIELDS[name]), np.int64) for name in self._names}
        if filler and filler.is_attended:
            row["attention_mask"].fill(1)
        return row

    def prompt(self, name: str | None) -> Prompt:
        prompts = self._settings.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none; add some under `prompts` in model.yaml"
            raise InvalidInputError(
                f"prompt_name is {quoted(name)}, but there is no such prompt; the model has {known}"
            )
        return self._settings.prompt if name is None else prompts[name]

    def _enough_of(self, text: str, beside: str = "") -> str:
        """Cuts a long text to a part that still has more tokens than fit, and more than `beside` has.

        A long text then costs no more to tokenise than a short one.
        """
        if len(text) < _CHARS_PER_TOKEN * self.max_length:
            return text
        tokens = max(self.max_length, len(beside.encode())) + _SPARE_TOKENS
        size = _CHARS_PER_TOKEN * tokens
        while 2 * size < len(text):
            # Cut at a space, since the tokens of a word may depend on all of it.
            from_start = self.truncation_side == "right"
            part = text[:size].rpartition(" ")[0] if from_start else text[-size:].partition(" ")[2]
            if len(self.tokenizer.encode_batch_fast([part], add_special_tokens=False)[0]) >= tokens:
                return part
            size *= 4
        return text

    def require_size(self, text: str, pair: str | None = None) -> None:
        if (chars := len(text) + len(pair or "")) > self._max_chars:
            raise TooLargeError(f"the text has {chars} characters, and max_text_chars is {self._max_chars}")

    def _in_template(self, template: ChatTemplate, text: str, pair: str | None, most_of_pair: int | None) -> Encoded:
        self.require_size(text, pair)
        if pair is None and 1 in template.parts:
            raise InvalidInputError('this model scores a pair; send {"text": <query>, "text_pair": <document>}')
        document = pair or ""
        if most_of_pair:
            offsets = self.tokenizer.encode_batch([document], add_special_tokens=False)[0].offsets
            document = document[: offsets[most_of_pair - 1][1]] if len(offsets) > most_of_pair else document
        row = self.row(
            self.tokenizer.encode_batch_fast(
                [self._enough_of(template.filled(text, document))], add_special_tokens=False
            )[0]
        )
        length = len(row["input_ids"])
        limit = self.max_length
        kept = slice(limit) if self.truncation_side == "right" else slice(-limit, None)
        row = {name: array[kept].copy() for name, array in row.items()}
        if length >= limit and (ending := template.ending[-limit:]):
            row["input_ids"][-len(ending) :] = ending
        return Encoded([row], length > limit or len(document) < len(pair or ""))

    def _kept_positions(self, encoding: Encoding, most_of_pair: int | None = None) -> list[int]:
        """The `longest_first` rule: a short text stays whole, and two long ones share the room."""
        kept, first, second = positions_by_text(encoding)
        room = max(self.max_length - len(kept), 0)
        shorter, longer = sorted((first, second[:most_of_pair]), key=len)
        share = min(len(shorter), room // 2)
        for positions, count in ((shorter, share), (longer, room - share)):
            start = 0 if self.truncation_side == "right" else max(len(positions) - count, 0)
            kept += positions[start : start + count]
        return sorted(kept)


def read_tokenizer(file: Path, split_special_tokens: bool = False) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_padding()
    # The library's truncation also builds every pairing of the pieces cut off, which is quadratic for two long texts.
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = split_special_tokens
    return tokenizer


def positions_by_text(encoding: Encoding) -> list[list[int]]:
    """Three lists of positions: those of the special tokens, of the first text and of the second."""
    owners = encoding.sequence_ids
    return [[position for position, owner in enumerate(owners) if owner == wanted] for wanted in (None, 0, 1)]


class Window(NamedTuple):
    start: int  # the index of the window's first token in the whole text
    in_row: slice  # where the window's tokens are in its row


def windows(
    whole: Tensors, fixed: list[int], tokens: list[int], size: int, overlap: int
) -> tuple[list[Tensors], list[Window]]:
    """Rows that each hold the `fixed` positions of `whole`, and the next `size` of `tokens`."""
    rows = []
    parts = []
    for start in range(0, max(len(tokens) - overlap, 1), size - overlap):
        part = tokens[start : start + size]
        kept = sorted(fixed + part)
        first = kept.index(part[0]) if part else 0
        rows.append({name: array[kept] for name, array in whole.items()})
        parts.append(Window(start, slice(first, first + len(part))))
    return rows, parts


def require_text(value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidInputError(f"expected a string, not {json_type(value)}")
    return value
