"""Whisper's spectrogram of a recording of any length, of which only about two windows are held at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ortserve.tasks.common.audio import read_windows
from ortserve.tasks.common.spectrogram import MelFilters

_RANGE = 8  # quieter values are clamped to this many powers of ten below the loudest
_SCANNED_AT_ONCE = 10  # windows
_STEADY = 0.3  # powers of ten, or 3 dB
_SYLLABLE_FRAMES = 10


class WhisperSound(BaseModel):
    rate: int
    window_frames: int
    filters: MelFilters

    @property
    def frame_s(self) -> float:
        return self.filters.hop / self.rate

    def blocks(self, data: bytes, most_seconds: float) -> Iterator[tuple[NDArray[Any], int]]:
        """Yields log-mel blocks as [bands, frames], each with its sample count. A short recording is zero-padded."""
        filters = self.filters
        size = self.window_frames * filters.hop
        reach = filters.fft_size // 2
        left_over = np.empty(0, np.float32)
        for window in read_windows(data, self.rate, size, size, most_seconds):
            samples = np.append(left_over, window.samples)
            if window.is_first:
                samples = np.pad(samples, (0, size - len(samples)))
            samples = np.pad(samples, (reach * window.is_first, reach * window.is_last), "reflect")
            frames = filters.frames(samples)[: -1 if window.is_last else None]
            left_over = samples[len(frames) * filters.hop :]
            yield np.log10(np.maximum(filters.energies(frames), 1e-10)), len(window.samples)


class HeardSound:
    """One recording. It is read twice if it is long, since every window depends on the loudest value of them all."""

    def __init__(self, sound: WhisperSound, data: bytes, most_seconds: float) -> None:
        self._sound = sound
        self._scanning = sound.blocks(data, most_seconds)
        self._held, self._samples = next(self._scanning)
        self._loudest = float(self._held.max())
        self._first_held = 0
        self._upcoming = sound.blocks(data, most_seconds)
        self.frames = self._held.shape[1]  # padding included
        self.is_long = self.frames < sound.window_frames  # the last frame of its first block needs the second block
        self.is_scanned = not self.is_long
        if self.is_long:
            self._held = self._held[:, :0]

    @property
    def seconds(self) -> float:
        return self._samples / self._sound.rate

    @property
    def real_frames(self) -> int:
        return min(-(-self._samples // self._sound.filters.hop), self.frames)

    def scan_further(self) -> None:
        """Scans a few more windows for the loudest value. It stops early so that other inputs get their turns."""
        for _ in range(_SCANNED_AT_ONCE):
            block, samples = next(self._scanning, (None, 0))
            if block is None:
                self.is_scanned = True
                return
            self._loudest = float(block.max(initial=self._loudest))
            self._samples += samples
            self.frames += block.shape[1]

    def window(self, first: int) -> NDArray[np.float32]:
        """The model's input. `first` is a frame of the previous window, or the one after it."""
        size = self._sound.window_frames
        self._held = self._held[:, first - self._first_held :]
        self._first_held = first
        while self._held.shape[1] < min(size, self.frames - first):
            self._held = np.concatenate([self._held, next(self._upcoming)[0]], axis=1)
        features = (np.maximum(self._held[:, :size], self._loudest - _RANGE) + 4) / 4
        return np.pad(features, ((0, 0), (0, size - features.shape[1]))).astype(np.float32)

    def is_steady(self) -> bool:
        """Whether the latest window is as evenly loud as silence, hiss or hum. Speech never is."""
        frames = self._held[:, : min(self.real_frames - self._first_held, self._sound.window_frames)]
        loudness = np.maximum(frames, self._loudest - _RANGE).mean(0)
        syllables = [each.mean() for each in np.array_split(loudness, max(len(loudness) // _SYLLABLE_FRAMES, 1))]
        return bool(max(syllables) - np.median(syllables) < _STEADY)
