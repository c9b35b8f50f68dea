"""What flags, environment variables and model.yaml have in common: loose spelling and helpful errors."""

import difflib
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from ortserve.errors import quoted

RAW_TASK = "tensor"  # for a model of which nothing is known but its tensors
CHAIN_TASK = "chain"  # for a function that calls other models
AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
LOWER = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
# JSON has only one kind of number, and some clients write every one with a fraction.
WHOLE = BeforeValidator(lambda number: int(number) if type(number) is float and number.is_integer() else number)
YAML_BLANKS = ("", "~", "null")


def one_of(names: Callable[[], Sequence[str]]) -> AfterValidator:
    """Validates a word that names a plug-in. `names` is called only when a value is checked."""

    def check(word: str) -> str:
        if word not in names():
            raise ValueError(f"Input should be {', '.join(map(repr, names()))}, not {quoted(word)}")
        return word

    return AfterValidator(check)


class Section(BaseModel):
    """A mapping in model.yaml. Keys ignore case, a key without a value is absent, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        tidy = {}
        for key, value in given.items():
            name = str(key).lower()
            if name not in cls.model_fields:
                nearest = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.7)
                offer = (
                    f"the nearest valid one is {nearest[0]!r}"
                    if nearest
                    else f"the keys are {', '.join(cls.model_fields)}"
                )
                raise ValueError(f"unknown key {quoted(key)}; {offer}")
            if name in tidy:
                raise ValueError(f"the key {name!r} is given twice")
            tidy[name] = value
        return {name: value for name, value in tidy.items() if value is not None and value not in YAML_BLANKS}


def explain(error: ValidationError, name_field: Callable[[str], str] = str) -> str:
    """The first problem that pydantic found, on one line."""
    problem = error.errors(include_url=False)[0]
    field = ".".join(str(part)[:60] for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing", "extra_forbidden", "too_short", "too_long"):
        given = problem["input"]
        message += f": {quoted(str(given), 200)}" if isinstance(given, PurePath) else f", not {quoted(given)}"
    return f"{name_field(field)}: {message}" if field else message
