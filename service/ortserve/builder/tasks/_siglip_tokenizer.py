"""SigLIP's tokenizer exists only in Python, so this builds its equal for the `tokenizers` library."""

import re
import string
from typing import Any

import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors


def with_tokenizer_json(tokenizer: Any) -> Any:
    """Any other tokenizer is returned as it is."""
    if type(tokenizer).__name__ != "SiglipTokenizer":
        return tokenizer
    model_proto = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
    pieces = model_proto.FromString(tokenizer.sp_model.serialized_model_proto())
    vocabulary = [(each.piece, each.score) for each in pieces.pieces]
    built = Tokenizer(models.Unigram(vocabulary, tokenizer.unk_token_id, pieces.trainer_spec.byte_fallback))
    table = pieces.normalizer_spec.precompiled_charsmap
    built.normalizer = normalizers.Sequence(
        [
            *[normalizers.Lowercase()] * tokenizer.do_lower_case,
            normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""),
            *([normalizers.Precompiled(table)] if table else []),
            normalizers.Replace(Regex(r"[\s▁]+"), " "),
            normalizers.Strip(),
        ]
    )
    built.pre_tokenizer = pre_tokenizers.Metaspace()
    end = tokenizer.eos_token
    built.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, tokenizer.eos_token_id)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=built, model_max_length=tokenizer.model_max_length, **tokenizer.special_tokens_map
    )
