"""A transcript from Whisper, as transformers' greedy long-form decoding gives it.

Each window starts where the last whole segment of the one before it ended. Deliberately, more windows are treated as
silence than in transformers, and such a window does not decide the language.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from ortserve.bundle.decoder import NO_SPEECH, SCORE, TOKEN_FRAMES, TOKENS, UNKNOWN_LANGUAGE, DecoderSpec, Options
from ortserve.errors import InvalidInputError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.spectrogram import FEATURES
from ortserve.tasks.common.text import TOKENIZER_FILE, read_tokenizer
from ortserve.tasks.common.values import Encoded, Heard
from ortserve.tasks.speech.transcript import Recording, Transcript, timed
from ortserve.tasks.speech.whisper_sound import HeardSound, WhisperSound
from ortserve.tasks.speech.whisper_words import words_of

_FRAMES_OF_A_TIMESTAMP = 2  # the encoder halves the spectrogram's length
_NO_SPEECH_IN_STEADY_SOUND = 0.4


class Language(NamedTuple):
    token: int
    names: tuple[str, ...]  # its English name, its code, and any others


class WhisperSettings(BaseModel):
    sound: WhisperSound
    languages: list[Language]  # none for a model of English alone
    language_token: int | None = None  # from the model's saved settings, like the next two
    translates: bool = False
    writes_timestamps: bool = False
    transcribe_token: int | None = None
    translate_token: int | None = None
    prompt_token: int
    no_speech_threshold: float = 0.6
    logprob_threshold: float = -1
    # The build's check changes these two.
    skips_silence: bool = True
    most_new_tokens: int | None = None  # of a window


@dataclass
class _Progress:
    sound: HeardSound
    prompt: list[int]
    language: int
    seek: int = 0  # the window's first frame
    start_length: int = 0
    transcript: Transcript = field(default_factory=Transcript)
    tokens: list[int] = field(default_factory=list)


class WhisperTranscriber:
    def __init__(self, settings: dict[str, Any], decoder: DecoderSpec, folder: Path, most_seconds: float) -> None:
        assert decoder.whisper
        self._settings = WhisperSettings.model_validate(settings)
        self._decoder = decoder
        self._rules = decoder.rules
        self._whisper = decoder.whisper
        self._first_timestamp = decoder.whisper.no_timestamps_token_id + 1
        self._most_seconds = most_seconds
        self._tokenizer = read_tokenizer(folder / TOKENIZER_FILE, split_special_tokens=True)

    @property
    def can_translate(self) -> bool:
        return self._settings.translate_token is not None

    def begin(self, recording: Recording) -> Encoded:
        if recording.temperature:
            raise InvalidInputError("temperature: only 0 is supported, which always takes the likeliest token")
        if recording.wants_words and not self._whisper.alignment_heads:
            raise InvalidInputError(
                "this model cannot time words, since its generation settings have no alignment_heads; ask for segments"
            )
        language = self._language_token(recording.language)
        sound = HeardSound(self._settings.sound, recording.file, self._most_seconds)
        return self._step(_Progress(sound, self._prompt_tokens(recording.prompt), language), recording)

    def proceed(self, outputs: list[Tensors], step: Encoded, recording: Recording) -> Encoded | Transcript:
        progress: _Progress = step.notes
        sound = progress.sound
        if not sound.is_scanned:
            sound.scan_further()
        elif self._is_silent(outputs[0], sound):
            progress.seek += self._settings.sound.window_frames
        else:
            progress.seek += self._take_window(outputs[0], progress, recording)
        if not sound.is_scanned or progress.seek < (
            sound.real_frames if self._settings.skips_silence else sound.frames
        ):
            return self._step(progress, recording)
        transcript = progress.transcript
        transcript.text = self._text(progress.tokens).strip()
        transcript.duration = sound.seconds
        transcript.language = self._language_name(progress.language)
        return transcript

    def _step(self, progress: _Progress, recording: Recording) -> Encoded:
        sound = progress.sound
        if not sound.is_scanned:
            return Encoded([], notes=progress, progress=Heard(0, None))
        settings = self._settings
        has_timestamps = (
            sound.is_long or recording.wants_segments or recording.wants_words or settings.writes_timestamps
        )
        start = [*progress.prompt, self._rules.decoder_start_token_id]
        if settings.transcribe_token is not None and settings.translate_token is not None:
            translates = recording.translate or settings.translates
            start += [progress.language, settings.translate_token if translates else settings.transcribe_token]
        start += [] if has_timestamps else [self._whisper.no_timestamps_token_id]
        progress.start_length = len(start)
        frames = min(sound.real_frames - progress.seek, settings.sound.window_frames)
        options = Options(
            min(settings.most_new_tokens or self._rules.max_new_tokens, self._decoder.positions - len(start)),
            timestamps=has_timestamps,
            aligned_frames=max(frames // _FRAMES_OF_A_TIMESTAMP, 1) if recording.wants_words else 0,
        )
        heard = Heard(progress.seek * settings.sound.frame_s, sound.seconds) if sound.is_long else None
        return Encoded(
            [{FEATURES: sound.window(progress.seek), **options.with_start(start)}], notes=progress, progress=heard
        )

    def _is_silent(self, outputs: Tensors, sound: HeardSound) -> bool:
        """The first test is Whisper's own. Alone, it lets a confident "you" through for pure silence."""
        settings = self._settings
        is_doubtful = outputs[NO_SPEECH] > settings.no_speech_threshold and outputs[SCORE] < settings.logprob_threshold
        is_steady = outputs[NO_SPEECH] > _NO_SPEECH_IN_STEADY_SOUND and sound.is_steady()
        return settings.skips_silence and bool(is_doubtful or is_steady)

    def _take_window(self, outputs: Tensors, progress: _Progress, recording: Recording) -> int:
        """Adds a window's whole segments to the transcript. Returns the number of frames that they cover."""
        settings = self._settings
        tokens = outputs[TOKENS][progress.start_length :].tolist()
        if settings.languages:
            progress.language = int(outputs[TOKENS][len(progress.prompt) + 1])
        has_ended = bool(tokens) and tokens[-1] in self._rules.eos_token_id
        tokens = tokens[:-1] if has_ended else tokens
        frames = settings.sound.window_frames
        is_time = [token >= self._first_timestamp for token in tokens]
        ends = [at + 1 for at, pair in enumerate(pairwise(is_time)) if all(pair)]
        if ends and is_time[-2:] != [False, True]:  # the rest is heard again in the next window
            frames = max(self._frame_of(tokens[ends[-1] - 1]), 1)
        else:
            ends.append(len(tokens))
            progress.transcript.is_cut |= not has_ended
        for first, end in pairwise([0, *ends]):
            self._add_segment(tokens, range(first, end), outputs, progress, recording)
        return frames

    def _add_segment(
        self, tokens: list[int], places: range, outputs: Tensors, progress: _Progress, recording: Recording
    ) -> None:
        spoken_at = [at for at in places if tokens[at] < self._rules.eos_token_id[0]]
        spoken = [tokens[at] for at in spoken_at]
        progress.tokens += spoken
        if not (text := self._text(spoken)).strip():
            return
        sound = self._settings.sound
        offset_s = progress.seek * sound.frame_s
        if recording.wants_segments:
            is_closed = tokens[places[-1]] >= self._first_timestamp
            left = min(progress.sound.real_frames - progress.seek, sound.window_frames)
            frames = self._frame_of(tokens[places[0]]), self._frame_of(tokens[places[-1]]) if is_closed else left
            facts = {"seek": progress.seek, "tokens": tokens[places.start : places.stop]}
            doubts = {"avg_logprob": float(outputs[SCORE]), "no_speech_prob": float(outputs[NO_SPEECH])}
            segment = timed(text, *(offset_s + frame * sound.frame_s for frame in (min(frames), frames[1])))
            progress.transcript.segments.append(segment | facts | doubts)
        if recording.wants_words:
            ends_s = (offset_s + outputs[TOKEN_FRAMES] * _FRAMES_OF_A_TIMESTAMP * sound.frame_s).tolist()
            for word in words_of(spoken, self._text, self._language_name(progress.language)):
                times = ends_s[max(spoken_at[word.first] - 1, 0)], ends_s[spoken_at[word.last]]
                progress.transcript.words.append(timed(word.text, *times))

    def _frame_of(self, timestamp: int) -> int:
        return max(timestamp - self._first_timestamp, 0) * _FRAMES_OF_A_TIMESTAMP

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def _language_name(self, token: int) -> str | None:
        languages = self._settings.languages
        return next((each.names[0] for each in languages if each.token == token), None) if languages else "english"

    def _language_token(self, name: str | None) -> int:
        settings = self._settings
        if not name or not name.strip():
            return settings.language_token or UNKNOWN_LANGUAGE
        typed = name.strip().lower()
        spellings = {typed, typed.replace("_", "-").partition("-")[0]}  # as in en-US
        languages = settings.languages or [Language(UNKNOWN_LANGUAGE, ("english", "en"))]
        if not (found := [each.token for each in languages if not spellings.isdisjoint(each.names)]):
            codes = ", ".join(sorted(each.names[1] for each in languages))
            raise InvalidInputError(f"language: this model does not know {quoted(name)}; it knows {codes}")
        return found[0]

    def _prompt_tokens(self, prompt: str | None) -> list[int]:
        """The prompt's last tokens, cut to at most half of the decoder's positions."""
        if not prompt or not prompt.strip():
            return []
        tokens = self._tokenizer.encode(f" {prompt.strip()}", add_special_tokens=False).ids
        spoken = [token for token in tokens if token < self._rules.eos_token_id[0]]
        return [self._settings.prompt_token, *spoken[1 - self._decoder.positions // 2 :]]
