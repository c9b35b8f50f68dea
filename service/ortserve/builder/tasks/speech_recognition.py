"""Whisper, and CTC models such as wav2vec 2.0 and Parakeet."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.pretrained import Checkpoint, open_pipeline, read_config
from ortserve.builder.tasks._audio import WINDOW_S, AudioModel, samples_of
from ortserve.builder.tasks._text import joined_punctuation
from ortserve.builder.tasks._whisper import load_whisper
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.errors import ConfigError, SourceError
from ortserve.tasks.speech.ctc import Alphabet

_VOCABULARY_FILES = ("vocab.json", "tokenizer.json")
OWN_KEYS = ("ignore_language_model", "generation")


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.endswith("ForCTC") or (checkpoint.generates and checkpoint.reads == "audio")


def load(source: Source, folder: Path) -> LoadedModel:
    config = read_config(source)
    if config.model_type == "whisper":
        return load_whisper(source, folder, "speech-recognition")
    if config.is_encoder_decoder:
        raise SourceError(
            f"of the speech models that generate text, ortserve serves Whisper, and not {config.model_type}"
        )
    if source.generation:
        raise ConfigError("`generation` has no effect on a CTC model; remove the key")
    if (source.path / "language_model").exists() and not source.ignore_language_model:
        raise SourceError(
            "it comes with a language_model/, which ortserve cannot use, so its transcripts would be worse than its "
            "authors'. To accept those of the acoustic model alone, set `ignore_language_model: true` in model.yaml"
        )
    if not any((source.path / name).exists() for name in _VOCABULARY_FILES):
        raise SourceError(
            "the folder has no vocab.json, so its tokens cannot be written as text; save its processor there with "
            "processor.save_pretrained(folder), or set `task: tensor` for its logits"
        )
    audio = AudioModel(transformers.AutoModelForCTC, source, "speech-recognition")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.location, trust_remote_code=source.trust_remote_code)
    name = "transformers' automatic-speech-recognition pipeline"
    return LoadedModel(
        "speech-recognition",
        {MAIN_GRAPH: audio.graph()},
        audio.recipe.model_dump()
        | _alphabet(tokenizer, audio.model.config.vocab_size).model_dump()
        | {"frame": audio.frame},
        reference=Reference(name, partial(_open_pipeline, source, audio.frame), audio.cases(longest_s=WINDOW_S + 1.5)),
    )


def _alphabet(tokenizer: Any, size: int) -> Alphabet:
    special = {tokenizer.pad_token: "", getattr(tokenizer, "word_delimiter_token", None): " "}
    lower = str.lower if getattr(tokenizer, "do_lower_case", False) else str
    pieces = [
        special.get(each, lower(each).replace("\N{LOWER ONE EIGHTH BLOCK}", " "))
        for each in tokenizer.convert_ids_to_tokens(list(range(size)))
    ]
    alphabet = Alphabet(pieces=pieces, joins=joined_punctuation(tokenizer))
    # The sounds of the other checks may make the model write only a few letters.
    tokens = np.random.default_rng(0).permutation(size).repeat(2)
    if alphabet.text(tokens) != tokenizer.decode(tokens.tolist()).strip():
        raise SourceError(
            f"{type(tokenizer).__name__} does more than join characters into text, which ortserve does not support"
        )
    return alphabet


def _open_pipeline(source: Source, frame: int) -> Callable[[bytes], Any]:
    pipeline = open_pipeline("automatic-speech-recognition", source)
    # For a model with an adapter, the pipeline counts too many frames, and repeats words where windows overlap.
    config = pipeline.model.config
    config.__class__ = type(type(config).__name__, (type(config),), {"inputs_to_logits_ratio": frame})
    pipeline.type = "ctc"  # also where a language model is installed

    def predict(file: bytes) -> Any:
        is_long = len(samples := samples_of(file)) > WINDOW_S * pipeline.feature_extractor.sampling_rate
        return {"text": pipeline(samples, chunk_length_s=WINDOW_S if is_long else 0)["text"].strip()}

    return predict
