"""What every format's reader gives."""

from enum import StrEnum
from typing import Any, NamedTuple


class Row(NamedTuple):
    line: int  # the line on which the row starts. In Parquet, the row's number
    value: Any  # a line of text, a JSON value, or a dict of a table's columns
    size: int = 0  # roughly, in bytes
    problem: str | None = None  # why the row cannot be read, worded to follow "line 7"
    is_short: bool = False  # it has fewer fields than the header, so its last cells were filled in as empty


class Quoting(StrEnum):
    """What a quotation mark at the start of a cell means."""

    CSV = "csv"  # it encloses the cell
    NONE = "none"  # it is part of the text
