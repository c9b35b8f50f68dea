"""A prediction as every protocol asks for it, and as every protocol gets it back."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import Field, TypeAdapter, ValidationError

from ortserve.batching.batcher import BatchRun
from ortserve.config.fields import explain
from ortserve.errors import InvalidInputError
from ortserve.tasks.common.base import Capability
from ortserve.tasks.common.signature import Signature
from ortserve.tasks.common.values import Heard

PHASES = ("encode", "queue", "inference", "decode")
TIMEOUT_MS: TypeAdapter[float | None] = TypeAdapter(
    Annotated[float | None, Field(gt=0, le=86_400_000, description="Give up with 504 sooner than the server would.")]
)


def read_timeout(value: Any, is_text: bool = False) -> float | None:
    try:
        return None if value is None else TIMEOUT_MS.validate_python(value, strict=not is_text)
    except ValidationError as error:
        raise InvalidInputError(f"parameters.timeout_ms: {explain(error)}") from None


@dataclass(slots=True)
class Call:
    inputs: Any  # one input or a list, in the task's form; a file is `bytes`
    model: str | None = None
    version: str | None = None
    needs: Capability | None = None  # the capability that the model must have. With it, `model` may also be a hub id
    has_files: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)  # the task's own
    # Further parameters, as strings from a URL, where a name may repeat.
    text_parameters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    ignores_unknown_parameters: bool = False  # ignores names that no task has, since a client may add its own
    timeout_ms: float | None = None  # can only shorten the server's
    keeps_going: bool = False  # an input that fails gets its own error in the result, and the others their answers
    # Set for a background call, which skips admission and has no deadline, but awaits this before each row.
    give_way: Callable[[], Awaitable[None]] | None = None
    on_progress: Callable[[Heard], None] | None = None  # before each step of a long input, on the event loop
    caller: str = ""  # the caller's name, on a server with a keys file. Callers take turns
    members: Mapping[str, "Member"] | None = None  # for a chain, the models that it uses
    is_admitted: bool = False  # set for a call made by a chain, which is never refused and has no deadline of its own


class VersionId(NamedTuple):
    model: str
    version: str  # its name under `versions`, or else its bundle's id


class Member(Protocol):
    """A model version that is leased for a chain's request. Use it from the server's event loop."""

    @property
    def token_seconds(self) -> float:
        """See `Queue.token_seconds`."""

    async def predict(self, inputs: Any, parameters: Mapping[str, Any]) -> "Result": ...


@dataclass(slots=True)
class Step:
    """All that a chain's call asked of one model."""

    model: str
    version: str
    calls: int = 0
    inputs: int = 0
    seconds: float = 0  # the total time of those calls


@dataclass(slots=True)
class Result:
    answered_by: VersionId
    signature: Signature
    predictions: list[Any]  # one for each input: JSON values or NumPy arrays
    truncated: list[int]  # the inputs that were cut to fit, or whose answer ended at a limit
    tokens: int  # that the model ran, without padding
    size_bytes: int  # the approximate size of the rows and their outputs
    timings: tuple[float, float, float]  # in seconds, of the first three `PHASES`
    started: float  # when encoding began, by `time.monotonic`
    batches: Sequence[BatchRun]  # the batches that ran the call's rows, if they are traced
    errors: Mapping[int, Exception]  # by input, if the call `keeps_going`. Their predictions are None
    steps: Sequence[Step] | None = None  # of a chain

    def phase_seconds(self) -> tuple[float, ...]:
        """The duration of each of `PHASES`. Decoding lasts until now, and so includes writing the response."""
        return *self.timings, time.monotonic() - self.started - sum(self.timings)
