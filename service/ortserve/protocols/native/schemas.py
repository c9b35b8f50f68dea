"""The JSON of the native API, for OpenAPI. At run time, inputs and predictions skip pydantic."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ortserve.bundle.manifest import TensorSpec
from ortserve.models.rollout import RolloutReport
from ortserve.pipeline.call import TIMEOUT_MS, Step
from ortserve.runtime.session import Execution
from ortserve.tasks import all_parameters
from ortserve.tasks.common.base import View
from ortserve.telemetry.warning_log import LoggedWarning
from ortserve.tuning.plan import Plan, SecondPass
from ortserve.tuning.verification import Verification


def request_parameters() -> dict[str, Any]:
    """The JSON schema of each parameter that a request may have, by name."""
    return all_parameters() | {"timeout_ms": TIMEOUT_MS.json_schema()}


class TextPair(BaseModel):
    text: str
    text_pair: str | None = None


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inputs: str | TextPair | dict[str, Any] | list[str | TextPair | list[Any] | dict[str, Any] | float | bool] = Field(
        description="One input or a list: texts, pairs, questions or base64 files. For `tensor`, always a list."
    )
    model: str | None = None
    version: str | int | None = Field(None, description="Pins one of the model's versions.")
    parameters: dict[str, Any] | None = Field(
        None,
        description="`timeout_ms`, and those of the model's task.",
        json_schema_extra=lambda schema: schema.update(properties=request_parameters()),
    )


class LabelScore(BaseModel):
    label: str
    score: float


class PredictResponse(BaseModel):
    model: str
    version: str = Field(description="Its name under `versions`; for a model without them, its bundle's id.")
    predictions: list[list[LabelScore] | list[Any] | dict[str, Any] | str | float | bool | None] = Field(
        description="One per input."
    )
    truncated: list[int] = Field(description="The inputs that were cut to fit the model.")
    steps: list[Step] | None = Field(None, description="Only of a chain: the models that it called, in order.")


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


class VersionStatus(BaseModel):
    bundle: str
    source: str
    execution: Execution
    runs_on: str = Field(description="The execution, in words.")
    traffic: float = Field(description="Its share of the requests that pin no version.")
    shadow: float = Field(description="The share of other versions' requests that it also runs.")
    changes: list[str] = Field(description="How its labels, vector size or task differ from the main version's.")


class ModelStatus(BaseModel):
    """Its details are those of the version with the most traffic, unless `?version=` names another."""

    name: str
    state: Literal["loading", "ready", "unloaded", "failed"]
    default: bool
    load: Literal["at-start", "on-demand"] = "at-start"
    memory_bytes: dict[str, int] = Field({}, description="By device, while it is loaded.")
    stage: str | None = Field(None, description="What a load or reload is busy with.")
    error: str | None = Field(None, description="Why the latest load failed. An earlier version may still be ready.")
    warnings: list[str] = Field([], description="What may make its answers or its safety worse than you expect.")
    version: str | None = None
    versions: dict[str, VersionStatus] = Field({}, description="All that are served.")
    rollout: RolloutReport | None = Field(None, description="Set if the latest edit was guarded.")
    source: str | None = None
    task: str | None = None
    inputs: list[TensorSpec] | None = None
    outputs: list[TensorSpec] | None = None
    hooks: bool = Field(False, description="Whether its own hooks.py decides the form of inputs and predictions.")
    uses: list[str] = Field([], description="The models that a chain calls.")
    parameters: list[str] = Field([], description="The names of those that a request may have.")
    view: View | None = Field(None, description="How the console presents it.")
    example: Any = Field(
        None, description="An `inputs` value that it answers, if that is small. Not in the list of all models."
    )
    max_length: int | None = Field(None, description="In tokens; longer texts are cut.")
    prompts: dict[str, str] = Field({}, description="By name, for `prompt_name`.")
    default_prompt: str | None = Field(None, description="The name of the prompt that applies when none is named.")
    execution: Execution | None = None
    runs_on: str | None = Field(None, description="The execution, in words.")
    dropped_devices: dict[str, str] = Field({}, description="Why each of the listed devices that failed is not in use.")
    skipped: list[str] = Field([], description="Why each preferred device is not in use.")
    verification: Verification | None = None
    batching: Batching | None = None
    second_pass: SecondPass | None = Field(None, description="Set if close calls run again in FP32.")
    tuning: Plan | None = None


class MemoryUse(BaseModel):
    used_bytes: int
    limit_bytes: int


class ModelList(BaseModel):
    models: list[ModelStatus]
    memory: dict[str, MemoryUse] = Field({}, description="Of all loaded models, by device.")
    warnings: list[LoggedWarning] = Field(description="The last 100 different ones in the server's log, latest first.")
