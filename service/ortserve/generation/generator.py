"""An encoder and its decoder as one engine, so that checks, tuning and `DeviceWatch` treat them like any graph."""

from collections.abc import Hashable, Sequence

from ortserve.batching.batcher import Item
from ortserve.batching.engine import Engine
from ortserve.bundle.decoder import Options
from ortserve.bundle.manifest import GraphSpec
from ortserve.generation.loop import DecoderLoop, most_sequences, sequence_bytes
from ortserve.runtime.session import Runner, Tensors


def encoder_spec(spec: GraphSpec) -> GraphSpec:
    """The spec for running a graph's first file: the encoder if there is a decoder, or else the whole graph."""
    if not spec.decoder:
        return spec
    # The manifest stores the name of the encoder's one output in the spec of the logits.
    changes = {"name": "states", "shape": (-1, -1), "length_axis": None if spec.decoder.source_length else 0}
    return spec.model_copy(update={"outputs": (spec.outputs[0].model_copy(update=changes),)})


class Generator(Engine):
    def __init__(self, spec: GraphSpec, encoder: Engine, decoder: Runner, idle_decoder: Runner | None = None) -> None:
        """`encoder` is an engine built from `encoder_spec(spec)`."""
        super().__init__(spec, encoder.runner)
        self._encoder = encoder
        self._decoder = decoder
        self._idle_decoder = idle_decoder

    def for_stream(self) -> "Generator":
        return Generator(self.spec, self._encoder.for_stream(), self._decoder, self._idle_decoder)

    def item(self, row: Tensors, padding: bool, most_rows: int | None = None) -> Item:
        """Groups rows by beams and token limit, so that rows joining a loop together need similar cache space."""
        options = Options.of(row)
        most_rows = max(most_sequences(sequence_bytes(self.spec, row)) // options.beams, 1)
        item = self._encoder.item({each.name: row[each.name] for each in self.spec.inputs}, padding, most_rows)
        return item._replace(payload=row, group=(item.group, options.beams, options.max_new_tokens.bit_length()))

    def new_loop(self) -> DecoderLoop:
        assert self.spec.decoder
        idle_decoder = self._idle_decoder and self._idle_decoder.for_stream()
        return DecoderLoop(self.spec.decoder, self._encoder, self._decoder.for_stream(), idle_decoder)

    def run(self, rows: Sequence[Tensors], alone: bool = False) -> list[Tensors]:
        """Runs the rows to completion in a loop of their own, which no other rows join."""
        loop = self.new_loop()
        results = dict[Hashable, Tensors]()
        joined = 0
        while len(results) < len(rows):
            if joined < len(rows) and (joining := rows[joined : joined + loop.room_for(rows[joined])]):
                loop.join(range(joined, joined + len(joining)), joining, alone)
                joined += len(joining)
            results |= loop.step(alone)
        return [results[number] for number in range(len(rows))]


def engine_of(spec: GraphSpec, first: Engine, *decoders: Runner) -> Engine:
    """The engine for any graph, with or without a decoder. `first` runs the graph's first file."""
    return Generator(spec, first, *decoders) if decoders else first
