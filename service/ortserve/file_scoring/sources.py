"""What is scored: the rows of a table, or the images or recordings in a folder."""

import hashlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortserve.errors import TableError
from ortserve.tables import FORMATS, Quoting, Row, Table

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
    fingerprint: str  # changes with the content
    stamp: tuple[int, ...] | None = None  # of a table's file, from before it was first read
    columns: list[str] = field(default_factory=list)  # empty if the rows are bare values
    count: int = 0
    notes: list[str] = field(default_factory=list)  # on what was left out, or may surprise
    suits_format_1: bool = True  # releases that wrote format 1 checkpoints read the same rows from this input

    @property
    def folder(self) -> Path:
        """The folder that the paths in the rows are relative to."""
        return self.path if self.path.is_dir() else self.path.parent

    def rows(self, columns: Collection[str]) -> Iterator[Row]:
        """Each row has at least these `columns`."""
        if self.table:
            return self.table.rows(columns)
        return (Row(0, {FILE_COLUMN: name}) for name in _files(self.path) if is_media(name))

    def has_been_written(self) -> bool:
        """Whether a table's file was written to, removed or replaced, judged by `stat` alone. False for a folder."""
        return self.table is not None and _stamp(self.path) != self.stamp

    def has_other_content(self) -> bool:
        return (_content_hash(self.path) if self.table else _survey_files(self.path).fingerprint) != self.fingerprint


def is_media(name: str) -> bool:
    return name.lower().endswith(MEDIA_SUFFIXES)


def survey(path: Path, quoting: Quoting | None = None) -> Source:
    if quoting and FORMATS.get(path.suffix.lower()) != "csv":
        raise TableError(f"--quoting is only for a .csv or .tsv file; leave it out for {path}")
    try:
        if not (path.is_dir() or path.is_file()):
            raise TableError(f"{path}: there is no such file or folder")
        source = _survey_files(path) if path.is_dir() or is_media(path.name) else _survey_table(path, quoting)
    except OSError as error:
        raise TableError(f"{error.filename or path} cannot be read: {error.strerror}") from error
    if not source.count:
        header = (
            "; the first line of a table names its columns" if source.table and source.table.format == "csv" else ""
        )
        raise TableError(f"{path} has no {'rows' if source.table else 'images or recordings'}{header}")
    return source


def _survey_table(file: Path, quoting: Quoting | None) -> Source:
    if file.suffix and file.suffix.lower() not in FORMATS:
        raise TableError(f"{file} must be one of {', '.join(FORMATS)}, or a folder of images or recordings")
    table = Table(file, quoting=quoting)
    stamp = _stamp(file)
    source = Source(file, table, _content_hash(file), stamp, suits_format_1=quoting != Quoting.NONE)
    if table.format == "parquet":
        from ortserve.tables.parquet import open_parquet

        with open_parquet(file) as parquet:
            source.columns = list(dict.fromkeys(parquet.schema_arrow.names))
            source.count = parquet.metadata.num_rows
    else:
        _survey_lines(table, source)
    return source


def _survey_lines(table: Table, source: Source) -> None:
    delimited = table.delimited
    columns: dict[str, Any] = {}
    with_tabs = with_breaks = first_break = 0
    for row in table.rows():
        source.count += 1
        if isinstance(row.value, dict) and len(columns) < _MOST_COLUMNS:
            columns |= dict.fromkeys(row.value)
        if table.format == "json":
            continue
        text = "".join(row.value.values()) if isinstance(row.value, dict) else row.value or ""
        with_tabs += table.format == "text" and "\t" in text
        if "\n" in text:
            with_breaks += 1
            first_break = first_break or row.line
        if "\r" in text or (delimited and (row.problem or ('"' in text and delimited.delimiter == "\t"))):
            source.suits_format_1 = False
    if delimited and (delimited.has_repeated_header or delimited.has_spaced_fields):
        source.suits_format_1 = False
    source.columns = list(columns)
    if table.left_out:
        source.notes.append(f"Empty rows and repeated headers, which have no index: {table.left_out:,}.")
    if with_breaks:
        source.notes.append(
            f"Rows with a line break inside quotes: {with_breaks:,}. The first starts on line {first_break}."
        )
    if with_tabs == source.count:
        source.notes.append("Every line has a tab, and was read as one text. If the file is a table, name it .tsv.")


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content_hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _survey_files(path: Path) -> Source:
    folder = path if path.is_dir() else path.parent
    digest = hashlib.sha256()
    count = 0
    others = 0
    for name in _files(path):
        if is_media(name):
            stamp = (folder / name).lstat()
            digest.update(ascii((name, stamp.st_size, stamp.st_mtime_ns)).encode())
            count += 1
        else:
            others += 1
    notes = [f"Files that were left out, since they are not named like images or recordings: {others:,}."]
    return Source(path, None, digest.hexdigest(), columns=[FILE_COLUMN], count=count, notes=notes if others else [])


def _files(path: Path, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """The relative paths of all files that are not hidden, sorted. Links are followed, unless they form a cycle."""
    if not path.is_dir():
        yield prefix.removesuffix("/") or path.name
    elif (real := os.path.realpath(path)) not in above:
        for name in sorted(os.listdir(path)):
            if not name.startswith("."):
                yield from _files(path / name, f"{prefix}{name}/", (*above, real))
