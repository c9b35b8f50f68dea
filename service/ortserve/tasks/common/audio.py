"""Reads a sound file as overlapping windows of mono samples, one at a time."""

import base64
import io
import wave
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortserve.errors import InvalidInputError, TooLargeError, UnknownFormatError
from ortserve.tasks.common.joined_sound import parts_of

FORMATS = "WAV, FLAC, MP3, OGG, M4A or WebM"
# FFmpeg knows many more, among them playlists that name other files and URLs.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg,mov,matroska,aac,aiff", "protocol_whitelist": "none"}
_MOST_SKIPPED_PACKETS = 4  # recorders and taggers leave junk at a file's ends
_MOST_SPEAKERS = 8  # as in 7.1


class Window(NamedTuple):
    samples: NDArray[np.float32]
    is_first: bool
    is_last: bool


def read_windows(data: bytes, rate: int, size: int, step: int, most_seconds: float) -> Iterator[Window]:
    pieces = []
    count = 0
    is_first = True
    for piece in _samples(data, rate, most_seconds):
        if not np.isfinite(piece).all():
            raise InvalidInputError("the recording has samples that are NaN or infinite")
        pieces.append(piece)
        count += len(piece)
        while count > size:
            samples = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            yield Window(samples[:size], is_first, False)
            pieces = [samples[step:]]
            count -= step
            is_first = False
    if not count:
        raise InvalidInputError("the recording is empty")
    yield Window(np.concatenate(pieces), is_first, True)


def stated_seconds(data: bytes) -> float | None:
    """The duration according to the file's headers, which may be missing or wrong."""
    import av

    total = 0.0
    for part in parts_of(data):
        with _open(part, total) as container:
            total += (container.duration or 0) / av.time_base
    return total or None


def _samples(data: bytes, rate: int, most_seconds: float) -> Iterator[NDArray[np.float32]]:
    import av  # an extra, which only these tasks need

    seconds = 0.0
    for part in parts_of(data):
        with _open(part, seconds) as container:
            _require_length(seconds + (container.duration or 0) / av.time_base, most_seconds)
            try:
                # A resampler takes one kind of frame, and a stream may change its kind at any point.
                for _, frames in groupby(_frames(container), _kind_of_frame):
                    resampler = av.AudioResampler("flt", "mono", rate)
                    for frame in frames:
                        seconds += frame.samples / frame.sample_rate
                        _require_length(seconds, most_seconds)
                        mixable = frame if _has_speaker_layout(frame) else _averaged(frame)
                        yield from (each.to_ndarray()[0] for each in resampler.resample(mixable))
                    yield from (each.to_ndarray()[0] for each in resampler.resample(None))
            except (av.FFmpegError, ValueError, ZeroDivisionError) as error:
                raise _damage(seconds, error) from error


def _open(data: bytes, seconds_before: float) -> Any:
    import av

    try:
        container = av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        if seconds_before:
            raise _damage(seconds_before, error) from error
        raise UnknownFormatError(f"not a readable sound file; send {FORMATS}") from None
    if not container.streams.audio:
        container.close()
        raise UnknownFormatError(f"the file has no sound; send {FORMATS}")
    return container


def _frames(container: Any) -> Iterator[Any]:
    """Decodes the track that a player would choose: the first that is marked as the default, or else the first."""
    import av

    tracks = container.streams.audio
    track = next((each for each in tracks if each.disposition & av.stream.Disposition.default), tracks[0])
    skipped = 0
    for packet in container.demux(track):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (skipped := skipped + 1) > _MOST_SKIPPED_PACKETS:
                raise


def _kind_of_frame(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def _has_speaker_layout(frame: Any) -> bool:
    """Whether FFmpeg can safely mix the frame down to mono.

    FFmpeg treats all channels as speakers. If they are not, it fails, or drops the one that it takes for the bass.
    """
    name: str = frame.layout.name
    count: int = frame.layout.nb_channels
    if "channels" in name:  # as in "3 channels" or "2 channels (FL+FC)"
        return count <= 2 and name.endswith("channels")
    return count <= _MOST_SPEAKERS and not name.startswith("ambisonic")


def _averaged(frame: Any) -> Any:
    import av

    samples = frame.to_ndarray()
    mean = samples.mean(0) if frame.format.is_planar else samples.reshape(frame.samples, -1).mean(1)
    if samples.dtype.kind != "f":
        half_range = 2 ** (frame.format.bits - 1)
        mean = mean / half_range - (samples.dtype.kind == "u")
    mono = av.AudioFrame.from_ndarray(mean.astype(np.float32)[None], "flt", "mono")
    mono.sample_rate = frame.sample_rate
    return mono


def _damage(seconds: float, error: Exception) -> InvalidInputError:
    return InvalidInputError(f"the sound file is damaged after {seconds:.1f} s: {str(error)[:100]}")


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
