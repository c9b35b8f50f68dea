"""Runs a decoder on the sequences of many rows at once. Rows join and leave between its steps."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ortserve.batching.engine import Engine
from ortserve.bundle.decoder import LAST_TOKEN, POSITION, SOURCE_LENGTH, DecoderSpec, Options
from ortserve.bundle.manifest import GraphSpec
from ortserve.generation.cache import KeyValueCache
from ortserve.generation.search import BeamSearch, GreedySearch, Search
from ortserve.generation.whisper import WhisperSearch
from ortserve.runtime.session import Runner, Tensors

_MOST_SEQUENCES = 32  # a step reads the weights once for all sequences, and this many amortise that cost well
_MOST_CACHE_BYTES = 2**29  # a row that needs more runs alone


def sequence_bytes(spec: GraphSpec, row: Tensors) -> int:
    """The bytes of cache that each of the row's beams needs."""
    return spec.cache_bytes(row) // Options.of(row).beams


def most_sequences(largest_bytes: int) -> int:
    """The most sequences that one loop may hold. Every slot of a cache is as large as the largest."""
    return min(_MOST_SEQUENCES, _MOST_CACHE_BYTES // largest_bytes)


@dataclass(eq=False)
class _Row:
    search: Search
    source_length: int
    sequence_bytes: int
    slots: list[int]


class DecoderLoop:
    """The rows that one stream is decoding, with their caches. Not thread-safe."""

    def __init__(self, spec: DecoderSpec, encoder: Engine, decoder: Runner, idle_decoder: Runner | None) -> None:
        self._spec = spec
        self._encoder = encoder
        self._decoder = decoder
        self._idle_decoder = idle_decoder or decoder
        self._own = KeyValueCache(spec, "own")
        self._source = KeyValueCache(spec, "source")
        self._rows: dict[Hashable, _Row] = {}
        self._by_slot: list[_Row] = []

    def room_for(self, row: Tensors) -> int:
        """How many rows like this one may join."""
        sizes = [sequence_bytes(self._encoder.spec, row), *(each.sequence_bytes for each in self._rows.values())]
        free = most_sequences(max(sizes)) - len(self._by_slot)
        return max(free // Options.of(row).beams, 0 if self._rows else 1)

    def join(self, keys: Sequence[Hashable], rows: Sequence[Tensors], alone: bool) -> None:
        """Runs the encoder on the rows as one batch, and adds them to the loop. If that fails, none is added."""
        names = [each.name for each in self._encoder.spec.inputs]
        encoded = self._encoder.run([{name: row[name] for name in names} for row in rows], alone)
        states = [next(iter(outputs.values())) for outputs in encoded]
        searches = list(map(self._search_for, rows))
        self._fit(max(map(len, states)), sum(len(search.beams) for search in searches))
        for key, row, search, own_states in zip(keys, rows, searches, states, strict=True):
            joined = self._rows[key] = _Row(search, len(own_states), sequence_bytes(self._encoder.spec, row), [])
            for _ in search.beams:
                joined.slots.append(len(self._by_slot))
                self._by_slot.append(joined)
                self._own.add()
                self._source.add(own_states)

    def step(self, alone: bool) -> dict[Hashable, Tensors]:
        """Decodes one more token for each sequence. Removes the rows that have ended, and returns their outputs."""
        self._fit()
        tokens = np.empty(len(self._by_slot), np.int64)
        for row in self._rows.values():
            tokens[row.slots] = row.search.next_inputs()
        inputs = {
            LAST_TOKEN: tokens,
            POSITION: np.array([row.search.position for row in self._by_slot], np.int64),
            SOURCE_LENGTH: np.array([row.source_length for row in self._by_slot], np.int64),
            **self._own.inputs(),
            **self._source.inputs(),
        }
        logits, states, *attention = (self._idle_decoder if alone else self._decoder).run(inputs).values()
        self._own.write(inputs[POSITION], states)
        ended = {}
        for key, row in self._rows.items():
            slots = row.slots
            parents = row.search.advance(logits[slots], attention[0][slots] if attention else None)
            if row.search.outputs:
                ended[key] = row.search.outputs
            elif moved := [beam for beam, parent in enumerate(parents or ()) if parent != beam]:
                assert parents
                self._own.copy([slots[parents[x]] for x in moved], [slots[x] for x in moved], row.search.position)
        for key in ended:
            self.leave(key)
        return ended

    def leave(self, key: Hashable) -> None:
        for slot in sorted(self._rows.pop(key).slots, reverse=True):
            self._own.remove(slot)
            self._source.remove(slot)
            last = self._by_slot.pop()
            if slot < len(self._by_slot):
                self._by_slot[slot] = last
                last.slots[last.slots.index(len(self._by_slot))] = slot

    def _fit(self, source_length: int = 0, more_slots: int = 0) -> None:
        rows = self._rows.values()
        self._own.fit(max((row.search.position for row in rows), default=0) + 1, more_slots)
        self._source.fit(max([source_length, *(row.source_length for row in rows)]), more_slots)

    def _search_for(self, row: Tensors) -> Search:
        spec = self._spec
        if spec.whisper:
            return WhisperSearch(spec.rules, spec.whisper, row)
        return (BeamSearch if Options.of(row).beams > 1 else GreedySearch)(spec.rules, row)
