"""An inference request as a `Call`, and its `Result` as tensors, for both REST and gRPC."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

from ortserve.bundle.manifest import TensorSpec
from ortserve.config.fields import WHOLE
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, NotReadyError, TooLargeError, quoted
from ortserve.models.routes import ModelState
from ortserve.pipeline.call import Call, Result
from ortserve.pipeline.memory import Reservation
from ortserve.protocols.v2.signatures import to_inputs, to_tensor
from ortserve.protocols.v2.wire import InputTensor, datatype, read_tensor
from ortserve.tasks.common.signature import BYTES, Signature
from ortserve.web.json_body import parse_json, unsupported
from ortserve.web.protocol import PinnedVersion

_ELEMENT_BYTES = 100  # a string's objects, besides its characters


class OutputParameters(BaseModel, strict=True):
    binary_data: bool | None = None
    classification: Annotated[int | None, unsupported(0)] = Field(0, description="Not supported.")
    shared_memory_region: Annotated[None, unsupported()] = Field(None, description="Not supported.")


class RequestedOutput(BaseModel, strict=True):
    name: str
    parameters: OutputParameters | None = None


class InferParameters(BaseModel, strict=True, extra="allow"):
    """Also those of the model's task, such as `top_k`. Those that no task has are ignored."""

    binary_data_output: bool = False
    timeout: Annotated[NonNegativeInt, WHOLE] = Field(0, description="In microseconds; 0 is the server's own.")
    sequence_id: Annotated[int | str | None, unsupported(0, "")] = Field(0, description="Not supported.")


class InferRequest(BaseModel, strict=True):
    id: str | None = None
    version: PinnedVersion = None
    parameters: InferParameters | None = None
    inputs: list[InputTensor] = Field(max_length=1024)
    outputs: list[RequestedOutput] | None = Field(None, max_length=1024)


class Asked(NamedTuple):
    id: str | None
    outputs: dict[str, bool]  # by name, whether each is wanted in binary


def to_call(
    asked: InferRequest,
    raws: Sequence[memoryview | None],
    served: ModelState,
    version: str | None,
    routing_key: bytes,
    memory: Reservation,
    settings: Settings,
) -> tuple[Call, Asked]:
    """`raws` has the bytes of each input, or None for one that has its own `data`."""
    version = pinned_version(served, version)
    signature = served.choose(version, routing_key).task.signature
    for tensor, raw in zip(asked.inputs, raws, strict=True):
        if raw and tensor.datatype == datatype(BYTES):  # held as bytes and as text. Each element is 4 bytes or more
            memory.grow(2 * len(raw) + _ELEMENT_BYTES * min(math.prod(tensor.shape), len(raw) // 4))
    tensors = _tensors(asked, raws, signature, settings.max_inputs)
    parameters = asked.parameters or InferParameters()
    call = Call(
        to_inputs(signature, tensors, partial(parse_json, settings=settings, memory=memory)),
        served.entry.name,
        version,
        parameters=parameters.model_extra or {},
        ignores_unknown_parameters=True,
        timeout_ms=parameters.timeout / 1000,
    )
    return call, Asked(asked.id, _wanted_outputs(asked, signature, parameters.binary_data_output))


def output_tensors(result: Result, asked: Asked) -> dict[str, NDArray[Any]]:
    specs = {spec.name: spec for spec in result.signature.outputs}
    if gone := asked.outputs.keys() - specs:
        raise NotReadyError(f"the model has just been replaced by one without the output {min(gone)!r}; try again")
    return {name: to_tensor(result.signature, specs[name], result.predictions) for name in asked.outputs}


def truncated_parameter(result: Result) -> dict[str, str]:
    return {"truncated": ",".join(map(str, result.truncated))} if result.truncated else {}


def pinned_version(model: ModelState, version: str | None) -> str | None:
    """Triton's clients often ask for version 1, which for a model without `versions` is the one that is served."""
    return None if version == "1" and not model.entry.config.versions else version


def _tensors(
    asked: InferRequest, raws: Sequence[memoryview | None], signature: Signature, most_rows: int
) -> dict[str, Any]:
    specs = {spec.name: spec for spec in signature.inputs}
    names = [tensor.name for tensor in asked.inputs]
    missing = [name for name in specs if name not in names and name not in signature.optional]
    if missing or not names or len(specs.keys() & names) != len(names):
        raise InvalidInputError(f"expected the inputs {list(specs)}, not {quoted(names, 200)}")
    for tensor in asked.inputs:
        _require_axes(tensor, specs[tensor.name], signature, most_rows)
    return {x.name: read_tensor(x, raw, specs[x.name]) for x, raw in zip(asked.inputs, raws, strict=True)}


def _require_axes(tensor: InputTensor, spec: TensorSpec, signature: Signature, most_rows: int) -> None:
    name = tensor.name
    shape = tensor.shape
    wanted = signature.shape_of(spec)
    is_column = spec.dtype == BYTES and not signature.whole and spec.shape in ((), (1,))
    if is_column and not (shape and math.prod(shape) == shape[0]):
        raise InvalidInputError(f"{name} must have one element a row, as in the shape [rows, 1]")
    if not is_column and len(shape) != len(wanted):
        raise InvalidInputError(
            f"{name} has shape {shape}, but must have {wanted}{'' if signature.whole else ', batch first'}"
        )
    if not signature.whole and shape[0] > most_rows:
        raise TooLargeError(f"{name} has {shape[0]} rows, and max_inputs is {most_rows}; split the request")


def _wanted_outputs(asked: InferRequest, signature: Signature, binary: bool) -> dict[str, bool]:
    names = [spec.name for spec in signature.outputs]
    wanted = {}
    for output in asked.outputs or []:
        if output.name not in names:
            raise InvalidInputError(f"there is no output {quoted(output.name)}; the model has {names}")
        own = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = binary if own is None else own
    return wanted or dict.fromkeys(names, binary)
