"""What the loaders of models of sound share."""

import io
import wave
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ortserve.builder.originals.base import Case, SourceGraph
from ortserve.builder.originals.onnx_checkpoint import original_of, require_pytorch_weights
from ortserve.builder.originals.pretrained import load_pretrained, location_of
from ortserve.builder.sample_media import babble, opened_samples
from ortserve.bundle.manifest import GraphSpec, InputSpec
from ortserve.config.server import InputLimits
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.audio import as_wav, read_windows
from ortserve.tasks.common.audio_task import require_decoder
from ortserve.tasks.common.sound_windows import AudioRecipe
from ortserve.tasks.common.spectrogram import MelFilters, Spectrogram

WINDOW_S = 30
_PROBE_SECONDS = (2, 2, 3.3, 0.1)  # two of one length, to try batching
_SAMPLES_AS_CASES = 2


class AudioModel:
    """An audio model that answers in one forward pass, without generating."""

    def __init__(self, model_class: Any, source: Source, task: str) -> None:
        extractor = open_extractor(source)
        spectrogram = _spectrogram_like(extractor)
        require_pytorch_weights(source, task)
        self.model = load_pretrained(model_class, source)
        self.frame = _samples_in_a_frame(self.model.config, spectrogram)
        self._samples = source.samples
        rate = extractor.sampling_rate
        window, margin = (round(seconds * rate / self.frame) * self.frame for seconds in (WINDOW_S, WINDOW_S / 6))
        normalises = not spectrogram and extractor.do_normalize
        self.recipe = AudioRecipe(
            rate=rate, normalises=normalises, window=window, margin=margin, spectrogram=spectrogram
        )
        for seconds in (1, 1.01) if spectrogram else ():
            require_same_features(self.row_of(file := babble_file(seconds, rate)), extractor, file)

    def graph(self) -> SourceGraph:
        rate = self.recipe.rate
        rows = [self.row_of(babble_file(seconds, rate, seed)) for seed, seconds in enumerate(_PROBE_SECONDS)]
        inputs = [
            InputSpec(name=name, dtype=array.dtype.name, shape=(-1, *array.shape[1:]), length_axis=0)
            for name, array in rows[0].items()
        ]
        evaluation = (row for _, row in opened_samples(self._samples, self.row_of, "sound files"))
        return SourceGraph(original_of(self.model, "logits"), GraphSpec(inputs=tuple(inputs)), rows, evaluation)

    def cases(self, longest_s: float) -> list[Case]:
        recipe = self.recipe
        files = [babble_file(seconds, recipe.rate, 9) for seconds in (1.3, 4, longest_s)]
        return [Case(file, {}) for file in files + starts_of_samples(self._samples, recipe.rate, recipe.window)]

    def row_of(self, file: bytes) -> Tensors:
        return self.recipe.row(_start(file, self.recipe.rate, self.recipe.window))


def open_extractor(source: Source) -> Any:
    require_decoder()
    location = location_of(source, "preprocessor_config.json", "processor_config.json")
    return transformers.AutoFeatureExtractor.from_pretrained(location, trust_remote_code=source.trust_remote_code)


def babble_file(seconds: float, rate: int, seed: int = 0) -> bytes:
    return as_wav(babble(seconds, rate, seed), rate)


def starts_of_samples(folder: Path | None, rate: int, size: int) -> list[bytes]:
    """A few of the user's recordings, as WAV files of up to `size` samples."""
    starts = opened_samples(folder, partial(start_as_wav, rate, size), "sound files")
    return [file for _, file in islice(starts, _SAMPLES_AS_CASES)]


def start_as_wav(rate: int, size: int, file: bytes) -> bytes:
    return as_wav(np.pad(_start(file, rate, size), (0, rate))[:size].clip(-1, 1), rate)


def samples_of(wav: bytes) -> Any:
    """Decodes a WAV file for a transformers pipeline, which would otherwise need the ffmpeg program."""
    with wave.open(io.BytesIO(wav)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / np.float32(32768)


def mel_filters(weights: Any, window: Any, fft_size: int, hop: int) -> MelFilters:
    """`weights` are [bands, frequencies]."""
    bands = [(int(np.argmax(band > 0)), np.trim_zeros(band).tolist()) for band in np.asarray(weights)]
    return MelFilters(hop=hop, fft_size=fft_size, window=np.asarray(window).tolist(), bands=bands)


def require_same_features(row: Tensors, extractor: Any, wav: bytes) -> None:
    expected = extractor(samples_of(wav), sampling_rate=extractor.sampling_rate, return_tensors="np")
    if any(relative_error(x, np.asarray(expected[name][0], x.dtype)) > TOLERANCE["fp32"] for name, x in row.items()):
        raise SourceError(f"ortserve cannot compute the spectrogram as this {type(extractor).__name__} does")


def _start(file: bytes, rate: int, size: int) -> Any:
    return next(read_windows(file, rate, size, size, InputLimits().max_audio_seconds)).samples


def _spectrogram_like(extractor: Any) -> Spectrogram | None:
    """None if the model reads the waveform."""
    match type(extractor).__name__:
        case "Wav2Vec2FeatureExtractor":
            return None
        case "ParakeetFeatureExtractor":
            before = (extractor.n_fft - extractor.win_length) // 2
            window = np.pad(np.hanning(extractor.win_length), (before, extractor.n_fft - extractor.win_length - before))
            filters = mel_filters(extractor.mel_filters, window, extractor.n_fft, extractor.hop_length)
            return Spectrogram(style="nemo", filters=filters, preemphasis=extractor.preemphasis or 0)
        case "SeamlessM4TFeatureExtractor":  # its sizes are fixed in its code
            filters = mel_filters(extractor.mel_filters.T, extractor.window, 512, 160)
            return Spectrogram(style="kaldi", filters=filters, preemphasis=0.97, stacked_frames=extractor.stride)
        case other:
            raise SourceError(
                f"ortserve cannot compute the features of a {other} for this task. It serves models that read the "
                "waveform, as wav2vec 2.0 does, or the spectrogram of Parakeet or w2v-BERT"
            )


def _samples_in_a_frame(config: Any, spectrogram: Spectrogram | None) -> int:
    """Audio samples per output frame.

    transformers' own figure is missing for some models, and for others leaves out an adapter's stride.
    """
    adapter = config.adapter_stride**config.num_adapter_layers if getattr(config, "add_adapter", False) else 1
    if not spectrogram:
        return int(getattr(config, "inputs_to_logits_ratio", 1) * adapter)
    subsampling = getattr(getattr(config, "encoder_config", None), "subsampling_factor", 1)
    return int(spectrogram.filters.hop * spectrogram.stacked_frames * subsampling * adapter)
