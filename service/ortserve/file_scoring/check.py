"""Runs a file through both the served model and the original, and compares their answers."""

import asyncio
import math
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import aclosing, closing
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ortserve.child import Children, Progress
from ortserve.config.server import Settings
from ortserve.errors import ConfigError, TableError
from ortserve.file_scoring.answers import Answer, answers
from ortserve.file_scoring.inputs import Inputs
from ortserve.loading.version import Version
from ortserve.models.differences import gives_vectors
from ortserve.pipeline.window import Window
from ortserve.tasks.common.agreement import DIFFERENT

_ROUNDING = 1e-6


@dataclass(frozen=True)
class ComparedRow:
    place: str
    value: Any
    served: Any  # a prediction, or the error
    original: Any
    similarity: float  # see `Task.similarity`
    gap: float  # the largest difference between corresponding numbers of the two predictions
    difference: str | None  # how they differ, if by more than rounding


@dataclass(frozen=True)
class Check:
    original: str  # the name of the original model
    rows: list[ComparedRow]  # those that differ most come first
    unusable: list[str]  # the errors of rows that neither could answer
    same: int  # the number of rows that agree
    cosine: float | None  # the mean over all rows, for a model that gives vectors
    problem: str | None  # why they do not agree


def check(inputs: Inputs, served: Version, most_rows: int, settings: Settings, progress: Progress) -> Check:
    if served.built.source.kind == "bundle":
        raise ConfigError("a built bundle does not hold its original; name the model that it was built from")
    columns = inputs.columns_for(served.task)
    values: dict[int, Any] = {}  # by the id of its row

    def value_of(row: Any) -> Any:
        values[id(row)] = columns.value(row)
        return deepcopy(values[id(row)])  # a hook may change it

    async def served_answers() -> list[Answer]:
        rows = islice(inputs.source.rows(set(columns.columns)), most_rows)
        window = Window(served.pipeline, settings.max_queue_bytes)
        async with aclosing(answers(window, rows, value_of, inputs.parameters, lambda row, heard: None)) as parts:
            return [answer async for part in parts for answer in part]

    ours = asyncio.run(served_answers())
    readable = [each for each in ours if id(each.row) in values]
    names, theirs = _original_answers(served, [values[id(each.row)] for each in readable], inputs, progress)
    rows = [
        _compared(served, inputs.place_of(answer.row), values[id(answer.row)], answer, original)
        for answer, original in zip(readable, theirs, strict=True)
        if not (answer.error and isinstance(original, Exception))
    ]
    compared = {each.place for each in rows}
    unusable = [f"{place}: {x.error}" for x in ours if x.error and (place := inputs.place_of(x.row)) not in compared]
    if not rows:
        raise TableError(f"no row can be answered; the first error is in {unusable[0]}")
    rows.sort(key=lambda each: (round(each.similarity, 4), -each.gap))
    return _judged(served, " and ".join(names), rows, unusable)


def _original_answers(served: Version, values: list[Any], inputs: Inputs, progress: Progress) -> tuple[Any, list[Any]]:
    built = served.built
    with tempfile.TemporaryDirectory() as scratch, closing(Children()) as children:
        (exchange := Path(scratch, "exchange")).write_bytes(pickle.dumps((values, inputs.parameters)))
        arguments = {
            "source": built.source.model_dump(mode="json"),
            "commit": built.origin and built.origin.commit,
            "bundle": str(built.bundle.folder),
            "exchange": str(exchange),
        }
        names = children.call("ortserve.builder.original_answers:original_answers", arguments, progress)
        return names, pickle.loads(exchange.read_bytes())


def _compared(served: Version, place: str, value: Any, answer: Answer, original: Any) -> ComparedRow:
    if answer.error or isinstance(original, Exception):
        ours = f"error: {answer.error}" if answer.error else answer.prediction
        theirs = f"error: {original}" if isinstance(original, Exception) else original
        return ComparedRow(place, value, ours, theirs, DIFFERENT, math.inf, "only one of the two answers")
    ours = answer.prediction
    pairs = zip(_numbers(ours), _numbers(original), strict=False)
    gap = max((abs(one - other) for one, other in pairs), default=0)
    task = served.task
    return ComparedRow(
        place, value, ours, original, task.similarity(ours, original), gap, task.difference(ours, original)
    )


def _numbers(prediction: Any) -> Iterator[float]:
    """The floats in a prediction: its scores and values, but not integers such as offsets."""
    if isinstance(prediction, np.ndarray) and prediction.dtype.kind == "f":
        yield from prediction.ravel().tolist()
    elif isinstance(prediction, float | np.floating):
        yield float(prediction)
    elif isinstance(prediction, list | dict):
        for each in [prediction[key] for key in sorted(prediction)] if isinstance(prediction, dict) else prediction:
            yield from _numbers(each)


def _judged(served: Version, original: str, rows: list[ComparedRow], unusable: list[str]) -> Check:
    """FP32 may differ only by rounding. A lower precision is held to the accuracy budget."""
    budget = served.entry.config.accuracy
    is_exact = served.execution.precision == "fp32"
    same = sum(not x.difference if is_exact else x.similarity >= budget.cosine - _ROUNDING for x in rows)
    cosine = fmean(each.similarity for each in rows) if gives_vectors(served) and not served.manifest.hooks else None
    problem = None
    if is_exact:
        problem = "in FP32 they should differ only by rounding" if same < len(rows) else None
    elif cosine is not None and cosine < budget.cosine:
        problem = f"accuracy.cosine is {budget.cosine:g}"
    elif cosine is None and same < budget.same_label * len(rows):
        problem = f"accuracy.same_label is {budget.same_label:g}"
    elif budget.max_score_error and max(each.gap for each in rows) > budget.max_score_error:
        problem = f"accuracy.max_score_error is {budget.max_score_error:g}"
    return Check(original, rows, unusable, same, cosine, problem)
