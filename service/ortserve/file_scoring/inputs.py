"""What `ortserve predict` and `ortserve check` are asked to run: a file's rows, and the parameters for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortserve.config.server import Settings
from ortserve.errors import ConfigError, RequestError
from ortserve.file_scoring.columns import InputColumns, named_columns
from ortserve.file_scoring.sources import survey
from ortserve.pipeline.call import Call
from ortserve.pipeline.codec import read_parameters
from ortserve.tables import Quoting, Row
from ortserve.tasks.common.base import Task


class Inputs:
    def __init__(
        self, path: Path, columns: Sequence[str], parameters: Sequence[str], quoting: Quoting | None, settings: Settings
    ) -> None:
        """Makes the checks that need no model. Each of the `parameters` is NAME=VALUE."""
        self.parameters = _by_name(parameters)
        self.source = survey(path, quoting)
        self._named = list(named_columns("--column", columns, self.source).values())
        self._settings = settings

    def columns_for(self, task: Task[Any], kept: Sequence[str] = ()) -> InputColumns:
        try:
            read_parameters(task, Call(None, text_parameters=self.parameters))
        except RequestError as error:
            raise ConfigError(f"--parameter {str(error).removeprefix('parameters.')}") from None
        return InputColumns(self.source, task, self._named, kept, self._settings)

    def place_of(self, row: Row) -> str:
        table = self.source.table
        return f"{'row' if table.format == 'parquet' else 'line'} {row.line}" if table else str(row.value["file"])


def _by_name(parameters: Sequence[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for name, equals, value in (each.partition("=") for each in parameters):
        if not equals:
            raise ConfigError(f"--parameter takes a name and a value, as in top_k=3, unlike {name!r}")
        values.setdefault(name, []).append(value)
    return values
