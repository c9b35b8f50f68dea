"""Reports what an ONNX graph allocates in a run."""

from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from ortserve.errors import RunError, RuntimeFailedError, first_line
from ortserve.graph.files import save_graph
from ortserve.graph.value_sizes import ValueSizes
from ortserve.runtime.allocations import Allocation
from ortserve.runtime.providers import CPU
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session, Tensors


class GraphAllocations:
    def __init__(self, file: Path, scratch: Path) -> None:
        """The folder `scratch` must exist for as long as this object is used."""
        model = ir.load(file)
        try:
            self._sizes = ValueSizes(model)
        except (ValueError, ir.passes.PassError) as error:  # such as a function that needs another opset
            raise RuntimeFailedError(f"the graph's values cannot be counted: {first_line(error)}") from error
        save_graph(model, rewritten := scratch / "sizes.onnx")
        self._session = Session(rewritten, CPU, Resources(1), optimize=False)
        self._steps = {node: step for step, node in enumerate(self._sizes.nodes)}

    def allocations(self, batch: Tensors) -> list[Allocation]:
        """The allocations of every branch, since another row may take another branch."""
        sizes = self._sizes
        counts = self._counts(batch | sizes.usual)
        for switches, landmark in sizes.detours:
            if not counts[landmark]:
                with suppress(RunError):  # this branch is for other shapes
                    forced = self._counts(batch | sizes.usual | switches)
                    counts = {value: max(count, forced[value]) for value, count in counts.items()}
        return [self._allocation(value, count) for value, count in counts.items()]

    def _counts(self, inputs: Tensors) -> dict[ir.Value, int]:
        outputs = self._session.run(inputs).values()
        return {value: int(count.item()) for value, count in zip(self._sizes.values, outputs, strict=True)}

    def _allocation(self, value: ir.Value, count: int) -> Allocation:
        is_result = value in self._sizes.results
        users = [self._steps[node] for node in (value.producer(), *value.consumers()) if node in self._steps]
        item_bytes = value.dtype.numpy().itemsize if value.dtype else 4
        return Allocation(value, count * item_bytes, users[0], len(self._steps) if is_result else max(users), is_result)
