"""An encoder-decoder of transformers as an `Original`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.batching.engine import Engine
from ortserve.builder.originals.base import Original, SourceGraph, WrittenGraph
from ortserve.builder.originals.decoder_step import DecoderStep, SourceStates
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.bundle.decoder import (
    LAST_TOKEN,
    LOGITS,
    OPTIONS,
    POSITION,
    SOURCE_LENGTH,
    START,
    DecoderSpec,
    Options,
    Rules,
    WhisperRules,
)
from ortserve.bundle.folder import decoder_file
from ortserve.bundle.manifest import GraphSpec
from ortserve.errors import ConversionError
from ortserve.generation.generator import Generator, encoder_spec
from ortserve.graph.guards import describe, holds
from ortserve.runtime.session import Execution, Tensors
from ortserve.runtime.types import Target

# The two parts return millions of hidden values, whose rounding errors exceed those of the logits. The logits are still
# held to the usual tolerance at each load.
_PART_TOLERANCE = 0.02
_PROBED_LENGTHS = (24, 3, 35, 1)  # of `START`. The first is what the tuner times, and the third makes the cache grow


class GeneratingOriginal(Original):
    """`run` computes logits with the unsplit model, as the reference for the exported encoder and decoder step."""

    name = TorchOriginal.name
    runs_in_torch = True

    def __init__(self, model: Any, rules: Rules, whisper: WhisperRules | None = None) -> None:
        step = DecoderStep(model, whisper.alignment_heads if whisper else ())
        self._whole = TorchOriginal(model, _last_logits)
        self.parts = [
            TorchOriginal(SourceStates(model, step), _states, _PART_TOLERANCE),
            TorchOriginal(step, _call_with_dict, _PART_TOLERANCE),
        ]
        self._vocabulary = len(model.get_output_embeddings().weight)
        attention: Any = step.source_attentions[0]
        self.decoder = DecoderSpec(
            layers=len(step.source_attentions),
            heads=attention.heads,
            head_width=attention.head_width,
            positions=step.positions,
            source_length=None,
            rules=rules.model_copy(update={"max_new_tokens": min(rules.max_new_tokens, step.positions - 1)}),
            whisper=whisper,
        )

    def graph_like(self, encoder: SourceGraph) -> SourceGraph:
        """Adds the decoder to a graph of the encoder's inputs. The `evaluation` rows must request generated text."""
        if not encoder.spec.sequences:
            (states,) = self.parts[0].run({name: array[None] for name, array in encoder.rows[0].items()}).values()
            self.decoder = self.decoder.model_copy(update={"source_length": states.shape[1]})
        random = np.random.default_rng(0)
        rows = []
        for number, row in enumerate(encoder.rows):
            length = min(_PROBED_LENGTHS[number % len(_PROBED_LENGTHS)], self.decoder.positions)
            tokens = random.integers(self._vocabulary // 4, self._vocabulary // 2, length - 1).tolist()
            rows.append(row | Options(0).with_start([self.decoder.rules.decoder_start_token_id, *tokens]))
        spec = encoder.spec.model_copy(update={"decoder": self.decoder})
        return replace(encoder, original=self, spec=spec, rows=rows)

    def run(self, batch: Tensors) -> Tensors:
        return self._whole.run(batch)

    def generate(self, spec: GraphSpec, rows: Sequence[Tensors]) -> list[Tensors]:
        """Runs ortserve's generation loop, with PyTorch running both parts. `spec` is that of the written graph."""
        encoder, decoder = map(_PartRunner, self.parts)
        in_torch = spec.model_copy(update={"outputs": (spec.outputs[0].model_copy(update={"graph_name": LOGITS}),)})
        return Generator(spec, Engine(encoder_spec(in_torch), encoder), decoder).run(rows)

    def write_graph(self, path: Path, batches: Sequence[Tensors]) -> WrittenGraph:
        encoder, decoder = self.parts
        for_encoder = [{name: x for name, x in batch.items() if name not in (START, OPTIONS)} for batch in batches]
        written = encoder.write_graph(path, for_encoder)
        steps = [self._step_inputs(*sizes) for sizes in ((2, 32, 64), (1, 32, 32), (5, 96, 32))]
        for guard in decoder.write_graph(decoder_file(path), steps).guards:
            if not all(holds(guard, {name: array.shape for name, array in step.items()}) for step in steps):
                raise ConversionError(f"the converted decoder would only be valid where {describe(guard)}")
        return written

    def with_batch_axis(self) -> Original:
        raise NotImplementedError("only a tensor model runs whole")

    def _step_inputs(self, sequences: int, own_length: int, source_length: int) -> Tensors:
        spec = self.decoder
        random = np.random.default_rng(0)

        def caches(names: list[str], length: int) -> Tensors:
            return {
                x: random.standard_normal((sequences, spec.heads, length, spec.head_width), np.float32) for x in names
            }

        return {
            LAST_TOKEN: random.integers(self._vocabulary // 4, self._vocabulary // 2, sequences),
            POSITION: random.integers(0, min(own_length, spec.positions), sequences),
            SOURCE_LENGTH: random.integers(1, source_length, sequences),
            **caches(spec.cache_names("own"), own_length),
            **caches(spec.cache_names("source"), source_length),
        }


class _PartRunner:
    target = Target("torch")
    execution = Execution("torch", "CPU", "fp32", {}, 0)

    def __init__(self, part: TorchOriginal) -> None:
        self._part = part

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        return self._part.run(dict(inputs))

    def for_stream(self) -> "_PartRunner":
        return self


def _states(encoder: Any, inputs: dict[str, Any]) -> Any:
    return {LOGITS: encoder(inputs)}  # the name under which a bundle without graph files looks for them


def _call_with_dict(module: Any, inputs: dict[str, Any]) -> Any:
    return module(inputs)


def _last_logits(model: Any, inputs: dict[str, Any]) -> Any:
    del inputs[OPTIONS]
    tokens = inputs.pop(START)
    return {LOGITS: model(**inputs, decoder_input_ids=tokens, use_cache=False).logits[:, -1]}
