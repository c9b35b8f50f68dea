"""The text of a recording, from Whisper or from a CTC model."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.agreement import Agreement, OutputPairs, similarity
from ortserve.tasks.common.audio_task import AudioTask
from ortserve.tasks.common.base import Capability, Encoded, Parameters, View
from ortserve.tasks.common.files import file_bytes
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.values import CutShort
from ortserve.tasks.speech.ctc import CtcTranscriber, first_frames
from ortserve.tasks.speech.transcript import MOST_PROMPT_CHARS, Recording, Transcriber
from ortserve.tasks.speech.whisper import WhisperTranscriber


class SpeechParameters(Parameters):
    timestamps: Literal["segment", "word"] | None = Field(None, description="Adds `chunks`, with times in seconds.")
    language: str | None = Field(
        None, max_length=100, description="For Whisper, such as `de`. By default it is detected."
    )
    translate: bool = Field(False, description="For Whisper: writes English, whatever is spoken.")
    prompt: str | None = Field(
        None, max_length=MOST_PROMPT_CHARS, description="For Whisper: text that shows it how to spell names and terms."
    )


class SpeechRecognition(AudioTask[SpeechParameters]):
    parameters = SpeechParameters
    view = View(form="audio", result="transcript")
    capabilities = frozenset({Capability.TRANSCRIBE})
    signature = Signature((column("audio"),), (column("text"), column("chunks")), takes="file", gives="object")

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._transcriber: Transcriber
        if decoder := interface.graph.decoder:
            whisper = WhisperTranscriber(interface.settings, decoder, folder, limits.max_audio_seconds)
            self._transcriber = whisper
            if whisper.can_translate:
                self.capabilities |= {Capability.TRANSLATE_SPEECH}
        else:
            self._transcriber = CtcTranscriber(interface.settings, limits.max_audio_seconds)

    def encode(self, value: Any, parameters: SpeechParameters) -> Encoded:
        wants_all = isinstance(value, Recording)
        recording = value if wants_all else self._recording(value, parameters)
        step = self._transcriber.begin(recording)
        return Encoded(step.rows, notes=(step, recording, wants_all), progress=step.progress)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: SpeechParameters) -> Any:
        step, recording, wants_all = encoded.notes
        answer = self._transcriber.proceed(outputs, step, recording)
        if isinstance(answer, Encoded):
            return Encoded(answer.rows, notes=(answer, recording, wants_all), progress=answer.progress)
        prediction: dict[str, Any] = vars(answer) if wants_all else {"text": answer.text}
        if parameters.timestamps:
            chunks = answer.words if parameters.timestamps == "word" else answer.segments
            prediction["chunks"] = [{key: each[key] for key in ("text", "start", "end")} for each in chunks]
        return CutShort(prediction) if answer.is_cut else prediction

    def similarity(self, ours: Any, theirs: Any) -> float:
        return similarity(ours["text"], theirs["text"])

    @staticmethod
    def agreement(pairs: OutputPairs) -> Agreement:
        """For a CTC model: whether each recording has the same transcript.

        The commonest token is taken as the blank.
        """
        tokens = [[side.argmax(-1) for side in pair] for pair in pairs]
        blank = np.bincount(np.concatenate([theirs for _, theirs in tokens])).argmax()
        written = [[[x for x in side[first_frames(side)] if x != blank] for side in pair] for pair in tokens]
        return Agreement([ours == theirs for ours, theirs in written])

    def _recording(self, value: Any, asked: SpeechParameters) -> Recording:
        if asked.translate and Capability.TRANSLATE_SPEECH not in self.capabilities:
            raise InvalidInputError("translate: this model only transcribes; a multilingual Whisper translates")
        if (asked.language or asked.prompt) and not self.interface.graph.decoder:
            raise InvalidInputError(f"{'language' if asked.language else 'prompt'}: only Whisper takes this parameter")
        wanted = asked.timestamps == "segment", asked.timestamps == "word"
        return Recording(file_bytes(value, "audio file"), *wanted, asked.translate, asked.language, asked.prompt)


TASK = SpeechRecognition
