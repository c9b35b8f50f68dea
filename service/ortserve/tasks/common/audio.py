"""Reads a sound file as overlapping windows of mono samples, one at a time."""

import base64
import io
import wave
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortserve.errors import InvalidInputError, TooLargeError, UnknownFormatError

FORMATS = "WAV, FLAC, MP3, OGG, M4A or WebM"
# FFmpeg knows many more, among them playlists that name other files and URLs.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg,mov,matroska,aac,aiff", "protocol_whitelist": "none"}
_MOST_SKIPPED_PACKETS = 4  # recorders and taggers leave junk at a file's ends


class Window(NamedTuple):
    samples: NDArray[np.float32]
    is_first: bool
    is_last: bool


def read_windows(data: bytes, rate: int, size: int, step: int, most_seconds: float) -> Iterator[Window]:
    pieces, count, is_first = [], 0, True
    for piece in _samples(data, rate, most_seconds):
        pieces.append(piece)
        count += len(piece)
        while count > size:
            samples = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            yield Window(samples[:size], is_first, False)
            pieces, count, is_first = [samples[step:]], count - step, False
    if not count:
        raise InvalidInputError("the recording is empty")
    yield Window(np.concatenate(pieces), is_first, True)


def _samples(data: bytes, rate: int, most_seconds: float) -> Iterator[NDArray[np.float32]]:
    import av  # an extra, which only these tasks need

    try:
        container = av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise UnknownFormatError(f"not a readable sound file; send {FORMATS}") from None
    with container:
        if not container.streams.audio:
            raise UnknownFormatError(f"the file has no sound; send {FORMATS}")
        _require_length((container.duration or 0) / av.time_base, most_seconds)
        resampler, seconds = av.AudioResampler("flt", "mono", rate), 0.0
        try:
            for frame in _frames(container):
                seconds += frame.samples / frame.sample_rate if frame else 0
                _require_length(seconds, most_seconds)
                yield from (each.to_ndarray()[0] for each in resampler.resample(frame))
        except (av.FFmpegError, ValueError, ZeroDivisionError) as error:
            raise InvalidInputError(f"the sound file is damaged after {seconds:.1f} s: {str(error)[:100]}") from error


def _frames(container: Any) -> Iterator[Any]:
    """Ends with None, which flushes a resampler."""
    import av

    skipped = 0
    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (skipped := skipped + 1) > _MOST_SKIPPED_PACKETS:
                raise
    yield None


def _require_length(seconds: float, most_seconds: float) -> None:
    if seconds > most_seconds:
        raise TooLargeError(f"the recording is longer than max_audio_seconds ({most_seconds:g}); split it")


def as_wav(samples: NDArray[Any], rate: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


def example_sound() -> str:
    """Half a second of one note."""
    return base64.b64encode(as_wav(np.sin(np.arange(4000) * 0.35) / 2, 8000)).decode()
