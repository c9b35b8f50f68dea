"""One run, from the input's first row, or from its checkpoint, to the finished output."""

import asyncio
import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import orjson

from ortserve.config.server import Settings
from ortserve.errors import ConfigError
from ortserve.file_scoring.answers import Answer, answers
from ortserve.file_scoring.changes import ChangeGuard, blaming_changes
from ortserve.file_scoring.columns import InputColumns, cell_of, kept_columns
from ortserve.file_scoring.inputs import Inputs
from ortserve.file_scoring.output import NAMED_FILES, Checkpoint, Output
from ortserve.loading.version import Version
from ortserve.pipeline.window import Window
from ortserve.tables import Quoting, Row
from ortserve.tasks.common.values import Heard

_JSON_LINE = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE


@dataclass(frozen=True)
class Options:
    input: Path
    out: Path
    columns: Sequence[str] = ()
    keep: Sequence[str] = ()
    parameters: Sequence[str] = ()  # each is NAME=VALUE
    overwrite: bool = False
    quoting: Quoting | None = None


class Display(Protocol):
    def show(self, done: Checkpoint) -> None:
        """At the start, and whenever rows have been written."""

    def show_heard(self, place: str, heard: Heard) -> None:
        """While a long recording runs."""


@contextmanager
def _explaining_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{error.filename or '--out'}: {error.strerror or error}") from error


class Run:
    @_explaining_file_errors()
    def __init__(self, options: Options, settings: Settings) -> None:
        """Makes the checks that need no model, so that a mistake shows before the model loads."""
        if options.out.exists() and options.input.exists() and options.out.samefile(options.input):
            raise ConfigError("--out is the input itself; choose another file")
        self._output = Output(options.out, options.overwrite)
        self._settings = settings
        self._inputs = Inputs(options.input, options.columns, options.parameters, options.quoting, settings)
        self.source = self._inputs.source
        self._quoting = options.quoting
        self._kept = kept_columns(options.keep, self.source)
        self.notes = list(self.source.notes)  # for the summary

    @_explaining_file_errors()
    def score(self, served: Version, display: Display) -> Checkpoint:
        inputs = self._inputs.columns_for(served.task, list(self._kept.values()))
        self.notes += inputs.notes
        with blaming_changes(self.source):
            guard = ChangeGuard(self.source, inputs)
            identity = {
                "input": self.source.fingerprint,
                NAMED_FILES: guard.files_fingerprint,
                "model": served.manifest.version,
                "precision": served.execution.precision,
                "columns": [inputs.columns, list(self._kept)],
                "parameters": self._inputs.parameters,
                "quoting": Quoting.NONE if self._quoting == Quoting.NONE else None,  # unset and csv read the same rows
            }
            with self._output.opened(identity, self.source.suits_format_1) as progress:
                display.show(progress)
                asyncio.run(self._write_rows(served, inputs, guard, progress, display))
                self._output.finish(
                    lambda lines, out: self._to_parquet(lines, out, served), lambda: guard.check_all(progress.rows)
                )
        return progress

    async def _write_rows(
        self,
        served: Version,
        inputs: InputColumns,
        guard: ChangeGuard,
        progress: Checkpoint,
        display: Display,
    ) -> None:
        rows = islice(self.source.rows({*inputs.columns, *self._kept.values()}), progress.rows, None)
        saving = asyncio.create_task(self._output.keep_saving())  # asyncio.run ends it
        window = Window(served.pipeline, self._settings.max_queue_bytes)

        def on_heard(row: Row, heard: Heard) -> None:
            display.show_heard(_printable(self._inputs.place_of(row)), heard)

        async with aclosing(answers(window, rows, inputs.value, self._inputs.parameters, on_heard)) as parts:
            async for part in parts:
                guard.check_rows(progress.rows, [answer.row for answer in part])
                lines = [self._line(index, answer) for index, answer in enumerate(part, progress.rows)]
                errors = [self._error(answer) for answer in part if answer.error is not None]
                self._output.append(lines, errors, sum(answer.truncated for answer in part))
                display.show(progress)
                if saving.done():
                    await saving  # raises its error

    def _line(self, index: int, answer: Answer) -> bytes:
        outcome = {"prediction": answer.prediction} if answer.error is None else {"error": self._error(answer)}
        kept = {name: _as_json(cell_of(answer.row.value, column)) for name, column in self._kept.items()}
        return orjson.dumps({"index": index, **outcome, **kept}, option=_JSON_LINE)

    def _error(self, answer: Answer) -> str:
        return _printable(f"{self._inputs.place_of(answer.row)}: {answer.error}")

    def _to_parquet(self, lines: Path, out: Path, served: Version) -> None:
        from ortserve.file_scoring.parquet import to_parquet

        signature = served.task.signature
        is_float32 = signature.gives in ("arrays", "vector or objects") and signature.outputs[0].dtype == "float32"
        to_parquet(lines, out, self.source, self._kept, is_float32)


def _as_json(cell: Any) -> Any:
    """Parquet has more types than JSON, and Python has larger integers than orjson."""
    if isinstance(cell, str):
        return _printable(cell)
    try:
        return orjson.Fragment(orjson.dumps(cell, default=_as_text))
    except TypeError:
        return orjson.Fragment(json.dumps(cell, default=_as_text))


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()
