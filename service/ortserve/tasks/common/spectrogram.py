"""Mel spectrograms, as transformers' feature extractors compute them, with NumPy alone."""

from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import BaseModel

from ortserve.runtime.session import Tensors

FEATURES = "input_features"


class MelFilters(BaseModel):
    hop: int  # samples between frames
    fft_size: int
    window: list[float]
    bands: list[tuple[int, list[float]]]  # each filter's first frequency, and its weights from there

    def frames(self, samples: NDArray[Any]) -> NDArray[Any]:
        return sliding_window_view(samples, len(self.window))[:: self.hop]

    def energies(self, frames: NDArray[Any]) -> NDArray[Any]:
        """[bands, frames]. A matrix product would start BLAS's threads, which then compete with the model's."""
        spectrum = np.fft.rfft(frames * np.array(self.window, frames.dtype), self.fft_size)
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
        return np.array(
            [
                np.einsum("f,ft->t", np.array(weights, power.dtype), power[first : first + len(weights)])
                for first, weights in self.bands
            ]
        )


class Spectrogram(BaseModel):
    """What a CTC model reads in place of the waveform. Each band is normalised over the window of sound."""

    style: Literal["nemo", "kaldi"]
    filters: MelFilters
    preemphasis: float
    stacked_frames: int = 1

    def row(self, samples: NDArray[np.float32]) -> Tensors:
        features, real = self._nemo(samples) if self.style == "nemo" else self._kaldi(samples)
        mask = np.arange(len(features)) < real
        return {FEATURES: features.astype(np.float32), "attention_mask": mask.astype(np.int64)}

    def _nemo(self, samples: NDArray[np.float32]) -> tuple[NDArray[Any], int]:
        """As for Parakeet."""
        filters = self.filters
        emphasised = np.append(samples[0], samples[1:] - np.float32(self.preemphasis) * samples[:-1])
        features = np.log(filters.energies(filters.frames(np.pad(emphasised, filters.fft_size // 2))) + 2**-24).T
        real = len(samples) // filters.hop
        features = (features - features[:real].mean(0)) / (features[:real].std(0, ddof=1) + 1e-5)
        features[real:] = 0
        return features, real

    def _kaldi(self, samples: NDArray[np.float32]) -> tuple[NDArray[Any], int]:
        """As for w2v-BERT."""
        frames = self.filters.frames(samples.astype(np.float64) * 2**15)
        frames = frames - frames.mean(1, keepdims=True)
        frames -= self.preemphasis * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
        features = np.log(np.maximum(self.filters.energies(frames), np.finfo(np.float32).eps)).T
        features = (features - features.mean(0)) / np.sqrt(features.var(0, ddof=1) + 1e-7)
        stacked = self.stacked_frames
        padded = np.pad(features, ((0, -len(features) % stacked), (0, 0)))
        return padded.reshape(-1, stacked * features.shape[1]), len(features) // stacked
