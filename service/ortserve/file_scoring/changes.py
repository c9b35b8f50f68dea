"""Stops a run whose input changes, so that no output or checkpoint mixes rows from before and after an edit."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ortserve.errors import TableError
from ortserve.file_scoring.columns import InputColumns
from ortserve.file_scoring.sources import Source
from ortserve.tables import Row


class ChangeGuard:
    """Check rows after reading them and before writing their answers: if unchanged then, they were so when read."""

    def __init__(self, source: Source, inputs: InputColumns) -> None:
        self._source = source
        self._inputs = inputs
        self._stamps = array("Q", self._stamp_rows())  # for each row, a hash of its files' names, sizes and times
        _require_unwritten(source)

    @property
    def files_fingerprint(self) -> str:
        return hashlib.sha256(self._stamps).hexdigest()

    def check_rows(self, first_index: int, rows: Sequence[Row]) -> None:
        _require_unwritten(self._source)
        for index, row in enumerate(rows, first_index) if self._inputs.may_name_files else ():
            if index >= len(self._stamps) or self._stamp(row) != self._stamps[index]:
                raise self._files_changed()

    def check_all(self, rows_written: int) -> None:
        """Also finds an edit that the file system has not reported, and one to a file that was scored earlier."""
        _require_unwritten(self._source)
        if rows_written != self._source.count or self._source.has_other_content():
            raise _changed(self._source.path)
        if array("Q", self._stamp_rows()) != self._stamps:
            raise self._files_changed()

    def _files_changed(self) -> TableError:
        return _changed(f"a file that {self._source.path} names" if self._source.table else self._source.path)

    def _stamp_rows(self) -> Iterator[int]:
        return map(self._stamp, self._source.rows(self._inputs.columns) if self._inputs.may_name_files else ())

    def _stamp(self, row: Row) -> int:
        files = [(name, _size_and_time(self._source.folder / name)) for name in self._inputs.file_names(row)]
        return int.from_bytes(hashlib.blake2b(ascii(files).encode(), digest_size=8).digest())


@contextmanager
def blaming_changes(source: Source) -> Iterator[None]:
    """Replaces any error with "the input changed" if it has: a table that is being rewritten can fail in any way."""
    try:
        yield
    except Exception:
        _require_unwritten(source)
        raise


def _require_unwritten(source: Source) -> None:
    if source.has_been_written():
        raise _changed(source.path)


def _size_and_time(file: Path) -> tuple[int, int] | None:
    """None for a file that cannot be read, since that fails only the row which names it."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _changed(what: Path | str) -> TableError:
    return TableError(
        f"{what} changed during the run, so the output is unfinished. To score it as it is now, run the command again "
        "with --overwrite; to resume, put it back as it was, and run the command without"
    )
