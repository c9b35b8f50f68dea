"""Which columns are the model's input, and how a row becomes one."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ortserve.bundle.manifest import TensorSpec
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, TableError, TooLargeError, quoted
from ortserve.file_scoring.sources import FILE_COLUMN, Source, is_media
from ortserve.tasks.common.base import Task, json_type
from ortserve.tasks.common.signature import BYTES

_OWN_COLUMNS = ("index", "prediction", "error")  # of the output
_PANDAS_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?( \(\d+\))?", re.IGNORECASE)  # as a header has it, perhaps again
_OTHER_NAMES = {"text": ("sentence",), "image": ("file", "path"), "audio": ("file", "path")}


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """Letter case counts only where two columns differ in nothing else."""
    return name if name in columns else next((x for x in columns if x.strip().casefold() == name.casefold()), None)


def named_columns(flag: str, names: Sequence[str], source: Source) -> dict[str, str]:
    """From each name as it was typed to that in the file."""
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
    """None if the row has none. Only in JSON Lines can one row spell a name differently from the others."""
    if not isinstance(record, dict):
        return None
    return record[column] if column in record else record.get(find_column(column, list(record)))


class InputColumns:
    def __init__(
        self, source: Source, task: Task[Any], named: list[str], kept: Sequence[str], limits: Settings
    ) -> None:
        self._source, self._task, self._limits, self._specs = source, task, limits, task.signature.inputs
        self._takes_numbers = task.signature.takes == "numbers"
        self._cells_are_text = source.table is not None and source.table.format in ("csv", "text")
        self.columns: list[str] = named
        self._keys: list[str] | None = None  # of the input, if it is an object: one for each column
        self._is_whole_row = False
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

    def value(self, record: Any) -> Any:
        """Raises `RequestError`. It reads any file that the row names."""
        if self._is_whole_row:
            return record
        if not isinstance(record, dict):
            return self._converted(record, self._specs[0])
        cells = [self._cell(record, column, number) for number, column in enumerate(self.columns)]
        if self._keys:
            return {key: cell for key, cell in zip(self._keys, cells, strict=True) if cell is not None}
        return cells[0] if len(cells) == 1 and not self._is_one_number(cells[0]) else cells

    def _choose_by_name(self, kept: Sequence[str]) -> None:
        columns, signature = self._source.columns, self._task.signature
        if signature.takes == "json":
            self.columns, self._is_whole_row = columns, True
            return
        found = {}
        for spec in self._specs:
            candidates = (find_column(name, columns) for name in (spec.name, *_OTHER_NAMES.get(spec.name, ())))
            if column := next(filter(None, candidates), None):
                found[spec.name] = column
        required = {spec.name for spec in self._specs} - signature.optional
        features = [column for column in columns if column not in kept and not _PANDAS_INDEX.fullmatch(column)]
        is_vector = self._takes_numbers and len(self._specs) == 1
        if required <= found.keys() and (required or len(found) == 1):  # with none required, they are alternatives
            self.columns, self._keys = list(found.values()), list(found) if len(self._specs) > 1 else None
        elif is_vector and self._specs[0].shape == (len(features),):
            if all(map(_NUMBER.fullmatch, features)) and features != list(map(str, range(len(features)))):
                raise TableError(f"the first line of {self._source.path} holds numbers; add one that names the columns")
            self.columns = features
        else:
            wanted = (" and " if required else " or ").join(
                x.name for x in self._specs if x.name in required or not required
            )
            others = f". Or --keep all but the values: {len(features)} columns do not fit {list(self._specs[0].shape)}"
            raise TableError(
                f"it is not clear which column of {self._source.path} holds the model's {wanted}; it has "
                f"{_listed(self._source)}. Choose with --column{others if is_vector else ''}"
            )

    def _cell(self, record: dict[str, Any], column: str, number: int) -> Any:
        spec = next((x for x in self._specs if self._keys and x.name == self._keys[number]), self._specs[0])
        cell = cell_of(record, column)
        if cell is None or (self._cells_are_text and not cell.strip()):
            if self._keys and len(self._keys) > 1 and spec.name in self._task.signature.optional:
                return None
            raise InvalidInputError(f"{quoted(column)} has no value")
        return self._converted(cell, spec)

    def _converted(self, cell: Any, spec: TensorSpec) -> Any:
        if self._takes_numbers and spec.dtype != BYTES:
            return _numbers(cell) if self._cells_are_text else float(cell) if isinstance(cell, Decimal) else cell
        if self._task.signature.takes == "text" and not isinstance(cell, str | dict):
            raise InvalidInputError(f"expected a text, not {json_type(cell)}")
        if self._task.takes_files and spec.name != "text":
            if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # as Hugging Face's data sets hold a file
                cell = cell["bytes"] or cell["path"]
            if isinstance(cell, str) and is_media(cell.rstrip()):
                return self._content(cell.strip() if self._source.table else cell)
        return cell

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

    def _is_one_number(self, cell: Any) -> bool:
        return self._takes_numbers and self._specs[0].shape == (1,) and not isinstance(cell, list | dict)


def _numbers(text: str) -> Any:
    for parse in (int, float, lambda each: json.loads(each.lower())):  # spreadsheets write TRUE
        with suppress(ValueError, RecursionError):
            return parse(text)
    raise InvalidInputError(f"{quoted(text)} is not a number or a JSON array; write decimals with a point, as in 0.5")


def _listed(source: Source) -> str:
    return quoted(source.columns, 300) if source.columns else "none"
