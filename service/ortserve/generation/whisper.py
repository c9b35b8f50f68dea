"""Whisper's greedy search: it also detects the language, keeps timestamps in order, and times each token."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.decoder import NO_SPEECH, TOKEN_FRAMES, UNKNOWN_LANGUAGE, Rules, WhisperRules
from ortserve.generation.alignment import token_frames
from ortserve.generation.rules import Scores, log_sum_exp
from ortserve.generation.search import Search
from ortserve.runtime.session import Tensors

# Repetition is cut off only after this many tokens, more than people say in one window, so a real refrain is kept.
_MOST_SPOKEN_TOKENS = 224
_LONGEST_LOOP = 32  # tokens


class WhisperSearch(Search):
    def __init__(self, rules: Rules, whisper: WhisperRules, row: Tensors) -> None:
        super().__init__(rules, row)
        self._whisper = whisper
        self._first_timestamp = whisper.no_timestamps_token_id + 1
        self._no_speech: float | None = None
        self._log_probabilities: list[float] = []
        self._attention: list[NDArray[Any]] = []

    def next_inputs(self) -> list[int]:
        """The first step runs without the prompt, which would bias the detection of language and silence."""
        return [self._rules.decoder_start_token_id] if self._no_speech is None else super().next_inputs()

    def advance(self, logits: Scores, attention: NDArray[Any] | None) -> list[int] | None:
        if self._no_speech is None:
            self._listen(logits[0])
            return None
        if self.options.aligned_frames and attention is not None and self._new:
            self._attention.append(attention[0, :, : self.options.aligned_frames].copy())
        return super().advance(logits, attention)

    def _listen(self, scores: Scores) -> None:
        self._no_speech = float(np.exp(scores[self._whisper.no_timestamps_token_id - 1] - log_sum_exp(scores)))
        (start,) = self.beams
        if UNKNOWN_LANGUAGE in start:
            languages = list(self._whisper.language_ids)
            start[start.index(UNKNOWN_LANGUAGE)] = languages[scores[languages].argmax()]

    def _choose(self, logits: Scores) -> None:
        (tokens,) = self.beams
        scores = logits[0]
        self._restrict(scores, tokens)
        if self.options.timestamps:
            self._order_timestamps(scores, tokens[self._start_length :])
        tokens.append(int(scores.argmax()))
        self._log_probabilities.append(scores[tokens[-1]] - log_sum_exp(scores))
        looped = repeated_ending(tokens[self._start_length :]) if self._new >= _MOST_SPOKEN_TOKENS else 0
        if looped or tokens[-1] in self._rules.eos_token_id or self._new == self.options.max_new_tokens:
            self._finish(tokens[: len(tokens) - looped])

    def _finish(self, tokens: list[int]) -> None:
        self._end(tokens, float(np.mean(self._log_probabilities)))
        assert self.outputs
        self.outputs[NO_SPEECH] = np.array(self._no_speech, np.float32)
        if self.options.aligned_frames:
            attention = self._attention[: len(tokens) - self._start_length - 1]  # the last token was never an input
            self.outputs[TOKEN_FRAMES] = token_frames(attention, self._whisper.median_filter_width)

    def _order_timestamps(self, scores: Scores, new: list[int]) -> None:
        """A segment is a timestamp, some text, and a later timestamp."""
        first = self._first_timestamp
        scores[self._whisper.no_timestamps_token_id] = -np.inf
        if not new:
            scores[:first] = -np.inf
            if (latest := self._whisper.max_initial_timestamp_index) is not None:
                scores[first + latest + 1 :] = -np.inf
            return
        latest = max(new)  # timestamps have the highest ids, and never go back
        if new[-1] < first:
            scores[first : latest + 1] = -np.inf
        elif len(new) == 1 or new[-2] >= first:  # a segment has begun
            scores[first:] = -np.inf
        else:  # a segment has ended
            scores[: self._rules.eos_token_id[0]] = -np.inf
            scores[first:latest] = -np.inf
        if log_sum_exp(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf


def repeated_ending(tokens: list[int]) -> int:
    """The number of trailing tokens that only repeat one phrase, if that is half of `tokens` or more. Otherwise 0."""
    for period in range(1, _LONGEST_LOOP + 1):
        count = 0
        while count + period < len(tokens) and tokens[-1 - count] == tokens[-1 - count - period]:
            count += 1
        if 2 * count >= len(tokens):
            return count
    return 0
