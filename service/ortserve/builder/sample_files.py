"""Reads a `samples` file: lines of text, JSON Lines, or a table with a header."""

import csv
import io
import json
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ortserve.errors import SourceError

_MOST_SAMPLES = 1000

Sample = TypeVar("Sample")


def read_samples(file: Path) -> dict[int, Any]:
    """By line number, shuffled. A line is a string; a table's row or JSON object is a dict (lower-case keys)."""
    if file.suffix.lower() in (".csv", ".tsv"):
        return _some_of(_table_rows(file), file)
    lines = read_lines(file)
    if file.suffix.lower() not in (".jsonl", ".ndjson"):
        return dict(lines)
    return {number: _json_sample(line, number, file) for number, line in lines.items()}


def read_lines(file: Path) -> dict[int, str]:
    return _some_of({number: line for number, line in enumerate(_text(file).split("\n"), 1) if line.strip()}, file)


def shuffled(items: list[Sample]) -> list[Sample]:
    """Samples often come sorted by class."""
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))]


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SourceError(f"samples: {file} must be a UTF-8 text file with one input a line: {error}") from error


def _some_of(by_line: dict[int, Sample], file: Path) -> dict[int, Sample]:
    if not by_line:
        raise SourceError(f"samples: {file} is empty")
    different = {repr(sample): (number, sample) for number, sample in by_line.items()}
    return dict(shuffled(list(different.values()))[:_MOST_SAMPLES])


def _json_sample(line: str, number: int, file: Path) -> Any:
    try:
        sample = json.loads(line)
    except json.JSONDecodeError as error:
        raise SourceError(
            f"samples: line {number} of {file} is not JSON: {error.msg} at column {error.colno}"
        ) from error
    if not isinstance(sample, str | dict):
        raise SourceError(f"samples: line {number} of {file} must be a string or an object")
    return sample if isinstance(sample, str) else {key.lower(): value for key, value in sample.items()}


def _table_rows(file: Path) -> dict[int, dict[str, str]]:
    text = _text(file)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    # In tab-separated files, as data sets come, a quotation mark is often just a character.
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    )
    rows = {}
    try:
        for row in reader:
            if "".join(row).strip():
                rows[reader.line_num] = row
    except csv.Error as error:
        raise SourceError(f"samples: line {reader.line_num} of {file} is not valid CSV: {error}") from error
    header = [name.strip().lower() for name in rows.pop(min(rows))] if rows else []
    for number, row in rows.items():
        if "".join(row[len(header) :]).strip():
            raise SourceError(
                f"samples: line {number} of {file} has {len(row)} fields, and the first line {len(header)}"
            )
    return {number: dict(zip(header, row + [""] * len(header), strict=False)) for number, row in rows.items()}
