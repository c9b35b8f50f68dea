"""A transcript from a CTC model: each frame's likeliest token, without repeats and blanks.

It is that of transformers' pipeline with `chunk_length_s=30`.
"""

from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.tasks.common.agreement import Agreement, OutputPairs
from ortserve.tasks.common.audio_task import AudioTask
from ortserve.tasks.common.base import Capability, Parameters, View
from ortserve.tasks.common.signature import Signature, column


class Alphabet(BaseModel):
    pieces: list[str]  # what each token writes; nothing for the blank
    joins: tuple[str, ...] = ()  # spaced punctuation that the tokenizer closes up

    def text(self, tokens: NDArray[Any]) -> str:
        text = "".join([self.pieces[token] for token in _without_repeats(tokens)]).strip()
        for spaced in self.joins:
            text = text.replace(spaced, spaced.strip())
        return text


class SpeechRecognition(AudioTask[Parameters]):
    view = View(form="audio", result="transcript")
    capabilities = frozenset({Capability.TRANSCRIBE})
    signature = Signature((column("audio"),), (column("text"),), takes="file", gives="object")

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._alphabet = Alphabet.model_validate(interface.settings)
        self._frame = interface.settings["frame"]

    def finding(self, logits: NDArray[Any], own_samples: slice) -> Any:
        frames = slice(own_samples.start // self._frame, round(own_samples.stop / self._frame))
        return logits[frames].argmax(-1).astype(np.int32)

    def prediction(self, findings: list[Any], parameters: Parameters) -> Any:
        return {"text": self._alphabet.text(np.concatenate(findings))}

    @staticmethod
    def agreement(pairs: OutputPairs) -> Agreement:
        """Whether each recording has the same transcript. The commonest token is taken for the blank."""
        blank = np.bincount(np.concatenate([theirs.argmax(-1) for _, theirs in pairs])).argmax()
        written = [[[x for x in _without_repeats(side.argmax(-1)) if x != blank] for side in pair] for pair in pairs]
        return Agreement([ours == theirs for ours, theirs in written])


def _without_repeats(tokens: NDArray[Any]) -> list[int]:
    return [token for token, _ in groupby(tokens.tolist())]


TASK = SpeechRecognition
