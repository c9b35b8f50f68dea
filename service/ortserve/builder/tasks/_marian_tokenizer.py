"""Marian's tokenizer, which transformers has only in Python, in the form that the server reads."""

import shutil
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

_PIECES_FILE = "source.spm"
_ANSWER_TOKENIZER_FILE = "answer_tokenizer.json"


def adapt_marian(tokenizer: Any, folder: Path) -> dict[str, Any]:
    """Gives `tokenizer` a `backend_tokenizer`, writes its files into the bundle, and returns the task's settings."""
    tokenizer.backend_tokenizer = _of_pieces(tokenizer, tokenizer.encoder)
    shutil.copyfile(tokenizer.spm_files[0], folder / _PIECES_FILE)
    vocabulary = tokenizer.target_encoder if tokenizer.separate_vocabs else tokenizer.encoder
    _of_pieces(tokenizer, vocabulary).save(str(folder / _ANSWER_TOKENIZER_FILE), pretty=False)
    return {"pieces_file": _PIECES_FILE, "answer_tokenizer_file": _ANSWER_TOKENIZER_FILE, "strips": True}


def _of_pieces(tokenizer: Any, vocabulary: dict[str, int]) -> Tokenizer:
    result = Tokenizer(models.WordLevel(vocabulary, unk_token=str(tokenizer.unk_token)))
    result.add_special_tokens([AddedToken(each, normalized=False) for each in tokenizer.all_special_tokens])
    result.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    end = str(tokenizer.eos_token)
    result.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, tokenizer.eos_token_id)])
    result.decoder = decoders.Metaspace(prepend_scheme="never")
    return result
