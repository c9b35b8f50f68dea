"""What a task and its encoders take and give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.runtime.types import Tensors


class Parameters(BaseModel):
    """A request's `parameters`. A task that has some declares a subclass."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)
    repeatable: ClassVar[tuple[str, ...]] = ()  # lists, which a URL gives by repeating their name

    @classmethod
    def from_text(cls, texts: Mapping[str, Sequence[str]], given: Mapping[str, Any] | None = None) -> Self:
        """Parses parameters from the strings of a URL or a command line. Values in `given` take precedence."""
        read = {name: each if len(each) > 1 and name in cls.repeatable else each[-1] for name, each in texts.items()}
        return cls.model_validate({**read, **(given or {})}, strict=False)


class TextParameters(Parameters):
    """The pipeline applies these, for every task that reads text."""

    truncate: bool = Field(True, description="If false, a text that does not fit the model is refused, and not cut.")


class Heard(NamedTuple):
    """How much of a long recording is done."""

    seconds: float
    of_seconds: float | None  # the total, or None if the file does not state it


class CutShort(NamedTuple):
    """A prediction that ended at a limit, and not where the model would have ended it."""

    prediction: Any


class Blob(str):
    """Bytes that a user's code returned, in base64. A caller may ask for them as they are."""

    __slots__ = ()


@dataclass(slots=True)
class Encoded:
    rows: list[Tensors]  # without a batch axis; several where a long text runs in windows
    truncated: bool = False
    notes: Any = None  # the task's own, for `decode`
    graph: str = MAIN_GRAPH  # which of the bundle's graphs runs the rows
    progress: Heard | None = None  # on each step of a long input. Such steps give way to other calls


def json_type(value: Any) -> str:
    names = {
        str: "a string",
        list: "a list",
        np.ndarray: "a list",
        dict: "an object",
        bool: "a boolean",
        type(None): "null",
        bytes: "a file",
    }
    return names.get(type(value), "a number")
