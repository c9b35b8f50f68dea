"""What a speech model is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ortserve.runtime.session import Tensors
from ortserve.tasks.common.values import Encoded

MOST_PROMPT_CHARS = 20_000

Timed = dict[str, Any]  # `text`, `start` and `end` in seconds; Whisper's segments also have tokens and scores


class Recording(NamedTuple):
    """A task input that is answered with a whole `Transcript`, as a dict. A CTC model ignores the hints."""

    file: bytes
    wants_segments: bool = False
    wants_words: bool = False
    translate: bool = False
    language: str | None = None  # this and the rest are the hints
    prompt: str | None = None
    temperature: float = 0


@dataclass
class Transcript:
    text: str = ""
    duration: float = 0
    language: str | None = None  # its English name
    segments: list[Timed] = field(default_factory=list)  # these two only if they were asked for
    words: list[Timed] = field(default_factory=list)
    is_cut: bool = False


class Transcriber(Protocol):
    def begin(self, recording: Recording) -> Encoded: ...

    def proceed(self, outputs: list[Tensors], step: Encoded, recording: Recording) -> Encoded | Transcript: ...


def timed(text: str, start: float, end: float) -> Timed:
    return {"text": text.strip(), "start": round(start, 2), "end": round(end, 2)}
