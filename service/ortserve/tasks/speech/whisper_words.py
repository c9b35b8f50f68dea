"""Groups Whisper's tokens into words, with punctuation attached where transformers attaches it."""

import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_OPENING = "\"'“¡¿([{-"
_CLOSING = "\"'.。,，!！?？:：”)]}、"  # noqa: RUF001
_WITHOUT_SPACES = {"chinese", "japanese", "thai", "lao", "myanmar", "cantonese"}
_MOST_TOKENS_OF_A_CHARACTER = 4


@dataclass
class Word:
    text: str
    first: int  # the indices of the word's first and last token
    last: int

    def extend(self, following: "Word") -> None:
        self.text += following.text
        self.last = following.last


def words_of(tokens: list[int], decode: Callable[[list[int]], str], language: str | None) -> list[Word]:
    parts: list[Word] = []
    for piece in _pieces(tokens, decode):
        is_new = piece.text.startswith(" ") or piece.text.strip() in string.punctuation or language in _WITHOUT_SPACES
        if is_new or not parts:
            parts.append(piece)
        else:
            parts[-1].extend(piece)
    words: list[Word] = []
    is_open = False
    for part in parts:
        if words and (is_open or part.text in _CLOSING):
            words[-1].extend(part)
        else:
            words.append(part)
        is_open = part.text.startswith(" ") and part.text.strip() in _OPENING
    return words


def _pieces(tokens: list[int], decode: Callable[[list[int]], str]) -> Iterator[Word]:
    """Groups tokens into whole characters, since a token may hold only some of a character's bytes."""
    first = 0
    for last in range(len(tokens)):
        text = decode(tokens[first : last + 1])
        may_go_on = last + 1 < min(len(tokens), first + _MOST_TOKENS_OF_A_CHARACTER)
        if not (text.endswith("\N{REPLACEMENT CHARACTER}") and may_go_on):
            yield Word(text, first, last)
            first = last + 1
