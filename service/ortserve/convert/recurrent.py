"""Keeps the sequence length of LSTM and GRU layers dynamic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ortserve.torch_internals import composite_kernel, set_composite_kernel


def _lstm_shapes(sequence: torch.Tensor, state: Sequence[torch.Tensor], *settings: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, _batch_first = settings
    width = state[0].shape[-1] * (2 if bidirectional else 1)
    return sequence.new_empty(*sequence.shape[:2], width), *(part.new_empty(part.shape) for part in state)


def _gru_shapes(sequence: torch.Tensor, state: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, ...]:
    return _lstm_shapes(sequence, [state], *settings)


@contextmanager
def dynamic_recurrent_layers() -> Iterator[None]:
    """Gives torch the output shapes of LSTM and GRU directly while tracing.

    Both become single ONNX operators, but torch would find their shapes by unrolling them over the example's length,
    which freezes that length.
    """
    kernels = {torch.ops.aten.lstm.input: _lstm_shapes, torch.ops.aten.gru.input: _gru_shapes}
    originals = {operator: composite_kernel(operator) for operator in kernels}

    def install(table: dict[Any, Any]) -> None:
        for operator, kernel in table.items():
            set_composite_kernel(operator, kernel)

    install(kernels)
    try:
        yield
    finally:
        install(originals)
