"""Any PyTorch model as an `Original`, converted through `ORTInferenceModule`."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from ortserve.builder.originals.base import Original, WrittenGraph
from ortserve.convert.conversion import converting
from ortserve.convert.portable import save_portable_graph
from ortserve.convert.structure import flatten, leaf_names
from ortserve.errors import ConversionError
from ortserve.runtime.session import Tensors

Call = Callable[[Any, dict[str, torch.Tensor]], Any]

_seeds = count()


class _NamedTensors(nn.Module):
    """Named tensors in, named tensors out."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, /, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        result = self.call(self.model, {name: tensor.clone() for name, tensor in inputs.items()})
        leaves, layout = flatten(result, share=False)
        names = leaf_names(layout, "output" if type(result) in (tuple, list) else "")
        if not names:
            raise ConversionError("the model returns no tensor")
        return {name or "output": leaves[position] for position, name in sorted(names.items())}

    def train(self, mode: bool = True) -> Self:
        # The model was put in eval mode when it was loaded; one from a .pt2 file has no modes, and refuses.
        self.training = mode
        return self


class TorchOriginal(Original):
    name = f"PyTorch {torch.__version__}"
    runs_in_torch = True

    def __init__(self, model: nn.Module, call: Call, tolerance: float | None = None) -> None:
        """`model` is in eval mode, and `call(model, inputs)` returns tensors in any structure."""
        self.module = _NamedTensors(model, call).eval()
        self._tolerance = tolerance

    def run(self, batch: Tensors) -> Tensors:
        with converting():
            torch.default_generator.manual_seed(next(_seeds))  # else a random model would repeat itself
            outputs = self.module(**_tensors(batch))
        return {name: tensor.numpy(force=True).copy() for name, tensor in outputs.items()}

    def write_graph(self, path: Path, batches: Sequence[Tensors]) -> WrittenGraph:
        saved = save_portable_graph(self.module, list(map(_tensors, batches)), path, self._tolerance)
        return WrittenGraph(saved.output_names, saved.guards)

    def with_batch_axis(self) -> "TorchOriginal":
        return TorchOriginal(self.module, _call_on_only_row)


def _call_on_only_row(module: nn.Module, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    outputs = module(**{name: tensor[0] for name, tensor in inputs.items()})
    return {name: tensor[None] for name, tensor in outputs.items()}


def _tensors(batch: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in batch.items()}
