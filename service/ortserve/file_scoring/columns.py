"""Which columns are the model's input, and how a row becomes one."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any

from ortserve.bundle.manifest import TensorSpec
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, TableError, TooLargeError, quoted
from ortserve.file_scoring.sources import FILE_COLUMN, Source, is_media
from ortserve.tables import Row
from ortserve.tasks.common.base import Task
from ortserve.tasks.common.signature import BYTES
from ortserve.tasks.common.values import json_type

_OWN_COLUMNS = ("index", "prediction", "error")  # of the output
_UNNAMED = re.compile(r"( \(\d+\))?|Unnamed: \d+|__index_level_\d+__")  # such as the index that pandas writes
_MAY_BE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?( \(\d+\))?", re.IGNORECASE)  # a column name, perhaps a repeated one
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|#")  # of user_id, userId or "User ID"
_ID_WORDS = {"id", "uid", "uuid", "guid", "idx", "key"}  # at either end of a name
_NOT_FEATURES = {"#", "index", "row", "rowid", "rownumber", "rownum", "no", "nr", "userid", "label", "target", "class"}
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"}  # as R, spreadsheets and databases write it
_OTHER_NAMES = {"text": ("sentence",), "image": ("file", "path"), "audio": ("file", "path")}


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """Letter case counts only where two columns differ in nothing else."""
    return name if name in columns else next((x for x in columns if x.strip().casefold() == name.casefold()), None)


def named_columns(flag: str, names: Sequence[str], source: Source) -> dict[str, str]:
    """Maps each name, as it was typed, to the column's name in the file."""
    found = {}
    for name in names:
        if (column := find_column(name, source.columns)) is None:
            raise TableError(f"{flag}: {source.path} has no column {quoted(name)}; it has {_listed(source)}")
        found[name] = column
    return found


def kept_columns(names: Sequence[str], source: Source) -> dict[str, str]:
    for name in {*names} & {*_OWN_COLUMNS}:
        raise TableError(f"--keep: the output has its own column {name!r}; type it as {name.upper()!r} to keep both")
    return named_columns("--keep", names if source.table else [FILE_COLUMN, *names], source)


def cell_of(record: Any, column: str) -> Any:
    """None if the row lacks the cell. Only in JSON Lines can one row spell a name differently from the others."""
    if not isinstance(record, dict):
        return None
    return record[column] if column in record else record.get(find_column(column, list(record)))


class InputColumns:
    def __init__(
        self, source: Source, task: Task[Any], named: list[str], kept: Sequence[str], limits: Settings
    ) -> None:
        self._source = source
        self._task = task
        self._limits = limits
        self._specs = task.signature.inputs
        self._takes_numbers = task.signature.takes == "numbers"
        self._cells_are_text = source.table is not None and source.table.format in ("csv", "text")
        self.columns: list[str] = named
        self._keys: list[str] | None = None  # of the input, if it is an object: one for each column
        self._is_whole_row = False
        self.notes: list[str] = []
        self.may_name_files = task.takes_files
        if not source.table and not task.takes_files:
            raise TableError(f"{source.path} holds images or recordings, and the model takes none")
        if not source.table:
            self.columns = [FILE_COLUMN]
        elif len(named) > 1 and task.signature.takes == "json":
            self._keys = named
        elif len(named) > 1 and not (self._takes_numbers and len(self._specs) == 1):
            self._keys = [spec.name for spec in self._specs]
            if len(named) != len(self._keys):
                raise TableError(f"--column: name one column for each of the model's inputs, which are {self._keys}")
        elif not named and source.columns:
            self._choose_by_name(kept)

    def value(self, row: Row) -> Any:
        """Raises `RequestError`. It reads any file that the row names."""
        value = self._value(row)
        signature = self._task.signature
        if signature.whole and signature.takes == "numbers" and not isinstance(value, dict):
            return {signature.inputs[0].name: value}  # so that several rows are never taken for one tensor
        return value

    def _value(self, row: Row) -> Any:
        if self._is_whole_row:
            return row.value
        if not isinstance(row.value, dict):
            return self._converted(row.value, self._specs[0])
        cells = [self._cell(row, column, number) for number, column in enumerate(self.columns)]
        if self._keys:
            given = zip(self._keys, cells, strict=True)
            return {key: cell for key, cell in given if cell is not None or self._takes_numbers}
        return cells[0] if len(cells) == 1 else cells

    def file_names(self, row: Row) -> list[str]:
        """The names of the files that `value` may read for this row."""
        cells = [cell_of(row.value, x) for x in self.columns] if isinstance(row.value, dict) else [row.value]
        return list(filter(None, map(self._file_name, map(_unwrapped, cells))))

    def _choose_by_name(self, kept: Sequence[str]) -> None:
        columns = self._source.columns
        signature = self._task.signature
        if signature.takes == "json":
            self.columns = columns
            self._is_whole_row = True
            return
        found = {}
        for spec in self._specs:
            candidates = (find_column(name, columns) for name in (spec.name, *_OTHER_NAMES.get(spec.name, ())))
            if column := next(filter(None, candidates), None):
                found[spec.name] = column
        required = {spec.name for spec in self._specs} - signature.optional
        features = [column for column in columns if column not in kept and not _UNNAMED.fullmatch(column)]
        is_vector = self._takes_numbers and len(self._specs) == 1
        if required <= found.keys() and (required or len(found) == 1):  # with none required, they are alternatives
            self.columns = list(found.values())
            self._keys = list(found) if len(self._specs) > 1 else None
            self._require_no_namesakes()
        elif is_vector and self._specs[0].shape == (len(features),):
            self._require_features(features)
            self.columns = features
            self.notes.append(f"The model's values came from the columns {quoted(features, 300)}.")
        else:
            wanted = (" and " if required else " or ").join(
                x.name for x in self._specs if x.name in required or not required
            )
            others = f". Or --keep all but the values: {len(features)} columns do not fit {list(self._specs[0].shape)}"
            raise TableError(
                f"it is not clear which column of {self._source.path} holds the model's {wanted}; it has "
                f"{_listed(self._source)}. Choose with --column{others if is_vector else ''}"
            )

    def _require_no_namesakes(self) -> None:
        for column in self.columns:
            for number, other in enumerate(self._source.columns, 1):
                if other == f"{column} ({number})":
                    raise TableError(
                        f"{self._source.path} has two columns named {quoted(column)}. Choose with --column, which "
                        f"knows the later one as {quoted(other)}"
                    )

    def _require_features(self, columns: list[str]) -> None:
        """Refuses columns that look like no features. Their count may fit by chance, if a real feature is missing."""
        path = self._source.path
        if all(map(_NUMBER.fullmatch, columns)) and columns != list(map(str, range(len(columns)))):
            raise TableError(f"the first line of {path} holds numbers; add one that names the columns")
        if stray := next(filter(_names_no_feature, columns), None):
            raise TableError(
                f"the model takes {len(columns)} values, and {path} has that many only with {quoted(stray)}, which is "
                "named like an id or a label. Add the column that is missing, and --keep this one. If the model does "
                "take it, rename it, or name each of the columns with --column"
            )

    def _cell(self, row: Row, column: str, number: int) -> Any:
        spec = next((x for x in self._specs if self._keys and x.name == self._keys[number]), self._specs[0])
        is_numeric = self._takes_numbers and spec.dtype != BYTES
        is_part_of_vector = len(self.columns) > 1 and not self._keys
        cell = cell_of(row.value, column)
        if is_numeric and (is_part_of_vector or spec.shape in ((), (1,))):
            cell = self._number(row, column, spec)
        elif cell is None or (self._cells_are_text and not cell.strip()):
            if self._keys and len(self._keys) > 1 and spec.name in self._task.signature.optional:
                return None
            raise InvalidInputError(f"{quoted(column)} has no value")
        else:
            cell = self._converted(cell, spec)
        needs_brackets = self._takes_numbers and spec.shape == (1,) and not is_part_of_vector
        return [cell] if needs_brackets and not isinstance(cell, list | dict) else cell

    def _number(self, row: Row, column: str, spec: TensorSpec) -> Any:
        """None for a missing value, which the task takes or refuses. A row that lacks the cell may be damaged."""
        if column not in row.value and find_column(column, list(row.value)) is None:
            raise InvalidInputError(f"it has no key {quoted(column)}; write a missing value as null")
        cell = self._converted(cell_of(row.value, column), spec)
        if cell is None and row.is_short:
            raise InvalidInputError("it has fewer fields than the first line; write a missing value as an empty field")
        return cell

    def _converted(self, cell: Any, spec: TensorSpec) -> Any:
        if self._takes_numbers and spec.dtype != BYTES:
            if self._cells_are_text and _MAY_BE_THOUSANDS.fullmatch(cell) and self._may_group_with_points:
                raise InvalidInputError(
                    f"in a file with semicolons, the point in {quoted(cell)} may mark thousands. Save the numbers "
                    "without such marks, and with commas between the fields"
                )
            return _numbers(cell) if self._cells_are_text else float(cell) if isinstance(cell, Decimal) else cell
        if self._task.signature.takes == "text" and not isinstance(cell, str | dict):
            raise InvalidInputError(f"expected a text, not {json_type(cell)}")
        if self._task.takes_files and spec.name != "text":
            cell = _unwrapped(cell)
            if name := self._file_name(cell):
                return self._content(name)
        return cell

    @cached_property
    def _may_group_with_points(self) -> bool:
        """Whether a point may separate thousands, as in 1.500.

        Spreadsheets separate fields with semicolons where the decimal mark is a comma. One number such as 0.5 in the
        file shows that the point is a decimal mark after all.
        """
        table = self._source.table
        if not (table and table.delimited and table.delimited.delimiter == ";"):
            return False
        cells = (row.value[column] for row in table.rows() if row.value for column in self.columns)
        return not any(
            cell.count(".") == 1 and "," not in cell and not _MAY_BE_THOUSANDS.fullmatch(cell) for cell in cells
        )

    def _file_name(self, cell: Any) -> str | None:
        if not (isinstance(cell, str) and is_media(cell.rstrip())):
            return None
        return cell.strip() if self._source.table else cell

    def _content(self, name: str) -> bytes:
        if "://" in name:
            raise InvalidInputError("URLs are never fetched; download the file, and give its path")
        try:
            if not (file := self._source.folder / name).is_file():
                raise InvalidInputError(f"there is no file {quoted(name, 200)} in {self._source.folder}")
            if file.stat().st_size > (limit := self._limits.max_queue_bytes):
                raise TooLargeError(f"the file is over max_queue_bytes ({limit} bytes)")
            return file.read_bytes()
        except OSError as error:
            raise InvalidInputError(f"{quoted(name, 200)} cannot be read: {error.strerror}") from None


def _unwrapped(cell: Any) -> Any:
    """Hugging Face's data sets hold a file as an object."""
    return cell["bytes"] or cell["path"] if isinstance(cell, dict) and cell.keys() == {"bytes", "path"} else cell


def _names_no_feature(column: str) -> bool:
    words = [word.lower() for word in _WORD.findall(column)]
    is_numbered = any(map(str.isdigit, column))  # id_1, id_2, ... may be token ids, which are features
    return (
        bool(words) and not is_numbered and ("".join(words) in _NOT_FEATURES or bool({words[0], words[-1]} & _ID_WORDS))
    )


def _numbers(text: str) -> Any:
    if text.strip().lower() in _MISSING:
        return None
    for parse in (int, float, json.loads, lambda each: json.loads(each.lower())):  # spreadsheets write TRUE
        with suppress(ValueError, RecursionError):
            return parse(text)
    raise InvalidInputError(f"{quoted(text)} is not a number or a JSON array; write decimals with a point, as in 0.5")


def _listed(source: Source) -> str:
    has_header = source.table and source.table.delimited
    hint = " (its first line must name the columns, with no title above it)" if has_header else ""
    return quoted(source.columns, 300) + hint if source.columns else "none"
