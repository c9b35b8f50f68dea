"""Whole words, for the tasks that answer with spans of a text."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenizers import Encoding


@dataclass(slots=True)
class Word:
    first_token: int  # counted among the text's own tokens
    start: int
    end: int


def words_of_tokens(text: str, encoding: Encoding, positions: Sequence[int]) -> list[Word]:
    """For each of the text's tokens, at `positions` of `encoding`, the word that it is part of.

    Words are the tokenizer's. They also end at white space, since some tokenizers take a whole text for one word.
    """
    numbers = encoding.word_ids
    offsets = encoding.offsets
    words: list[Word] = []
    has_ink = False  # the last word is more than white space
    for index, position in enumerate(positions):
        start, end = offsets[position]
        word = words[-1] if index and numbers[position] == numbers[positions[index - 1]] else None
        if word and ((word.start < word.end and not has_ink) or not _has_space(text[word.end - 1 : start + 1])):
            has_ink = has_ink or bool(text[word.end : end].strip())
            word.end = max(word.end, end)
        else:
            has_ink = bool(text[start:end].strip())
            word = Word(index, start, end)
        words.append(word)
    return words


def whole_characters(text: str, start: int, end: int) -> tuple[int, int]:
    """A span of tokens, without the space that some tokenizers count in, and with the accent that others strip."""
    while start < end and text[start].isspace():
        start += 1
    while end < len(text) and unicodedata.category(text[end]) == "Mn":
        end += 1
    return start, end


def _has_space(piece: str) -> bool:
    return any(map(str.isspace, piece))


def closed_up(text: str, joins: Iterable[str]) -> str:
    """`joins` are the spaced forms of punctuation that a tokenizer closes up when it decodes."""
    for spaced in joins:
        text = text.replace(spaced, spaced.strip())
    return text
