"""Reads, from torch.export's shape environment, what a trace assumed about its input sizes."""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from ortserve.graph.guards import OPERATIONS, Guard
from ortserve.torch_internals import ShapeEnvironment, original_size_expression, size_hint


class ShapeAssumptions:
    """Create it from the traced inputs before the module runs: tracing replaces their symbols as it learns."""

    def __init__(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
        self._environment: ShapeEnvironment | None = None
        self._dims: dict[Any, Guard] = {}
        self._sizes: dict[Any, Any] = {}
        self._given: list[Guard] = []
        self._implied_minimum = 0
        for name, tensor in zip(names, tensors, strict=True):
            for axis, size in enumerate(tensor.shape):
                dim = ["dim", name, axis]
                if not isinstance(size, torch.SymInt) or not (symbol := original_size_expression(size)).is_Symbol:
                    self._given.append(["Equality", dim, int(size)])
                elif symbol in self._dims:
                    self._given.append(["Equality", dim, self._dims[symbol]])
                else:
                    self._environment = ShapeEnvironment(size)
                    # Unless sizes are traced "obliviously", torch takes each to be at least 2, and records no guard.
                    self._implied_minimum = 0 if self._environment.bounds(symbol)[0] else 2
                    self._dims[symbol] = dim
                    self._sizes[symbol] = size_hint(size)

    def guards(self, ignore_strides: bool = False) -> list[Guard]:
        """Everything assumed so far.

        torch's own operators ask whether a size is 1 to work out strides, which an ONNX graph does not have.
        `ignore_strides` leaves those questions out.
        """
        guards = list(self._given)
        for condition, asked_by_torch in self._conditions():
            symbols = condition.free_symbols
            # Other symbols are sizes that depend on values, which the graph computes as it runs.
            if not symbols or not symbols <= self._dims.keys():
                continue
            if ignore_strides and asked_by_torch and isinstance(condition, sympy.Ne) and self._is_about_ones(condition):
                continue
            try:
                found = [self.translate(condition)]
            except KeyError:  # an operation that we cannot evaluate: allow only the sizes traced
                found = [["Equality", self._dims[symbol], self._sizes[symbol]] for symbol in symbols]
            guards += [guard for guard in found if guard not in guards]
        return guards

    def _conditions(self) -> Iterator[tuple[Any, bool]]:
        environment = self._environment
        if environment is None:
            return
        yield from environment.guards()
        yield from ((assertion, False) for assertion in environment.runtime_assertions())
        for symbol in self._dims:
            if (replacement := environment.replacement(symbol)) is not None:
                yield sympy.Eq(symbol, replacement, evaluate=False), False
            lower, upper = environment.bounds(symbol)
            if lower > self._implied_minimum:
                yield sympy.Ge(symbol, lower, evaluate=False), False
            if isinstance(upper, sympy.Integer):
                yield sympy.Le(symbol, upper, evaluate=False), False

    @staticmethod
    def _is_about_ones(inequality: Any) -> bool:
        """Whether the inequality is false when all its sizes are 1, as `4 * n != 4` is."""
        try:
            return not inequality.xreplace(dict.fromkeys(inequality.free_symbols, sympy.Integer(1)))
        except ZeroDivisionError:
            return False

    def translate(self, expression: Any) -> Guard:
        if expression.is_Symbol:
            return self._dims[expression]
        if isinstance(expression, sympy.Integer):
            return int(expression)
        if isinstance(expression, sympy.Float):
            return float(expression)
        operation = type(expression).__name__
        if operation not in OPERATIONS:
            raise KeyError(operation)
        return [operation, *map(self.translate, expression.args)]
