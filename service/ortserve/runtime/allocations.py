"""What one run allocates, as PyTorch or an ONNX graph reports it."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol, runtime_checkable

from ortserve.runtime.session import Tensors


class Allocation(NamedTuple):
    site: Hashable  # the place in the model that made it. It is the same in a run with other shapes
    size_bytes: int
    made: int  # the step of the run that allocated it
    last_held: int
    is_result: bool


@runtime_checkable
class ReportsAllocations(Protocol):
    def allocations(self, batch: Tensors) -> list[Allocation]:
        """Runs `batch`. Raises `RunError` if the model does not take it."""
