"""The JSON of the native API, for OpenAPI. At run time, inputs and predictions skip pydantic."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ortserve.bundle.manifest import InputSpec
from ortserve.runtime.session import Execution
from ortserve.tuning.plan import Plan
from ortserve.tuning.verification import Verification


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    top_k: int = Field(5, ge=1, description="How many labels a classifier returns.")
    timeout_ms: float | None = Field(
        None, gt=0, le=86_400_000, description="Give up with 504 sooner than the server would."
    )


class TextPair(BaseModel):
    text: str
    text_pair: str | None = None


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: str | TextPair | dict[str, Any] | list[str | TextPair | list[Any] | dict[str, Any] | float | bool] = Field(
        description="One input or a list: texts, pairs, questions or base64 images. For `tensor`, always a list."
    )
    model: str | None = None
    parameters: Parameters | None = None


class LabelScore(BaseModel):
    label: str
    score: float


class PredictResponse(BaseModel):
    model: str
    version: str = Field(description="Identifies the bundle that answered.")
    predictions: list[list[LabelScore] | list[Any] | dict[str, Any] | str | float | bool | None] = Field(
        description="One per input."
    )
    truncated: list[int] = Field(description="The inputs that were cut to fit the model.")


class ErrorDetail(BaseModel):
    code: str
    message: str


class ErrorResponse(BaseModel):
    error: ErrorDetail


class Health(BaseModel):
    status: Literal["live", "ready"]


class Batching(BaseModel):
    max_size: int
    max_tokens: int
    max_wait_ms: float
    padding: bool


class ModelStatus(BaseModel):
    name: str
    state: Literal["loading", "ready", "failed"]
    default: bool
    stage: str | None = Field(None, description="What a load or reload is busy with.")
    error: str | None = Field(None, description="Why the latest load failed. An earlier version may still be ready.")
    version: str | None = None
    source: str | None = None
    task: str | None = None
    inputs: list[InputSpec] | None = None
    outputs: list[InputSpec] | None = None
    hooks: bool = Field(False, description="Whether its own hooks.py decides the form of inputs and predictions.")
    example: Any = Field(None, description="An `inputs` value that it answers. Not in the list of all models.")
    max_length: int | None = Field(None, description="In tokens; longer texts are cut.")
    execution: Execution | None = None
    skipped: list[str] = Field([], description="Why each preferred device is not in use.")
    verification: Verification | None = None
    batching: Batching | None = None
    tuning: Plan | None = None


class ModelList(BaseModel):
    models: list[ModelStatus]
