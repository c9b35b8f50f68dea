"""What the loaders of models of sound share."""

import io
import wave
from itertools import islice
from typing import Any

import numpy as np
import transformers

from ortserve.builder.originals.base import Case, SourceGraph
from ortserve.builder.originals.onnx_checkpoint import original_of, require_pytorch_weights
from ortserve.builder.originals.pretrained import load_pretrained, location_of, read_config, refuse_generator
from ortserve.builder.sample_media import babble, opened_samples
from ortserve.bundle.manifest import GraphSpec, InputSpec
from ortserve.config.server import InputLimits
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.audio import as_wav
from ortserve.tasks.common.audio_task import AudioRecipe, require_decoder

WINDOW_S = 30
_PROBE_SECONDS = (2, 2, 3.3, 0.1)  # two of one length, to try batching
_SAMPLES_AS_CASES = 2


class AudioModel:
    def __init__(self, model_class: Any, source: Source, task: str) -> None:
        refuse_generator(read_config(source))
        require_decoder()
        location = location_of(source, "preprocessor_config.json", "processor_config.json")
        extractor = transformers.AutoFeatureExtractor.from_pretrained(
            location, trust_remote_code=source.trust_remote_code
        )
        if type(extractor).__name__ != "Wav2Vec2FeatureExtractor":
            raise SourceError(
                f"{type(extractor).__name__} makes a spectrogram, and ortserve only serves models that read "
                "the waveform, such as wav2vec 2.0, HuBERT and WavLM"
            )
        require_pytorch_weights(source, task)
        self.model = load_pretrained(model_class, source)
        self.frame = _samples_in_a_frame(self.model.config)
        self._samples = source.samples
        rate = extractor.sampling_rate
        window, margin = (round(seconds * rate / self.frame) * self.frame for seconds in (WINDOW_S, WINDOW_S / 6))
        self.recipe = AudioRecipe(rate=rate, normalises=extractor.do_normalize, window=window, margin=margin)

    def graph(self) -> SourceGraph:
        rows = [self.row_of(self._babble(seconds, seed)) for seed, seconds in enumerate(_PROBE_SECONDS)]
        spec = GraphSpec(inputs=(InputSpec(name="input_values", dtype="float32", shape=(-1,), length_axis=0),))
        evaluation = (row for _, row in opened_samples(self._samples, self.row_of, "sound files"))
        return SourceGraph(original_of(self.model, "logits"), spec, rows, evaluation)

    def cases(self, longest_s: float) -> list[Case]:
        own = islice(opened_samples(self._samples, self._start_as_wav, "sound files"), _SAMPLES_AS_CASES)
        files = [self._babble(seconds, 9) for seconds in (1.3, 4, longest_s)] + [file for _, file in own]
        return [Case(file, {}) for file in files]

    def _babble(self, seconds: float, seed: int) -> bytes:
        return as_wav(babble(seconds, self.recipe.rate, seed), self.recipe.rate)

    def _start(self, file: bytes) -> Any:
        return next(self.recipe.windows(file, InputLimits().max_audio_seconds)).samples

    def _start_as_wav(self, file: bytes) -> bytes:
        return as_wav(
            np.pad(self._start(file), (0, self.recipe.rate))[: self.recipe.window].clip(-1, 1), self.recipe.rate
        )

    def row_of(self, file: bytes) -> Tensors:
        return self.recipe.row(self._start(file))


def _samples_in_a_frame(config: Any) -> int:
    """transformers' own figure leaves out an adapter, which shortens the sequence further."""
    adapter = config.adapter_stride**config.num_adapter_layers if getattr(config, "add_adapter", False) else 1
    return int(getattr(config, "inputs_to_logits_ratio", 1) * adapter)


def samples_of(wav: bytes) -> Any:
    """For a pipeline, which would need the ffmpeg program to read a file."""
    with wave.open(io.BytesIO(wav)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / np.float32(32768)
