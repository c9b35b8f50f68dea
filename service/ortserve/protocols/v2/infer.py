"""POST /v2/models/{model}/infer."""

from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt

from ortserve.config.fields import WHOLE
from ortserve.errors import InvalidInputError, MalformedBodyError, NotReadyError, quoted
from ortserve.protocols.v2.signatures import to_inputs, to_tensor
from ortserve.protocols.v2.wire import InputTensor, read_tensor, write_tensor
from ortserve.serving.calls import Call, Result
from ortserve.serving.served_model import ServedModel
from ortserve.tasks.common.signature import Signature
from ortserve.web.errors import Reply
from ortserve.web.json_body import parse_as, parse_json, unsupported
from ortserve.web.protocol import QUICK_BODY_BYTES, Dumps, Endpoint, HttpRequest, Version

_JSON_LENGTH = b"inference-header-content-length"


class OutputParameters(BaseModel, strict=True):
    binary_data: bool | None = None
    classification: Annotated[int | None, unsupported(0)] = Field(0, description="Not supported.")
    shared_memory_region: Annotated[None, unsupported()] = Field(None, description="Not supported.")


class RequestedOutput(BaseModel, strict=True):
    name: str
    parameters: OutputParameters | None = None


class InferParameters(BaseModel, strict=True, extra="allow"):
    """Also those of the model's task, such as `top_k`. Any others are ignored."""

    binary_data_output: bool = False
    timeout: Annotated[NonNegativeInt, WHOLE] = Field(0, description="In microseconds; 0 is the server's own.")
    sequence_id: Annotated[int | str | None, unsupported(0, "")] = Field(0, description="Not supported.")


class InferRequest(BaseModel, strict=True):
    id: str | None = None
    version: Version = None
    parameters: InferParameters | None = None
    inputs: list[InputTensor] = Field(max_length=1024)
    outputs: list[RequestedOutput] | None = Field(None, max_length=1024)


class _Asked(NamedTuple):
    id: str | None
    outputs: dict[str, bool]  # by name, whether each is wanted in binary


class Infer(Endpoint[_Asked]):
    """Named tensors in and out, as JSON or in Triton's binary extension."""

    paths = ("/v2/models/{model}/infer",)
    unlisted_paths = ("/v2/models/{model}/versions/{version}/infer",)
    schema = InferRequest

    def is_quick(self, request: HttpRequest) -> bool:
        """Binary numbers need no parsing, however many there are."""
        json_length = _json_length(request)
        return len(request.body) <= QUICK_BODY_BYTES or (
            json_length <= QUICK_BODY_BYTES and b"BYTES" not in request.body[:json_length]
        )

    def read(self, request: HttpRequest) -> tuple[Call, _Asked]:
        served, json_length = (
            self.service.repository.find(model := request.path_parameters["model"]),
            _json_length(request),
        )
        asked = parse_as(
            InferRequest, request.body[:json_length], self.settings, request.memory, served.takes_numbers()
        )
        version = pinned_version(served, request.version(asked.version))
        signature = served.choose(version, request.routing_key).task.signature
        tensors = _tensors(asked, memoryview(request.body)[json_length:], signature, self.settings.max_inputs)
        if signature.takes != "numbers":
            request.memory.grow(2 * (len(request.body) - json_length))  # its elements, and those as text
        parameters = asked.parameters or InferParameters()
        call = Call(
            to_inputs(signature, tensors, partial(parse_json, settings=self.settings, memory=request.memory)),
            model,
            version,
            parameters=parameters.model_extra or {},
            ignores_unknown_parameters=True,
            timeout_ms=parameters.timeout / 1000,
        )
        return call, _Asked(asked.id, _wanted_outputs(asked, signature, parameters.binary_data_output))

    def write(self, result: Result, asked: _Asked, dumps: Dumps) -> Reply:
        specs = {spec.name: spec for spec in result.signature.outputs}
        if gone := asked.outputs.keys() - specs:
            raise NotReadyError(f"the model has just been replaced by one without the output {min(gone)!r}; try again")
        written = [
            write_tensor(name, to_tensor(result.signature, specs[name], result.predictions), binary)
            for name, binary in asked.outputs.items()
        ]
        head: dict[str, Any] = {"model_name": result.answered_by.model, "model_version": result.answered_by.version}
        head |= {} if asked.id is None else {"id": asked.id}
        head |= {"parameters": {"truncated": ",".join(map(str, result.truncated))}} if result.truncated else {}
        head["outputs"] = [entry for entry, _ in written]
        text = dumps(head)
        if not any(asked.outputs.values()):
            return Reply(text)
        body = b"".join([text, *(raw for _, raw in written)])
        return Reply(body, content_type=b"application/octet-stream", headers=[(_JSON_LENGTH, b"%d" % len(text))])


def pinned_version(model: ServedModel, version: str | None) -> str | None:
    """Triton's clients often ask for version 1, which for a model without `versions` is the one that is served."""
    return None if version == "1" and not model.entry.config.versions else version


def _json_length(request: HttpRequest) -> int:
    header, body_bytes = request.header(_JSON_LENGTH), len(request.body)
    if _JSON_LENGTH not in request.headers:
        return body_bytes
    if not (header.isdecimal() and len(header) < 20 and 0 < int(header) <= body_bytes):
        raise MalformedBodyError("Inference-Header-Content-Length must be the length of the JSON that starts the body")
    return int(header)


def _tensors(asked: InferRequest, rest: memoryview, signature: Signature, most_rows: int) -> dict[str, Any]:
    if (declared := sum(tensor.binary_size or 0 for tensor in asked.inputs)) != len(rest):
        raise MalformedBodyError(f"{len(rest)} bytes follow the JSON, whose binary_data_size add up to {declared}")
    dtypes, names = {spec.name: spec.dtype for spec in signature.inputs}, [tensor.name for tensor in asked.inputs]
    missing = [name for name in dtypes if name not in names and name not in signature.optional]
    if missing or len(dtypes.keys() & names) != len(names):
        raise InvalidInputError(f"expected the inputs {list(dtypes)}, not {quoted(names, 200)}")
    tensors = {}
    for tensor in asked.inputs:
        raw, rest = (None, rest) if (size := tensor.binary_size) is None else (rest[:size], rest[size:])
        tensors[tensor.name] = read_tensor(tensor, raw, dtypes[tensor.name], most_rows)
    return tensors


def _wanted_outputs(asked: InferRequest, signature: Signature, binary: bool) -> dict[str, bool]:
    names, wanted = [spec.name for spec in signature.outputs], {}
    for output in asked.outputs or []:
        if output.name not in names:
            raise InvalidInputError(f"there is no output {quoted(output.name)}; the model has {names}")
        own = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = binary if own is None else own
    return wanted or dict.fromkeys(names, binary)
