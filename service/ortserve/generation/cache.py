"""The keys and values of the sequences that a decoder is working on."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.decoder import DecoderSpec
from ortserve.runtime.session import Tensors

# Lengths are rounded up to a multiple of this. Kernels then have no remainder to handle separately, so padding leaves
# results bit-identical.
_BLOCK = 32


class KeyValueCache:
    """Each sequence has a slot. The slots in use are kept at the front, so the decoder can read them in place."""

    def __init__(self, spec: DecoderSpec, kind: Literal["own", "source"]) -> None:
        self._names = spec.cache_names(kind)
        self._inputs: Tensors | None = None
        self._array = np.zeros((2 * spec.layers, 0, spec.heads, 0, spec.head_width), np.float32)
        self._used = 0

    def inputs(self) -> Tensors:
        """Contiguous views. They are the same objects until the cache changes, so a GPU can keep its copies."""
        self._inputs = self._inputs or dict(zip(self._names, self._array[:, : self._used], strict=True))
        return self._inputs

    def fit(self, length: int, more_slots: int = 0) -> None:
        """Makes room for `length` tokens in each slot. It gives memory back once under half is needed."""
        layers, slots, heads, capacity, width = self._array.shape
        needed = length + -length % _BLOCK
        needed_slots = self._used + more_slots
        if needed_slots <= slots and needed <= capacity <= 2 * needed:
            return
        # The system only provides the spare slots' memory once they are written.
        resized = np.zeros((layers, 2 * needed_slots, heads, needed, width), np.float32)
        kept = min(needed, capacity)
        resized[:, : self._used, :, :kept] = self._array[:, : self._used, :, :kept]
        self._array = resized
        self._inputs = None

    def add(self, states: NDArray[Any] | None = None) -> None:
        """Starts a sequence in the next free slot. `states` are the encoder's output for its row."""
        slot = self._array[:, self._used]
        length = 0
        if states is not None:
            length = len(states)
            layers, heads, _, width = slot.shape
            slot[:, :, :length] = states.reshape(length, layers, heads, width).transpose(1, 2, 0, 3)
        slot[:, :, length:] = 0  # this part is masked, but a NaN left by an earlier sequence would get through
        self._used += 1
        self._inputs = None

    def remove(self, slot: int) -> None:
        """Frees a slot, by moving the last slot in use into its place."""
        self._used -= 1
        self._inputs = None
        if slot != self._used:
            self._array[:, slot] = self._array[:, self._used]

    def write(self, positions: NDArray[Any], states: NDArray[Any]) -> None:
        """Writes one token to each slot. `states` has the shape [slots, 2 * layers, heads, head_width]."""
        self._array[:, np.arange(self._used), :, positions] = states
        self._inputs = None

    def copy(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        self._array[:, targets, :, :length] = self._array[:, sources, :, :length]
        self._inputs = None
