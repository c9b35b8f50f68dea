"""Timed segments as a subtitle file."""

import html
from collections.abc import Sequence

from ortserve.tasks.speech.transcript import Timed


def as_srt(segments: Sequence[Timed]) -> str:
    """The format has no way to escape text. An arrow would be read as a cue's times."""
    cues = (f"{_times(each, ',')}\n{_one_line(each).replace('-->', '->')}" for each in segments)
    return "".join(f"{number}\n{cue}\n\n" for number, cue in enumerate(cues, 1))


def as_vtt(segments: Sequence[Timed]) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_one_line(each), quote=False)}\n\n" for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(segment: Timed) -> str:
    return " ".join(segment["text"].split())


def _times(segment: Timed, decimal_mark: str) -> str:
    def written(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{decimal_mark}{ms % 1000:03}"

    return f"{written(segment['start'])} --> {written(segment['end'])}"
