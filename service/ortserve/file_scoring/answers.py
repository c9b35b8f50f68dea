"""Gives the answers for a stream of rows, in order."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from ortserve.errors import RequestError, first_line
from ortserve.pipeline.call import Call
from ortserve.pipeline.window import Window
from ortserve.tables import Row
from ortserve.tasks.common.values import Heard


@dataclass(slots=True)
class Answer:
    row: Row
    value: Any = None  # the input, until it has run
    prediction: Any = None
    error: str | None = None
    truncated: bool = False


async def answers(
    window: Window,
    rows: Iterator[Row],
    value_of: Callable[[Row], Any],
    parameters: Mapping[str, Sequence[str]],
    on_heard: Callable[[Row, Heard], None],
) -> AsyncGenerator[list[Answer], None]:
    def call_for(part: list[Answer]) -> Call:
        values = [each.value for each in part if each.error is None]
        # A part has at most one recording, so any progress is that of its first row.
        return Call(values, text_parameters=parameters, keeps_going=True, on_progress=partial(on_heard, part[0].row))

    async with aclosing(window.results(map(partial(_read, value_of), rows), call_for, _size_of)) as results:
        async for part, result in results:
            if result:
                asked = [each for each in part if each.error is None]
                for answer, prediction in zip(asked, result.predictions, strict=True):
                    answer.prediction = prediction
                    answer.value = None
                for index, error in result.errors.items():
                    asked[index].error = str(error.args[0]) if isinstance(error, RequestError) else first_line(error)
                for index in {*result.truncated} - result.errors.keys():
                    asked[index].truncated = True
            yield part


def _read(value_of: Callable[[Row], Any], row: Row) -> Answer:
    if row.problem:
        return Answer(row, error=f"it {row.problem}")
    try:
        return Answer(row, value_of(row))
    except RequestError as error:
        return Answer(row, error=str(error))


def _size_of(answer: Answer) -> int:
    values = answer.value.values() if isinstance(answer.value, dict) else [answer.value]
    return answer.row.size + sum(len(each) for each in values if isinstance(each, bytes))
