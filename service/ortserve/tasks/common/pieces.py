"""Marian's tokenizer cuts a text with SentencePiece, but numbers the pieces by a vocabulary of its own."""

import re
from pathlib import Path

from tokenizers import NormalizedString, Regex

_LANGUAGE_CODE = re.compile(r"(>>.*?<<)?(.*)", re.DOTALL)  # as in ">>fr<< Hello", for a model of several languages
_EVERYTHING = Regex(r"[\s\S]+")


class PieceNormalizer:
    """For the tokenizers library. It replaces a text by its pieces, with spaces between them."""

    def __init__(self, file: Path) -> None:
        import sentencepiece  # few models need it

        self._model = sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes())

    def normalize(self, text: NormalizedString) -> None:
        parts = _LANGUAGE_CODE.fullmatch(text.normalized)
        assert parts
        text.replace(_EVERYTHING, " ".join([parts[1] or "", *self._model.encode(parts[2], out_type=str)]))
