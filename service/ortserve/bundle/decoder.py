"""The part of bundle.json that describes a decoder, and the form of a generating graph's rows and outputs.

Such a graph is two files. The encoder gives the keys and values that the decoder's cross-attention reads, as
[batch, length, 2 * layers * heads * head_width]. The decoder takes one token of each sequence, and its cache.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

# A row has these besides the encoder's inputs.
START = "start"  # the tokens that the decoder is given
OPTIONS = "options"
UNKNOWN_LANGUAGE = -1  # in Whisper's `START`, where the language that it detects goes

# A row's outputs.
LOGITS = "logits"  # of the token after `START`, for a row that asks for no new tokens. Probes are such rows
TOKENS = "tokens"  # `START`, and then the new ones
SCORE = "score"  # NaN if the model's numbers were. For Whisper, the new tokens' mean log probability
NO_SPEECH = "no_speech"  # Whisper's probability that nobody speaks
TOKEN_FRAMES = "token_frames"  # for each new token, the frame of the encoder at which it ends

# The decoder's inputs, besides its two caches. Each has one number for each sequence.
LAST_TOKEN = "token"
POSITION = "position"
SOURCE_LENGTH = "source_length"


class Options(NamedTuple):
    max_new_tokens: int
    beams: int = 1
    timestamps: int = 0  # whether Whisper writes them
    aligned_frames: int = 0  # of the encoder, among which `TOKEN_FRAMES` are found. 0 if they are not wanted

    @classmethod
    def of(cls, row: dict[str, NDArray[Any]]) -> "Options":
        return cls(*row[OPTIONS].tolist())

    def with_start(self, start: list[int]) -> dict[str, NDArray[Any]]:
        return {START: np.array(start, np.int64), OPTIONS: np.array(self, np.int64)}


class Rules(BaseModel, frozen=True):
    """A model's generation settings, under transformers' names."""

    decoder_start_token_id: int
    eos_token_id: tuple[int, ...]
    max_new_tokens: int
    num_beams: int = 1
    min_new_tokens: int = 0
    length_penalty: float = 1
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    renormalize_logits: bool = False


class WhisperRules(BaseModel, frozen=True):
    no_timestamps_token_id: int  # the one before it means "no speech", and those after it are the timestamps
    max_initial_timestamp_index: int | None = None
    language_ids: tuple[int, ...] = ()
    median_filter_width: int = 7
    alignment_heads: tuple[tuple[int, int], ...] = ()  # layer and head. Their attention is the decoder's third output


class DecoderSpec(BaseModel, frozen=True):
    layers: int
    heads: int
    head_width: int
    positions: int  # the longest sequence
    source_length: int | None  # of the encoder's output, unless that is the input's length
    rules: Rules
    whisper: WhisperRules | None = None

    def cache_names(self, kind: Literal["own", "source"]) -> list[str]:
        """Each layer's keys and then its values, as inputs of the shape [sequences, heads, length, head_width]."""
        return [f"{kind}_{number}" for number in range(2 * self.layers)]

    def cache_bytes(self, tokens: int) -> int:
        return tokens * 2 * self.layers * self.heads * self.head_width * 4
