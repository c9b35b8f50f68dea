"""POST /v2/models/{model}/infer."""

import asyncio
from typing import Annotated, Any

import orjson
from fastapi import Response
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from ortserve.api.errors import json_response
from ortserve.api.exchange import Exchange
from ortserve.api.json_body import parse_as, unsupported
from ortserve.api.v2.signatures import Signature
from ortserve.api.v2.wire import InputTensor, read_tensor, write_tensor
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, MalformedBodyError, UnknownModelError, quoted
from ortserve.serving.model import ServedModel

_JSON_LENGTH = "inference-header-content-length"
_LIGHT_JSON_BYTES = 16_384


class OutputParameters(BaseModel, strict=True):
    binary_data: bool | None = None
    classification: Annotated[int | None, unsupported(0)] = Field(0, description="Not supported.")
    shared_memory_region: Annotated[None, unsupported()] = Field(None, description="Not supported.")


class RequestedOutput(BaseModel, strict=True):
    name: str
    parameters: OutputParameters | None = None


class InferParameters(BaseModel, strict=True):
    binary_data_output: bool = False
    timeout: NonNegativeInt = Field(0, description="In microseconds; 0 is the server's own.")
    top_k: PositiveInt = 5
    sequence_id: Annotated[int | str | None, unsupported(0, "")] = Field(0, description="Not supported.")


class InferRequest(BaseModel, strict=True):
    id: str | None = None
    parameters: InferParameters | None = None
    inputs: list[InputTensor] = Field(max_length=1024)
    outputs: list[RequestedOutput] | None = Field(None, max_length=1024)


def require_version(model: ServedModel, version: str | None) -> None:
    """Triton's clients often ask for version 1, which here is whichever is served."""
    if version not in (None, "1", model.version):
        raise UnknownModelError(f"the model {model.name!r} has no version {quoted(version)}; it has {model.version}")


async def infer(exchange: Exchange) -> Response:
    path, settings = exchange.request.path_params, exchange.repository.settings
    slot = exchange.choose(path["model"])
    slot.ready_model().require_room()
    body = await exchange.body()
    json_length = _json_length(exchange.request.headers.get(_JSON_LENGTH), len(body))
    with exchange.choose(path["model"]).use() as model:
        require_version(model, path.get("version"))
        signature = Signature.of(model.loaded.bundle.manifest)
        reading = (body, json_length, signature, settings)
        light = json_length <= _LIGHT_JSON_BYTES and (signature.kind == "tensor" or len(body) <= _LIGHT_JSON_BYTES)
        asked, inputs = _read(*reading) if light else await asyncio.to_thread(_read, *reading)
        parameters = asked.parameters or InferParameters()
        wanted = _wanted_outputs(asked, signature, parameters.binary_data_output)
        answer = await exchange.predict(model, inputs, len(body), parameters.top_k, parameters.timeout / 1000)
    specs = {spec.name: spec for spec in signature.outputs}
    written = [
        write_tensor(name, signature.to_tensor(specs[name], answer.predictions), binary)
        for name, binary in wanted.items()
    ]
    head: dict[str, Any] = {"model_name": model.name, "model_version": model.version}
    head |= {} if asked.id is None else {"id": asked.id}
    head |= {"parameters": {"truncated": ",".join(map(str, answer.truncated))}} if answer.truncated else {}
    head["outputs"] = [entry for entry, _ in written]
    if not any(wanted.values()):
        return json_response(head)
    text = orjson.dumps(head, option=orjson.OPT_SERIALIZE_NUMPY)
    content = b"".join([text, *(raw for _, raw in written)])
    return Response(content, headers={_JSON_LENGTH: str(len(text))}, media_type="application/octet-stream")


def _json_length(header: str | None, body_bytes: int) -> int:
    if header is None:
        return body_bytes
    if not (header.isdecimal() and len(header) < 20 and 0 < int(header) <= body_bytes):
        raise MalformedBodyError("Inference-Header-Content-Length must be the length of the JSON that starts the body")
    return int(header)


def _read(body: bytes, json_length: int, signature: Signature, settings: Settings) -> tuple[InferRequest, list[Any]]:
    asked, rest = parse_as(InferRequest, body[:json_length], settings), memoryview(body)[json_length:]
    if (declared := sum(tensor.binary_size or 0 for tensor in asked.inputs)) != len(rest):
        raise MalformedBodyError(f"{len(rest)} bytes follow the JSON, whose binary_data_size add up to {declared}")
    dtypes, names = {spec.name: spec.dtype for spec in signature.inputs}, [tensor.name for tensor in asked.inputs]
    missing = [name for name in dtypes if name not in names and not signature.is_optional(name)]
    if missing or len(dtypes.keys() & names) != len(names):
        raise InvalidInputError(f"expected the inputs {list(dtypes)}, not {quoted(names, 200)}")
    tensors = {}
    for tensor in asked.inputs:
        raw, rest = (None, rest) if (size := tensor.binary_size) is None else (rest[:size], rest[size:])
        tensors[tensor.name] = read_tensor(tensor, raw, dtypes[tensor.name], settings.max_inputs)
        tensor.data = None  # as Python objects it takes many times the memory that admission allows for
    return asked, signature.to_inputs(tensors, settings)


def _wanted_outputs(asked: InferRequest, signature: Signature, binary: bool) -> dict[str, bool]:
    """By name, whether each is wanted in binary."""
    names, wanted = [spec.name for spec in signature.outputs], {}
    for output in asked.outputs or []:
        if output.name not in names:
            raise InvalidInputError(f"there is no output {quoted(output.name)}; the model has {names}")
        own = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = binary if own is None else own
    return wanted or dict.fromkeys(names, binary)
