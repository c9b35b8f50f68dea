"""A transcript from a CTC model: each frame's likeliest token, without repeats and blanks.

It matches transformers' pipeline, with `chunk_length_s=30` for a longer recording.
"""

import re
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ortserve.runtime.session import Tensors
from ortserve.tasks.common.audio import Window
from ortserve.tasks.common.sound_windows import AudioRecipe, WindowedRecording
from ortserve.tasks.common.values import Encoded
from ortserve.tasks.common.words import closed_up
from ortserve.tasks.speech.transcript import Recording, Timed, Transcript, timed

# A segment ends at a pause, or before it would be too much for two lines of subtitles.
_PAUSE_S = 0.5
_MOST_SEGMENT_CHARS = 84


class Alphabet(BaseModel):
    pieces: list[str]  # what each token writes; nothing for the blank
    joins: tuple[str, ...] = ()  # spaced punctuation that the tokenizer closes up

    def text(self, tokens: NDArray[Any]) -> str:
        return closed_up("".join(self._written(tokens)).strip(), self.joins)

    def words(self, tokens: NDArray[Any], frame_s: float) -> list[Timed]:
        """Times each word, from the first frame of its first token to the last frame of its last."""
        frames = [*first_frames(tokens).tolist(), len(tokens)]
        written = self._written(tokens)
        ends = list(accumulate(map(len, written)))
        words = []
        for word in re.finditer(r"\S+", "".join(written)):
            first, last = (bisect_right(ends, at) for at in (word.start(), word.end() - 1))
            words.append(timed(word[0], frames[first] * frame_s, frames[last + 1] * frame_s))
        return words

    def _written(self, tokens: NDArray[Any]) -> list[str]:
        return [self.pieces[token] for token in tokens[first_frames(tokens)].tolist()]


class CtcTranscriber:
    def __init__(self, settings: dict[str, Any], most_seconds: float) -> None:
        self._recipe = AudioRecipe.model_validate(settings)
        self._alphabet = Alphabet.model_validate(settings)
        self._frame = settings["frame"]
        self._most_seconds = most_seconds

    def begin(self, recording: Recording) -> Encoded:
        return WindowedRecording(self._recipe, recording.file, self._most_seconds, self._own_tokens).step()

    def proceed(self, outputs: list[Tensors], step: Encoded, recording: Recording) -> Encoded | Transcript:
        windows: WindowedRecording[NDArray[Any]] = step.notes
        if windows.take(outputs):
            return windows.step()
        tokens = np.concatenate(windows.findings)
        is_timed = recording.wants_words or recording.wants_segments
        words = self._alphabet.words(tokens, self._frame / self._recipe.rate) if is_timed else []
        return Transcript(self._alphabet.text(tokens), windows.seconds, segments=_segments(words), words=words)

    def _own_tokens(self, logits: NDArray[Any], window: Window) -> NDArray[Any]:
        own = self._recipe.own_samples(window)
        frames = slice(own.start // self._frame, None if window.is_last else round(own.stop / self._frame))
        return np.asarray(logits[frames].argmax(-1), np.int32)


def first_frames(tokens: NDArray[Any]) -> NDArray[np.intp]:
    """The first frame of each run of equal tokens."""
    return np.flatnonzero(np.diff(tokens, prepend=-1))


def _segments(words: list[Timed]) -> list[Timed]:
    segments: list[Timed] = []
    for word in words:
        last = segments[-1] if segments else None
        if last and word["start"] - last["end"] < _PAUSE_S and len(last["text"] + word["text"]) < _MOST_SEGMENT_CHARS:
            last.update(text=f"{last['text']} {word['text']}", end=word["end"])
        else:
            segments.append(dict(word))
    return segments
