"""The output file, and the checkpoint from which a run that was stopped resumes.

Rows are appended as JSON Lines: to the output itself or, for Parquet, to a file that is converted at the end. Until the
run ends, a folder beside the output holds the checkpoint. It says how many bytes are safely on disk, and which run
wrote them.
"""

import asyncio
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from ortserve.errors import ConfigError
from ortserve.extras import require_extra
from ortserve.tables import FORMATS

NAMED_FILES = "images or recordings"  # a key of `Checkpoint.run`
_CHECKPOINT_EVERY_S = 1
_START_AGAIN = "choose another --out, or pass --overwrite to replace it"


class Checkpoint(BaseModel):
    format: Literal[1, 2] = 2
    run: dict[str, Any]  # everything that decides the output, under the names that error messages use
    rows: int = 0
    size: int = 0
    crc32: int = 0
    failed: int = 0
    truncated: int = 0
    first_error: str | None = None


class Output:
    def __init__(self, file: Path, overwrite: bool) -> None:
        """Checks the path at once, and writes nothing yet."""
        self.file = file.resolve() if file.is_symlink() else file
        self._overwrite = overwrite
        if (kind := FORMATS.get(file.suffix.lower())) not in ("json", "parquet") or file.is_dir():
            raise ConfigError(f"--out must be a file that ends in .jsonl or .parquet, unlike {file}")
        self.is_parquet = kind == "parquet"
        self._folder = self.file.with_name(f"{self.file.name}.unfinished")
        if self.is_parquet:
            require_extra("tables", "Parquet", "pyarrow")
        self._checkpoint_file = self._folder / "checkpoint.json"
        self._lines_file = self._folder / "rows.jsonl" if self.is_parquet else self.file
        existing = next(filter(Path.exists, self.file.absolute().parents))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise ConfigError(f"--out: {existing} is not a folder that can be written to")
        self._require_not_anothers()

    @contextmanager
    def opened(self, run: dict[str, Any], suits_format_1: bool) -> Iterator[Checkpoint]:
        """Gives the counts so far, which `append` updates. The caller follows with `finish`, inside the block.

        Without `suits_format_1`, a checkpoint of that format may cover misread rows, so the run starts again.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._folder / "lock").acquire(blocking=False)
        except Timeout:
            raise ConfigError(f"another run is writing {self.file} now; wait for it, or choose another --out") from None
        with lock:
            self._require_not_anothers()
            self._progress = self._resumed(run, suits_format_1) or self._started(run)
            self._is_finished = False
            with self._lines_file.open("ab") as self._lines:
                self._lines.truncate(self._progress.size)
                try:
                    yield self._progress
                finally:
                    self._save()
        if self._is_finished:
            for name in ("checkpoint.json", "rows.jsonl", "whole.parquet", "lock"):
                (self._folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # someone has put a file of their own there
                self._folder.rmdir()

    def append(self, lines: list[bytes], errors: list[str], truncated: int) -> None:
        self._lines.write(data := b"".join(lines))
        self._lines.flush()
        done = self._progress
        done.rows = done.rows + len(lines)
        done.size = done.size + len(data)
        done.crc32 = zlib.crc32(data, done.crc32)
        done.failed = done.failed + len(errors)
        done.truncated = done.truncated + truncated
        done.first_error = done.first_error or next(iter(errors), None)

    async def keep_saving(self) -> None:
        """Saves checkpoints until it is cancelled. It uses a timer, so that a slow row does not delay a checkpoint."""
        saved_rows = self._progress.rows
        while True:
            await asyncio.sleep(_CHECKPOINT_EVERY_S)
            if saved_rows != (saved_rows := self._progress.rows):
                self._save()

    def finish(self, to_parquet: Callable[[Path, Path], None], check_input: Callable[[], None]) -> None:
        """`check_input` comes last, since the conversion reads the input too."""
        if not (
            self._lines_file.exists() and os.path.samestat(self._lines_file.stat(), os.fstat(self._lines.fileno()))
        ):
            raise ConfigError(f"{self._lines_file} was removed or replaced while it was being written")
        whole = self._folder / "whole.parquet"
        if self.is_parquet:
            self._save()
            to_parquet(self._lines_file, whole)
        check_input()
        if self.is_parquet:
            with whole.open("rb+") as written:
                os.fsync(written.fileno())
            if self.file.exists():
                raise ConfigError(f"{self.file} has appeared meanwhile; move it away, and run this command again")
            whole.replace(self.file)
        self._is_finished = True

    def _require_not_anothers(self) -> None:
        is_unfinished = self._checkpoint_file.exists() and not self.is_parquet
        if self.file.exists() and not (self._overwrite or is_unfinished):
            raise ConfigError(f"{self.file} exists already; {_START_AGAIN}")

    def _started(self, run: dict[str, Any]) -> Checkpoint:
        for file in (self.file, self._lines_file):
            file.unlink(missing_ok=True)
        self._write(progress := Checkpoint(run=run))
        return progress

    def _resumed(self, run: dict[str, Any], suits_format_1: bool) -> Checkpoint | None:
        if self._overwrite or not (self._checkpoint_file.exists() and self._lines_file.exists()):
            return None
        try:
            progress = Checkpoint.model_validate_json(self._checkpoint_file.read_bytes())
        except ValidationError:
            raise ConfigError(f"{self._checkpoint_file} is damaged, or from a later ortserve; {_START_AGAIN}") from None
        if progress.format == 1:  # that format has no record of the files that rows name
            progress.run[NAMED_FILES] = run[NAMED_FILES]
        if changed := [name for name in run if progress.run.get(name) != run[name]]:
            raise ConfigError(
                f"{self.file} was begun by a run that differs in its {', '.join(changed)}; {_START_AGAIN}"
            )
        with self._lines_file.open("rb") as lines:
            crc32 = 0
            for piece in iter(lambda: lines.read(min(2**20, progress.size - lines.tell())), b""):
                crc32 = zlib.crc32(piece, crc32)
            next_row = b'{"index":%d,' % progress.rows
            # After a power cut, the part that was not yet on disk may be zeros.
            if crc32 != progress.crc32 or not next_row.startswith(lines.read(len(next_row)).rstrip(b"\0")):
                raise ConfigError(f"{self._lines_file} has changed since its run was stopped; {_START_AGAIN}")
        if progress.format == 1 and not suits_format_1:
            return None
        progress.format = 2
        return progress

    def _save(self) -> None:
        os.fsync(self._lines.fileno())
        self._write(self._progress)

    def _write(self, progress: Checkpoint) -> None:
        with (new := self._checkpoint_file.with_suffix(".new")).open("w", encoding="utf-8") as file:
            print(progress.model_dump_json(), file=file, flush=True)
            os.fsync(file.fileno())
        new.replace(self._checkpoint_file)
