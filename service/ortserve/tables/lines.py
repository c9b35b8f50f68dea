"""The lines of a UTF-8 file, and the formats that have one row on each."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ortserve.errors import TableError, first_line
from ortserve.tables.rows import Row

LONGEST_LINE = 2**26
NOT_TEXT = re.compile("[\udc80-\udcff]|\0.\0")  # a byte that `surrogateescape` has kept, or UTF-16
NOT_UTF8 = 'is not UTF-8 text; in a spreadsheet, save the file as "CSV UTF-8"'
_HEAD_BYTES = 2**20
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def head_of(file: Path) -> bytes:
    with file.open("rb") as content:
        return content.read(_HEAD_BYTES)


def read_lines(file: Path, cr_ends_a_line: bool) -> Iterator[str]:
    """Yields each line with its line end unchanged."""
    with file.open(encoding="utf-8-sig", errors="surrogateescape", newline="" if cr_ends_a_line else "\n") as text:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise TableError(f"line {number} of {file} is over the limit of {LONGEST_LINE} characters")
            if number == 1 and line.startswith(("\udcff\udcfe", "\udcfe\udcff")):  # UTF-16's byte order mark
                raise TableError(f"{file} {NOT_UTF8}")
            yield line


def text_rows(file: Path) -> Iterator[Row | None]:
    """None for an empty line. A lone CR is part of a text, unless the file ends its lines in no other way."""
    return _line_rows(file, cr_ends_a_line=b"\n" not in head_of(file))


def json_rows(file: Path) -> Iterator[Row | None]:
    """None for an empty line."""
    return (_parsed(row) if row and not row.problem else row for row in _line_rows(file, cr_ends_a_line=True))


def _line_rows(file: Path, cr_ends_a_line: bool) -> Iterator[Row | None]:
    for number, line in enumerate(read_lines(file, cr_ends_a_line), 1):
        if NOT_TEXT.search(line):
            yield Row(number, None, problem=NOT_UTF8)
        else:
            yield Row(number, line.rstrip("\r\n"), len(line)) if line.strip() else None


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
