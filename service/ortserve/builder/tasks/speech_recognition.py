"""CTC models, such as wav2vec 2.0."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ortserve.builder.sources.original import LoadedModel, Reference
from ortserve.builder.sources.pretrained import Checkpoint, open_pipeline
from ortserve.builder.tasks._audio import WINDOW_S, AudioModel, samples_of
from ortserve.builder.tasks._text import joined_punctuation
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks.speech_recognition import Alphabet


def _is_set_up_for_files(source: Source) -> bool:
    """Earlier releases served such a model as `tensor`, given a file of rows as its `samples`."""
    return (source.path / "vocab.json").exists() and not (source.samples and source.samples.is_file())


INFERRED = _is_set_up_for_files


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.endswith("ForCTC")


def load(source: Source, folder: Path) -> LoadedModel:
    audio = AudioModel(transformers.AutoModelForCTC, source, "speech-recognition")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.location, trust_remote_code=source.trust_remote_code)
    name = "transformers' automatic-speech-recognition pipeline"
    loaded = LoadedModel(
        "speech-recognition",
        {MAIN_GRAPH: audio.graph()},
        audio.recipe.model_dump()
        | _alphabet(tokenizer, audio.model.config.vocab_size).model_dump()
        | {"frame": audio.frame},
        reference=Reference(name, partial(_open_pipeline, source), audio.cases(longest_s=WINDOW_S + 1.5)),
    )
    if (source.path / "language_model").exists():
        return loaded.with_warnings(
            "its language_model/ is not used, so transcripts come from the acoustic model alone"
        )
    return loaded


def _alphabet(tokenizer: Any, size: int) -> Alphabet:
    special = {tokenizer.pad_token: "", getattr(tokenizer, "word_delimiter_token", None): " "}
    lower = str.lower if getattr(tokenizer, "do_lower_case", False) else str
    pieces = [special.get(each, lower(each)) for each in tokenizer.convert_ids_to_tokens(list(range(size)))]
    alphabet = Alphabet(pieces=pieces, joins=joined_punctuation(tokenizer))
    # The sounds of the other checks may make the model write only a few letters.
    tokens = np.random.default_rng(0).permutation(size).repeat(2)
    if alphabet.text(tokens) != tokenizer.decode(tokens.tolist()):
        raise SourceError(
            f"{type(tokenizer).__name__} does more than join characters into text, which ortserve does not support"
        )
    return alphabet


def _open_pipeline(source: Source) -> Callable[[bytes], Any]:
    pipeline = open_pipeline("automatic-speech-recognition", source)
    pipeline.type = "ctc"  # also where a language model is installed
    return lambda file: pipeline(samples_of(file), chunk_length_s=WINDOW_S)
