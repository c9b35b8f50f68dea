"""Picks the inputs of a `samples` file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ortserve.errors import SourceError, TableError
from ortserve.tables import Row, Table

_MOST_SAMPLES = 1000

Sample = TypeVar("Sample")


def read_samples(file: Path) -> dict[int, Any]:
    """Shuffled samples, keyed by line number.

    A plain line is a string. A table's row or a JSON object is a dict with lower-case keys.
    """
    samples = _some_of(Table(file).rows(), file)
    for number, sample in samples.items():
        if not isinstance(sample, str | dict):
            raise SourceError(f"samples: line {number} of {file} must be a string or an object")
    return {number: x if isinstance(x, str) else {key.lower(): x[key] for key in x} for number, x in samples.items()}


def read_json_samples(file: Path) -> dict[int, Any]:
    """Shuffled samples, keyed by line number. Each line is parsed as JSON, whatever the file's name."""
    return _some_of(Table(file, format="json").rows(), file)


def shuffled(items: list[Sample]) -> list[Sample]:
    """A repeatable shuffle, because samples often come sorted by class."""
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))]


def _some_of(rows: Iterable[Row], file: Path) -> dict[int, Any]:
    different = {}
    try:
        for row in rows:
            if row.problem:
                raise TableError(f"line {row.line} of {file} {row.problem}")
            different[repr(row.value)] = row.line, row.value
    except TableError as error:
        raise SourceError(f"samples: {error}") from error
    if not different:
        raise SourceError(f"samples: {file} is empty")
    return dict(shuffled(list(different.values()))[:_MOST_SAMPLES])
