"""`ortserve check`."""

import logging
from typing import Any

import orjson

from ortserve.config.server import Settings
from ortserve.errors import quoted
from ortserve.file_scoring.check import ComparedRow, check
from ortserve.file_scoring.inputs import Inputs
from ortserve.in_process import one_model, open_alone

log = logging.getLogger(__name__)

_DISAGREE = 3  # the exit status. 1 is any other error, and 2 a wrong command line
_SHOWN_ROWS = 5
_SHOWN_CHARS = 200
_CLOSE_S = 5


def check_file(target: str, version: str | None, inputs: Inputs, most_rows: int, settings: Settings) -> int:
    """Returns the exit status."""
    served = open_alone(one_model(target, version, settings))
    try:
        found = check(inputs, served, most_rows, settings, lambda stage: log.info("%s", stage))
    finally:
        served.pipeline.close(_CLOSE_S)
    rows = found.rows
    print(f"Served:    version {served.id.version}, on {served.execution}")
    print(f"Original:  {found.original}")
    cosine = "" if found.cosine is None else f", and a mean cosine of {found.cosine:.4f}"
    print(f"Agreement: {found.same / len(rows):.1%}, {found.same:,} of {len(rows):,} rows{cosine}")
    if inputs.source.count > most_rows:
        print(f"Only the first {most_rows:,} of {inputs.source.count:,} rows were run; --rows sets that.")
    if found.unusable:
        print(
            f"Rows that neither can answer: {len(found.unusable):,}. The first error is in {_shown(found.unusable[0])}"
        )
    print("\nThe rows that differ most:\n")
    for row in rows[:_SHOWN_ROWS]:
        print(_described(row))
    print(f"They do not agree: {found.problem}." if found.problem else "They agree.")
    return _DISAGREE if found.problem else 0


def _described(row: ComparedRow) -> str:
    value = "" if isinstance(row.value, bytes) else f": {quoted(row.value, 100)}"
    lines = [
        f"{_shown(row.place)}{value}",
        f"  served:   {_shown(row.served)}",
        f"  original: {_shown(row.original)}",
        f"  {_shown(row.difference) if row.difference else f'their numbers differ by at most {row.gap:.1e}'}",
    ]
    return "\n".join(lines) + "\n"


def _shown(value: Any) -> str:
    """Escaped, so that a row cannot send commands to the terminal."""
    text = value if isinstance(value, str) else orjson.dumps(value, _listed, orjson.OPT_SERIALIZE_NUMPY).decode()
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:_SHOWN_CHARS])
    return shown + "..." * (len(text) > _SHOWN_CHARS)


def _listed(array: Any) -> Any:
    return array.tolist()
