"""Streams the rows of a file: lines of text, JSON Lines, CSV, TSV or Parquet. For `samples` and `ortserve predict`."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from ortserve.errors import TableError, first_line
from ortserve.extras import require_extra
from ortserve.tables.delimited import DelimitedFile
from ortserve.tables.lines import json_rows, text_rows
from ortserve.tables.rows import Quoting, Row

__all__ = ["FORMATS", "Quoting", "Row", "Table"]

FORMATS = {
    ".txt": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}


class Table:
    """Empty rows and repeated headers are left out. A problem that leaves other rows unclear raises `TableError`."""

    def __init__(self, file: Path, format: str | None = None, quoting: Quoting | None = None) -> None:
        """The suffix gives the `format`, unless that is set."""
        self.file = file
        self.format = format or FORMATS.get(file.suffix.lower(), "text")
        self._quoting = quoting
        self.left_out = 0  # how many rows the latest pass over the file skipped
        if self.format == "parquet":
            require_extra("tables", "Parquet", "pyarrow")

    def rows(self, columns: Collection[str] | None = None) -> Iterator[Row]:
        """From Parquet, only `columns` are read. Other formats give every column."""
        self.left_out = 0
        try:
            for row in self._rows_and_gaps(columns):
                if row is None:
                    self.left_out += 1
                else:
                    yield row
        except OSError as error:
            raise TableError(f"{self.file} cannot be read: {error.strerror or first_line(error)}") from error

    @cached_property
    def delimited(self) -> DelimitedFile | None:
        """The reader of a CSV or TSV file. None for other formats."""
        return DelimitedFile(self.file, self._quoting) if self.format == "csv" else None

    def _rows_and_gaps(self, columns: Collection[str] | None) -> Iterator[Row | None]:
        if self.format == "parquet":
            from ortserve.tables.parquet import parquet_rows

            return parquet_rows(self.file, columns)
        if self.delimited:
            return self.delimited.rows()
        return json_rows(self.file) if self.format == "json" else text_rows(self.file)
