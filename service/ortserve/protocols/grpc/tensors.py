"""ModelInfer's messages, to and from what the REST route reads and writes."""

from typing import Any

import numpy as np

from ortserve.errors import InvalidInputError, MalformedBodyError, TooLargeError, quoted
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.grpc.messages import message_class, parsed
from ortserve.protocols.v2.calls import Asked, InferRequest, output_tensors, to_call, truncated_parameter
from ortserve.protocols.v2.wire import datatype, raw_contents
from ortserve.service import Service, ServiceRequest
from ortserve.web.json_body import validated

_Request, _Response = map(message_class, ("ModelInferRequest", "ModelInferResponse"))
_RAW_CONTENTS = 7  # the field's number
_LENGTH_DELIMITED = 2  # protobuf's wire type for bytes and messages
_MOST_FIELDS = 4096


def split_raw_contents(message: bytes) -> tuple[bytes, list[memoryview]]:
    """Returns the request without `raw_input_contents`, and a view of each of them. protobuf would copy them twice."""
    view = memoryview(message)
    others = list[memoryview]()
    raws = list[memoryview]()
    end = 0
    for _ in range(_MOST_FIELDS):
        if end == len(message):
            return b"".join(others), raws
        tag, at = _varint(message, start := end)
        if tag & 7 != _LENGTH_DELIMITED:  # an unknown field, so protobuf gets the rest of the message
            return b"".join([*others, view[start:]]), raws
        size, at = _varint(message, at)
        if (end := at + size) > len(message):
            raise MalformedBodyError("the message is cut short")
        if tag >> 3 == _RAW_CONTENTS:
            raws.append(view[at:end])
        else:
            others.append(view[start:end])
    raise TooLargeError(f"the message has more than {_MOST_FIELDS} tensors and parameters")


def _varint(message: bytes, start: int) -> tuple[int, int]:
    """The value of the varint at `start`, and the offset after it."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise MalformedBodyError("the message is cut short")


def read_request(head: bytes, raws: list[memoryview], service: Service, context: ServiceRequest) -> tuple[Call, Asked]:
    request = parsed(_Request, head)
    raws = [*raws, *(memoryview(each) for each in request.raw_input_contents)]
    served = context.count_for(context.routes().find(request.model_name))
    if raws and len(raws) != len(request.inputs):
        raise InvalidInputError(f"there are {len(request.inputs)} inputs, and {len(raws)} raw_input_contents")
    fields = {
        "id": request.id,
        "parameters": _parameters(request),
        "inputs": list(map(_tensor, request.inputs)),
        "outputs": [{"name": each.name, "parameters": _parameters(each)} for each in request.outputs],
    }
    asked = validated(InferRequest, fields)
    contents = [raws[index] if raws else None for index in range(len(asked.inputs))]
    version = request.model_version or None
    return to_call(asked, contents, served, version, context.routing_key, context.memory, service.settings)


def _parameters(message: Any) -> dict[str, Any] | None:
    kinds = {name: each.WhichOneof("parameter_choice") for name, each in message.parameters.items()}
    return {name: getattr(message.parameters[name], kind) for name, kind in kinds.items() if kind} or None


def _tensor(tensor: Any) -> dict[str, Any]:
    fields = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
    if len(filled := tensor.contents.ListFields()) > 1:
        raise InvalidInputError(f"the input {quoted(tensor.name)} has contents of more than one type")
    for field, values in filled:
        fields["data"] = list(values) if field.name == "bytes_contents" else np.array(values)
    return fields | {"parameters": _parameters(tensor)}


def write_response(result: Result, asked: Asked) -> bytes:
    """Always with raw contents, since tritonclient reads no others."""
    response = _Response(model_name=result.answered_by.model, model_version=result.answered_by.version, id=asked.id)
    for name, text in truncated_parameter(result).items():
        response.parameters[name].string_param = text
    for name, array in output_tensors(result, asked).items():
        response.outputs.add(name=name, datatype=datatype(array.dtype.name), shape=array.shape)
        response.raw_output_contents.append(raw_contents(array))
    return bytes(response.SerializeToString())
