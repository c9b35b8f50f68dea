"""What is scored: the rows of a table, or the images or recordings in a folder."""

import hashlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortserve.errors import TableError
from ortserve.tables import FORMATS, Row, Table

FILE_COLUMN = "file"  # a folder's only column
MEDIA_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"),
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".webm"),
)
_MOST_COLUMNS = 100_000  # JSON Lines may have other keys in each row


@dataclass
class Source:
    """Made by one pass over the input, so that a file which is broken as a whole is refused before the model loads."""

    path: Path
    table: Table | None  # None for a folder, or for one image or recording
    columns: list[str]  # empty if the rows are bare values
    count: int
    fingerprint: str  # changes with the content
    notes: list[str]  # on what was left out, or may have been misread

    @property
    def folder(self) -> Path:
        """To which the paths in its rows are relative."""
        return self.path if self.path.is_dir() else self.path.parent

    def rows(self, columns: Collection[str]) -> Iterator[Row]:
        """Each has at least those `columns`."""
        if self.table:
            return self.table.rows(columns)
        return (Row(0, {FILE_COLUMN: name}) for name in _files(self.path) if is_media(name))

    def arrow_types(self) -> dict[str, Any]:
        """Of its columns, if it is Parquet."""
        is_typed = self.table and self.table.format == "parquet"
        return {each.name: each.type for each in self.table.parquet().schema_arrow} if self.table and is_typed else {}


def is_media(name: str) -> bool:
    return name.lower().endswith(MEDIA_SUFFIXES)


def survey(path: Path) -> Source:
    try:
        if not (path.is_dir() or path.is_file()):
            raise TableError(f"{path}: there is no such file or folder")
        source = _survey_files(path) if path.is_dir() or is_media(path.name) else _survey_table(path)
    except OSError as error:
        raise TableError(f"{error.filename or path} cannot be read: {error.strerror}") from error
    if not source.count:
        header = (
            "; the first line of a table names its columns" if source.table and source.table.format == "csv" else ""
        )
        raise TableError(f"{path} has no {'rows' if source.table else 'images or recordings'}{header}")
    return source


def _survey_table(file: Path) -> Source:
    if file.suffix and file.suffix.lower() not in FORMATS:
        raise TableError(f"{file} must be one of {', '.join(FORMATS)}, or a folder of images or recordings")
    table, columns, count, notes = Table(file), dict[str, Any](), 0, []
    if table.format == "parquet":
        parquet = table.parquet()
        columns, count = dict.fromkeys(parquet.schema_arrow.names), parquet.metadata.num_rows
    else:
        with_tabs = with_breaks = first_break = 0
        for row in table.rows():
            count += 1
            if isinstance(row.value, dict) and len(columns) < _MOST_COLUMNS:
                columns |= dict.fromkeys(row.value)
            if table.format == "csv" and row.value and any("\n" in cell for cell in row.value.values()):
                with_breaks, first_break = with_breaks + 1, first_break or row.line
            with_tabs += table.format == "text" and "\t" in (row.value or "")
        if table.empty_rows:
            notes.append(f"Empty rows that were left out, and have no index: {table.empty_rows:,}.")
        if with_breaks:  # as stray quotation marks also cause
            notes.append(
                f"Rows with a line break inside quotes: {with_breaks:,}. The first starts on line {first_break}."
            )
        if with_tabs == count:
            notes.append("Every line has a tab, and was read as one text. If the file is a table, name it .tsv.")
    with file.open("rb") as content:
        return Source(file, table, list(columns), count, hashlib.file_digest(content, "sha256").hexdigest(), notes)


def _survey_files(path: Path) -> Source:
    folder, digest, count, others = path if path.is_dir() else path.parent, hashlib.sha256(), 0, 0
    for name in _files(path):
        if is_media(name):
            stamp = (folder / name).lstat()
            digest.update(ascii((name, stamp.st_size, stamp.st_mtime_ns)).encode())
            count += 1
        else:
            others += 1
    notes = [f"Files that were left out, since they are not named like images or recordings: {others:,}."]
    return Source(path, None, [FILE_COLUMN], count, digest.hexdigest(), notes if others else [])


def _files(path: Path, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """In the order of their paths, without hidden ones. Links are followed, but not in a circle."""
    if not path.is_dir():
        yield prefix.removesuffix("/") or path.name
    elif (real := os.path.realpath(path)) not in above:
        for name in sorted(os.listdir(path)):
            if not name.startswith("."):
                yield from _files(path / name, f"{prefix}{name}/", (*above, real))
