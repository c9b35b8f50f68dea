"""Streams the rows of a file: lines of text, JSON Lines, CSV, TSV or Parquet. For `samples` and `ortserve predict`."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ortserve.errors import TableError, first_line
from ortserve.extras import require_extra

FORMATS = {
    ".txt": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_LONGEST_LINE = 2**26
_PARQUET_ROWS = 64  # at once; each may hold a photo
_FIRST_ROWS = 20
_PLAIN_TSV = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
_NO_DELIMITER = "\x1f"
_NOT_TEXT = re.compile("[\udc80-\udcff]|\0.\0")  # a byte that `surrogateescape` has kept, or UTF-16
_EXCEL_HINT = re.compile('"?sep=."?\n', re.IGNORECASE)  # a first line that names the delimiter
_NOT_UTF8 = 'is not UTF-8 text; in a spreadsheet, save the file as "CSV UTF-8"'
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Row(NamedTuple):
    line: int  # on which it starts. In Parquet, its number
    value: Any  # a line of text, a JSON value, or a dict of a table's columns
    size: int = 0  # roughly, in bytes
    problem: str | None = None  # as it would follow "line 7"


class Table:
    """Empty rows are left out. A problem that leaves the later rows unclear raises `TableError`."""

    def __init__(self, file: Path, strict_quotes: bool = True, format: str | None = None) -> None:
        """The suffix gives the `format`, unless that is set.

        Without `strict_quotes`, a misplaced quotation mark in CSV is read as best it can be.
        """
        self.file, self._strict_quotes = file, strict_quotes
        self.format = format or FORMATS.get(file.suffix.lower(), "text")
        self.empty_rows = 0  # that the latest reading has left out
        if self.format == "parquet":
            require_extra("tables", "Parquet", "pyarrow")

    def rows(self, columns: Collection[str] | None = None) -> Iterator[Row]:
        """Parquet reads only those `columns`; other formats give all."""
        try:
            if self.format == "parquet":
                yield from self._parquet_rows(columns)
            elif self.format == "csv":
                yield from self._csv_rows()
            else:
                self.empty_rows = 0
                for number, line in enumerate(self._lines(), 1):
                    if _NOT_TEXT.search(line):
                        yield Row(number, None, problem=_NOT_UTF8)
                    elif line.strip():
                        row = Row(number, line.removesuffix("\n"), len(line))
                        yield _parsed(row) if self.format == "json" else row
                    else:
                        self.empty_rows += 1
        except OSError as error:
            raise TableError(f"{self.file} cannot be read: {error.strerror or first_line(error)}") from error

    def parquet(self) -> Any:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            return pq.ParquetFile(self.file, buffer_size=2**20, pre_buffer=False)  # or it would hold a whole row group
        except (pa.ArrowException, OSError) as error:
            raise TableError(f"{self.file} is not readable Parquet: {first_line(error)}") from error

    def _parquet_rows(self, columns: Collection[str] | None) -> Iterator[Row]:
        import pyarrow as pa

        number = 0
        try:
            with self.parquet() as file:
                for batch in file.iter_batches(_PARQUET_ROWS, columns=columns and list(columns), use_threads=False):
                    size = batch.nbytes // max(len(batch), 1)
                    for record in batch.to_pylist():
                        yield Row(number := number + 1, record, size)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise TableError(f"{self.file} cannot be read after row {number}: {first_line(error)}") from error

    def _lines(self) -> Iterator[str]:
        with self.file.open(encoding="utf-8-sig", errors="surrogateescape") as text:
            for number, line in enumerate(iter(partial(text.readline, _LONGEST_LINE + 1), ""), 1):
                if len(line) > _LONGEST_LINE:
                    raise TableError(f"line {number} of {self.file} is over the limit of {_LONGEST_LINE} characters")
                if number == 1 and line.startswith(("\udcff\udcfe", "\udcfe\udcff")):  # as UTF-16 does
                    raise TableError(f"{self.file} {_NOT_UTF8}")
                yield "\n" if number == 1 and self.format == "csv" and _EXCEL_HINT.fullmatch(line) else line

    def _csv_rows(self) -> Iterator[Row]:
        header: list[str] = []
        for row in self._records(**self._dialect):
            if row.value and _NOT_TEXT.search("".join(row.value)):
                row = row._replace(problem=_NOT_UTF8)
            if not header:
                if row.problem:
                    raise TableError(f"line {row.line} of {self.file} {row.problem}")
                header = _distinct([name.strip() for name in row.value])
            elif not row.value:
                yield row
            elif "".join(row.value[len(header) :]).strip():
                problem = f"has {len(row.value)} fields, and the first line {len(header)}"
                yield row._replace(value=None, problem=problem)
            else:
                yield row._replace(value=dict(zip(header, row.value + [""] * len(header), strict=False)))

    def _records(self, **dialect: Any) -> Iterator[Row]:
        csv.field_size_limit(_LONGEST_LINE)
        reader, self.empty_rows = csv.reader(self._lines(), **dialect), 0
        while True:
            line = reader.line_num + 1
            try:
                if (fields := next(reader, None)) is None:
                    return
            except csv.Error as error:
                problem = f"is not valid CSV: {error}. A quotation mark inside quotes must be written twice"
                if reader.line_num > line:  # the lines that it has swallowed may be rows
                    raise TableError(f"line {line} of {self.file} opens a quotation, and {problem}") from error
                yield Row(line, None, problem=problem)
            else:
                if (text := "".join(fields)).strip():
                    yield Row(line, fields, len(text))
                else:
                    self.empty_rows += 1

    @cached_property
    def _dialect(self) -> dict[str, Any]:
        is_tsv = self.file.suffix.lower() == ".tsv"
        fits = {each: self._fit(each, is_tsv) for each in ",;\t"}
        delimiter = max(fits, key=fits.__getitem__)
        if not any(fits.values()):  # one column, in which a spreadsheet need not have quoted a comma
            delimiter = "\t" if is_tsv else _NO_DELIMITER
        if delimiter == "\t" and not self._quotes_as_spreadsheets_do():
            return _PLAIN_TSV
        return {"delimiter": delimiter, "strict": self._strict_quotes}

    def _fit(self, delimiter: str, is_tsv: bool) -> tuple[int, ...]:
        """Empty unless it splits the header. The best one also splits the first rows as it does the header."""
        widths = [len(row.value or ()) for row in islice(self._records(delimiter=delimiter), _FIRST_ROWS)]
        return (is_tsv and delimiter == "\t", widths.count(widths[0]), widths[0]) if widths and widths[0] > 1 else ()

    def _quotes_as_spreadsheets_do(self) -> bool:
        """In tab-separated data sets, a quotation mark is often just a character. Two such marks would join rows."""
        may_join_rows = False
        try:
            for row in self._records(delimiter="\t", strict=True):
                if row.problem:
                    return False
                may_join_rows |= any("\t" in cell and "\n" in cell for cell in row.value)
        except TableError:
            return False
        return not may_join_rows or len({len(row.value) for row in self._records(**_PLAIN_TSV)}) > 1


def _parsed(row: Row) -> Row:
    try:
        value = json.loads(row.value)
        if _SURROGATE.search(row.value):  # half of an emoji becomes U+FFFD, as it does in a request
            value = json.loads(
                json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
        return row._replace(value=None, problem=f"is not JSON: {cause}")
    return row._replace(value=value)


def _distinct(names: list[str]) -> list[str]:
    """A name that comes again gets its column's number, so that it hides no column."""
    seen: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        seen[f"{name} ({number})" if name in seen else name] = None
    return list(seen)
