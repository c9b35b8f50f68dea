"""Inputs to check a model on: built-in ones, then the first of the user's `samples`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.builder.sample_files import read_json_samples, read_samples
from ortserve.bundle.manifest import MAIN_GRAPH, InputSpec, Interface
from ortserve.errors import RequestError, SourceError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks import load_task
from ortserve.tasks.common.signature import BYTES
from ortserve.tasks.common.text import require_text

SAMPLES_AS_PROBES = 8  # every start runs each probe
LONGEST_PROBE = 1024  # tokens. Each device runs the probes, and attention is quadratic; only the build goes further
_ENOUGH_TEXTS = 200
_TEXT_COLUMNS = ("text", "sentence")
_TEXTS = [
    "The meal was better than we had hoped, although the service was slow and the room rather cold.",
    # Three of one length, to try batching without padding.
    "the dog was good and the cat was bad",
    "the cat was good and the dog was bad",
    "the bad was dog and the good was cat",
    "No",
    "  Zoë paid €12.50 for crème brûlée in 東京 🙂\tWHY?\n",
    "Please send the signed contract by Friday, or tell us before then which of its twelve clauses you would like "
    "to change, so that our lawyers have time to answer you in writing.",
]
_VARIABLE_SIZES = (7, 12, 32, 64, 128, 224, 512, 1024, 4000, 16000)
_MAX_INVENTED_VALUES = 2**21


def probe_texts(samples: Path | None) -> list[str]:
    return _TEXTS + (_texts(samples)[:SAMPLES_AS_PROBES] if samples else [])


def evaluation_texts(samples: Path | None) -> list[str]:
    """The user's texts, topped up with built-in ones if they are too few to judge a precision on."""
    own = _texts(samples) if samples else []
    built_in = _texts(Path(__file__).with_name("texts.txt"))
    return (own + built_in)[: max(len(own), len(built_in))] if len(own) < _ENOUGH_TEXTS else own


def labelled_texts(samples: Path | None) -> Iterator[tuple[str, object]]:
    """The text and label of each sample that has a `label` column."""
    for each in read_samples(samples).values() if samples else ():
        if samples and isinstance(each, dict) and "label" in each:
            yield each[_text_column(each, samples)], each["label"]


def evaluation_questions(samples: Path | None) -> list[dict[str, str]]:
    """Each sample is JSON with a question and a context, or a plain context.

    For a plain context, a question is made from its own words.
    """
    questions = []
    own = read_samples(samples) if samples else {}
    for number, each in enumerate(own.values()):
        if isinstance(each, str) and not each.lstrip().startswith("{"):
            questions.append(_question_on(each, number))
            continue
        try:
            record = json.loads(each) if isinstance(each, str) else each
            questions.append({key: require_text(record[key]) for key in ("question", "context")})
        except (ValueError, KeyError, RequestError) as error:
            raise SourceError(
                f"samples: line {list(own)[number]} of {samples} needs a question and a context"
            ) from error
    built_in = [_question_on(text, number) for number, text in enumerate(evaluation_texts(None))]
    return questions if len(questions) >= _ENOUGH_TEXTS else (questions + built_in)[: len(built_in)]


def _question_on(context: str, number: int) -> dict[str, str]:
    words = context.split()
    opening = ("Who", "What", "Where", "When")[number % 4]
    return {"question": f"{opening} {' '.join(words[len(words) // 3 :][:6])}?", "context": context}


def sample_rows(samples: Path | None, interface: Interface, folder: Path) -> list[Tensors]:
    """Encodes the samples of a file that has one JSON row on each line."""
    # Whether the graph takes missing values is known only once it is written. If not, the model fails on them.
    inputs = tuple(each.model_copy(update={"takes_missing": True}) for each in interface.graph.inputs)
    graphs = {MAIN_GRAPH: interface.graph.model_copy(update={"inputs": inputs})}
    task = load_task(interface.model_copy(update={"graphs": graphs}), folder)
    rows = []
    for number, value in (read_json_samples(samples) if samples else {}).items():
        try:
            rows += task.encode(value, task.parameters()).rows
        except (ValueError, RequestError) as error:
            raise SourceError(f"samples: line {number} of {samples} must be one row in JSON: {error}") from error
    return rows


def candidate_shapes(specs: tuple[InputSpec, ...]) -> Iterator[dict[str, tuple[int, ...]]]:
    """Shapes for a row, growing, since a model may need a minimum size. Unequal axes come first: they prove more."""
    for size in _VARIABLE_SIZES:
        for step in (size // 2, 0):
            shapes = {spec.name: _filled(spec.shape, size, step) for spec in specs}
            if size == _VARIABLE_SIZES[0] or sum(map(math.prod, shapes.values())) <= _MAX_INVENTED_VALUES:
                yield shapes


def smallest_shapes(specs: tuple[InputSpec, ...]) -> dict[str, tuple[int, ...]]:
    return {spec.name: _filled(spec.shape, 1, 0) for spec in specs}


def invented_rows(
    specs: tuple[InputSpec, ...], shapes: dict[str, tuple[int, ...]], words: dict[str, list[str]]
) -> list[Tensors]:
    """Values of each sign, and zeros. A model that is undefined on one kind is usually defined on another."""
    random = np.random.default_rng(0)

    def values(spec: InputSpec, kind: str) -> NDArray[Any]:
        shape = shapes[spec.name]
        if spec.dtype == BYTES:
            return np.asarray(random.choice(words.get(spec.name) or _TEXTS, shape), object)
        if np.dtype(spec.dtype).kind == "f":
            factor = {"positive": 1, "negative": -2, "zero": 0}.get(kind)
            floats = random.standard_normal(shape) if factor is None else random.random(shape) * factor
            return np.asarray(floats, spec.dtype)
        # 0 and 1 are valid as ids, masks and flags alike.
        integers = np.asarray(random.integers(0, 2, shape) | (kind == "positive"), spec.dtype)
        if integers.ndim:
            integers[..., 0] = 1
        return integers

    kinds = ("signed", "positive", "negative", "signed", "positive", "zero")
    return [{spec.name: values(spec, kind) for spec in specs} for kind in kinds]


def _filled(shape: tuple[int, ...], size: int, step: int) -> tuple[int, ...]:
    return tuple(size + step * shape[:axis].count(-1) if each == -1 else each for axis, each in enumerate(shape))


def _texts(file: Path) -> list[str]:
    return [each if isinstance(each, str) else each[_text_column(each, file)] for each in read_samples(file).values()]


def _text_column(record: dict[str, str], file: Path) -> str:
    if not (column := next((name for name in _TEXT_COLUMNS if isinstance(record.get(name), str)), None)):
        raise SourceError(
            f"samples: {file} has the columns {quoted(list(record), 200)}, and it is not clear which holds the "
            "texts. Name that column `text` in the first line, or give a .txt file with one text a line"
        )
    return column
