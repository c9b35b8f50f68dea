"""CSV and TSV. The delimiter and the line end are found from the file itself."""

import csv
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from ortserve.errors import TableError
from ortserve.tables.lines import LONGEST_LINE, NOT_TEXT, NOT_UTF8, head_of, read_lines
from ortserve.tables.rows import Quoting, Row

_FIRST_ROWS = 20
_NO_DELIMITER = "\x1f"
_EXCEL_HINT = re.compile('"?sep=."?', re.IGNORECASE)  # a first line that names the delimiter
_FIRST_LINE_ENDS_IN_CR = re.compile(rb'(?:"[^"]*"|[^\r\n])*+\r(?!\r*\n)')
_HIDDEN_CR = "\ud800"  # stands in for CR, at which the csv module would end a row. No UTF-8 decodes to this


class _Record(NamedTuple):
    line: int
    fields: list[str]  # empty if the record has an error
    lines: list[str]  # as they are in the file
    error: str | None = None  # of the csv module

    @property
    def is_empty(self) -> bool:
        return not (self.error or "".join(self.fields).strip())


class DelimitedFile:
    def __init__(self, file: Path, quoting: Quoting | None = None) -> None:
        self._file = file
        self._quoting = quoting
        self._is_tsv = file.suffix.lower() == ".tsv"
        self._cr_ends_a_line = bool(_FIRST_LINE_ENDS_IN_CR.match(head_of(file)))
        self.has_spaced_fields = False  # as in `id, text`, where the space belongs to the delimiter
        self.delimiter = self._find_delimiter()
        self.has_spaced_fields = self._is_header_spaced()
        self.has_repeated_header = False  # known once the rows are read

    def rows(self) -> Iterator[Row | None]:
        """None for a row that is empty, or repeats the header as in files that were joined."""
        header: list[str] = []
        names: list[str] = []
        for record in self._records(self.delimiter):
            self._require_clear_quoting(record)
            if record.is_empty:
                yield None
            elif problem := self._problem(record, len(header or record.fields)):
                if not header:
                    raise TableError(f"line {record.line} of {self._file} {problem}")
                yield Row(record.line, None, problem=problem)
            elif not header:
                header = record.fields
                names = _distinct([name.strip() for name in header])
            elif _repeats(header, record.fields):
                self.has_repeated_header = True
                yield None
            else:
                cells = dict(zip(names, record.fields + [""] * len(names), strict=False))
                yield Row(record.line, cells, sum(map(len, record.lines)), is_short=len(record.fields) < len(names))

    def _require_clear_quoting(self, record: _Record) -> None:
        """Spreadsheets quote TSV cells, and many data sets do not. That matters only if a cell starts with a quote."""
        if self._is_tsv and self.delimiter == "\t" and not self._quoting and '\t"' in f"\t{record.lines[0]}":
            raise TableError(
                f"line {record.line} of {self._file} has a cell that starts with a quotation mark, which in TSV may "
                "enclose the cell or be part of its text. For `ortserve predict`, add --quoting csv if a spreadsheet "
                "or pandas wrote the file, and --quoting none if the marks are text. For `samples`, name the file .csv "
                "in the first case, and convert it to JSON Lines in the second"
            )

    def _problem(self, record: _Record, width: int) -> str | None:
        """What is wrong with this record, if anything. Raises `TableError` for a problem that may hide other rows."""
        place = f"line {record.line} of {self._file}"
        if record.error:
            problem = f"is not valid CSV: {record.error}. A quotation mark inside quotes must be written twice"
            if len(record.lines) > 1:
                raise TableError(f"{place} opens a quotation, and {problem}")
            return problem
        if self._may_join_rows(record, width) and not self._quotes_on_purpose:
            raise TableError(
                f"{place} opens a quotation that ends on line {record.line + len(record.lines) - 1}, but each of "
                'those lines looks like a row. If they are rows, write such a cell as "size 5""": in quotes, with its '
                "own mark twice. If they are one row, say so by putting the header's names in quotes"
            )
        if NOT_TEXT.search("".join(record.fields)):
            return NOT_UTF8
        if len(record.fields) > width and not self._has_only_spare_delimiters(record, width):
            return (
                f"has {len(record.fields)} fields, and the first line {width}. The first line must name every "
                f"column, and a cell that holds {self.delimiter!r} must be in quotes"
            )
        return None

    def _has_only_spare_delimiters(self, record: _Record, width: int) -> bool:
        """Some programs end every row with a delimiter. In only some rows, it shows that a text was cut at a comma."""
        if "".join(record.fields[width:]).strip():
            return False
        is_cut_sentence = any(field.startswith(" ") and field.strip() for field in record.fields[1:])
        is_cut_sentence |= self.has_spaced_fields  # every field then starts with a space, so assume a cut
        return len(record.fields) == self._fewest_fields and not is_cut_sentence

    def _may_join_rows(self, record: _Record, width: int) -> bool:
        """Two stray quotation marks, as in `"great` and `size 5"`, make valid CSV of all that lies between them."""
        if len(record.lines) == 1 or width == 1:
            return False
        lines = [line for line in record.lines if line.strip()]
        is_unlike_prose = self.delimiter == "\t" or self.has_spaced_fields
        between_fields = re.compile(self.delimiter if is_unlike_prose else f"{self.delimiter}(?! )")
        are_numbered = [line.partition(self.delimiter)[0].isdigit() for line in lines]
        is_like_the_first = all(are_numbered) or not are_numbered[0]
        return is_like_the_first and all(len(between_fields.findall(line)) >= width - 1 for line in lines)

    @cached_property
    def _fewest_fields(self) -> int:
        """The smallest number of fields in any row below the header."""
        records = self._filled_records(self.delimiter)
        return min(len(record.fields) for record in islice(records, 1, None) if not record.error)

    @cached_property
    def _quotes_on_purpose(self) -> bool:
        """Whether the file has what only a writer of CSV makes: a quoted header, or a doubled quotation mark."""
        for number, record in enumerate(self._filled_records(self.delimiter)):
            if any(_is_quoted(cell, record) for cell in record.fields if number == 0 or '"' in cell):
                return True
        return False

    def _find_delimiter(self) -> str:
        fits = {each: self._fit(each) for each in ",;\t"}
        if not any(fits.values()):  # one column, in which a spreadsheet need not have quoted a comma
            return "\t" if self._is_tsv else _NO_DELIMITER
        return max(fits, key=fits.__getitem__)

    def _is_header_spaced(self) -> bool:
        header = next(self._filled_records(self.delimiter), None)
        later_names = header.fields[1:] if header and self.delimiter != "\t" else []
        return bool(later_names) and all(name.startswith(" ") for name in later_names)

    def _fit(self, delimiter: str) -> tuple[int, ...]:
        """A sort key for a delimiter: empty unless it splits the header, and higher if the first rows split alike."""
        widths = [len(record.fields) for record in islice(self._filled_records(delimiter), _FIRST_ROWS)]
        fits_name = self._is_tsv and delimiter == "\t"
        return (fits_name, widths.count(widths[0]), widths[0]) if widths and widths[0] > 1 else ()

    def _filled_records(self, delimiter: str) -> Iterator[_Record]:
        return (record for record in self._records(delimiter) if not record.is_empty)

    def _records(self, delimiter: str) -> Iterator[_Record]:
        def noted_lines() -> Iterator[str]:
            for number, line in enumerate(read_lines(self._file, self._cr_ends_a_line), 1):
                lines.append(line)
                text = line.rstrip("\r\n")
                is_hint = number == 1 and _EXCEL_HINT.fullmatch(text)
                yield "\n" if is_hint else text.replace("\r", _HIDDEN_CR) + line[len(text) :]

        csv.field_size_limit(LONGEST_LINE)
        quoting: Literal[0, 3] = csv.QUOTE_NONE if self._quoting == Quoting.NONE else csv.QUOTE_MINIMAL
        reader = csv.reader(
            noted_lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=self.has_spaced_fields
        )
        while True:
            start = reader.line_num + 1
            lines: list[str] = []
            try:
                if (fields := next(reader, None)) is None:
                    return
            except csv.Error as error:
                yield _Record(start, [], lines, str(error))
            else:
                yield _Record(start, [field.replace(_HIDDEN_CR, "\r") for field in fields], lines)


def _is_quoted(cell: str, record: _Record) -> bool:
    escaped = cell.replace('"', '""')
    return f'"{escaped}"' in "".join(record.lines)


def _repeats(header: list[str], fields: list[str]) -> bool:
    """Whether a row repeats the header. One word, or pandas's numbered columns, could be data and do not count."""
    if len(header) == 1 or fields[1:] != header[1:] or fields[0].removeprefix("\ufeff") != header[0]:
        return False
    return any(map(str.isalpha, "".join(header)))


def _distinct(names: list[str]) -> list[str]:
    """A name that comes again gets its column's number, so that it hides no column."""
    seen: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        seen[f"{name} ({number})" if name in seen else name] = None
    return list(seen)
