"""Records the original's answers for a graph's many evaluation inputs, on which a lower precision is judged."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from ortserve.builder.graphs import broken_guard, original_outputs
from ortserve.builder.originals.base import SourceGraph
from ortserve.bundle.decoder import START, TOKENS
from ortserve.bundle.folder import Probe
from ortserve.bundle.manifest import GraphSpec
from ortserve.child import Progress
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.session import Tensors

_STAGE = "recording the original's answers"
_MOST_ROWS = 32  # in a batch
_MOST_TOKENS = 1024  # in a batch
_MOST_BYTES = 2**22  # in a batch
_REPORT_EVERY_S = 3
_ENOUGH_TOKENS = 2000
_GENERATED_AT_ONCE = 16


def record_evaluation(graph: SourceGraph, spec: GraphSpec, progress: Progress) -> list[Probe]:
    """Records the answer that each row gets when run alone. `spec` is that of the written graph."""
    if spec.decoder:
        return _record_texts(graph, spec, progress)
    rows = [row for row in graph.evaluation if not broken_guard(spec.guards, row, spec)]
    if not rows:
        return []
    progress(f"{_STAGE} for {len(rows)} inputs")
    recorder = _Recorder(graph, spec)
    answers = dict[int, Tensors]()
    started = reported = time.monotonic()
    for numbers in _batches(rows, spec):
        answers.update(zip(numbers, recorder.answers([rows[number] for number in numbers]), strict=True))
        if (now := time.monotonic()) - reported >= _REPORT_EVERY_S and (left := len(rows) - len(answers)):
            left_s = (now - started) * left / len(answers)
            reported = now
            progress(f"{_STAGE}: {len(answers)} of {len(rows)}, about {left_s:.0f} s left")
    return [Probe(row, answers[number]) for number, row in enumerate(rows)]


def _record_texts(graph: SourceGraph, spec: GraphSpec, progress: Progress) -> list[Probe]:
    """Generating is slow, so recording stops once there are enough tokens."""
    upcoming = iter(graph.evaluation)
    recorded: list[Probe] = []
    tokens = 0
    while tokens < _ENOUGH_TOKENS and (rows := list(islice(upcoming, _GENERATED_AT_ONCE))):
        progress(f"{_STAGE}: {tokens} of up to {_ENOUGH_TOKENS} tokens")
        for row, outputs in zip(rows, graph.original.generate(spec, rows), strict=True):
            recorded.append(Probe(row, {TOKENS: outputs[TOKENS]}))
            tokens += len(outputs[TOKENS]) - len(row[START])
    return recorded


def _batches(rows: Sequence[Tensors], spec: GraphSpec) -> Iterator[list[int]]:
    """Groups the rows' indices into batches of equal shape, since padding may change a model's answers."""
    by_shape: dict[object, list[int]] = {}
    for number, row in enumerate(rows):
        by_shape.setdefault(tuple(array.shape for array in row.values()), []).append(number)
    for numbers in by_shape.values():
        row = rows[numbers[0]]
        row_bytes = sum(array.nbytes for array in row.values())
        size = max(min(_MOST_ROWS, _MOST_TOKENS // max(spec.length_of(row), 1), _MOST_BYTES // max(row_bytes, 1)), 1)
        yield from (numbers[start : start + size] for start in range(0, len(numbers), size))


class _Recorder:
    """Runs rows together, unless the first batch shows that this changes the model's answers."""

    def __init__(self, graph: SourceGraph, spec: GraphSpec) -> None:
        self._graph = graph
        self._spec = spec
        splits = all(output.batch_first for output in spec.outputs)
        self._may_batch = splits and not (spec.fixed_batch or spec.summarises_the_batch)
        self._is_checked = False

    def answers(self, rows: list[Tensors]) -> list[Tensors]:
        can_batch = self._may_batch and len(rows) > 1 and self._spec.holds_for_batch(rows[0], len(rows))
        together = self._together(rows) if can_batch else None
        if together and self._is_checked:
            return together
        alone = [original_outputs(self._graph, self._spec, row) for row in rows]
        if together:
            self._is_checked = True
            self._may_batch = all(
                relative_error(ours[name], theirs[name]) <= TOLERANCE["fp32"]
                for ours, theirs in zip(together, alone, strict=True)
                for name in theirs
            )
        return alone

    def _together(self, rows: list[Tensors]) -> list[Tensors] | None:
        """Runs the rows as one batch. None on any failure: running them alone then works, or names the fault."""
        try:
            outputs = self._graph.original.run({name: np.stack([row[name] for row in rows]) for name in rows[0]})
        except Exception:
            return None
        if any(x.shape[:1] != (len(rows),) or (x.dtype.kind == "f" and np.isnan(x).any()) for x in outputs.values()):
            return None
        return [{name: array[index, ...] for name, array in outputs.items()} for index in range(len(rows))]
