"""POST /v2/models/{model}/infer."""

from contextlib import suppress
from typing import Any

from ortserve.errors import MalformedBodyError, RequestError
from ortserve.loading.version import Version
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.v2.calls import Asked, InferRequest, output_tensors, to_call, truncated_parameter
from ortserve.protocols.v2.signatures import example_tensors
from ortserve.protocols.v2.wire import write_tensor
from ortserve.web.errors import Reply
from ortserve.web.json_body import parse_as
from ortserve.web.protocol import QUICK_BODY_BYTES, Dumps, Endpoint, HttpRequest

_JSON_LENGTH = b"inference-header-content-length"


class Infer(Endpoint[Asked]):
    """Named tensors in and out, as JSON or in Triton's binary extension."""

    paths = ("/v2/models/{model}/infer",)
    unlisted_paths = ("/v2/models/{model}/versions/{version}/infer",)
    schema = InferRequest
    is_listed_by_model = True

    def is_quick(self, request: HttpRequest) -> bool:
        """Binary numbers need no parsing, however many there are."""
        json_length = _json_length(request)
        return len(request.body) <= QUICK_BODY_BYTES or (
            json_length <= QUICK_BODY_BYTES and b"BYTES" not in request.body[:json_length]
        )

    def read(self, request: HttpRequest) -> tuple[Call, Asked]:
        served = request.routes().find(request.path_parameters["model"])
        json_length = _json_length(request)
        asked = parse_as(
            InferRequest, request.body[:json_length], self.settings, request.memory, served.takes_numbers()
        )
        raws = _raw_contents(asked, memoryview(request.body)[json_length:])
        version = request.version(asked.version)
        return to_call(asked, raws, served, version, request.routing_key, request.memory, self.settings)

    def write(self, result: Result, asked: Asked, dumps: Dumps) -> Reply:
        written = [write_tensor(name, x, asked.outputs[name]) for name, x in output_tensors(result, asked).items()]
        head: dict[str, Any] = {"model_name": result.answered_by.model, "model_version": result.answered_by.version}
        head |= {} if asked.id is None else {"id": asked.id}
        head |= {"parameters": truncated_parameter(result)} if result.truncated else {}
        head["outputs"] = [entry for entry, _ in written]
        text = dumps(head)
        if not any(asked.outputs.values()):
            return Reply(text)
        body = b"".join([text, *(raw for _, raw in written)])
        return Reply(body, content_type=b"application/octet-stream", headers=[(_JSON_LENGTH, b"%d" % len(text))])

    def example(self, served: Version, inputs: Any) -> Any:
        task = served.task
        with suppress(RequestError, ValueError, KeyError):  # a config's example may not fit
            tensors = example_tensors(task.signature, task.split(inputs)[0])
            return {
                "inputs": [
                    write_tensor(name, x, binary=False)[0] | {"data": x.ravel().tolist()} for name, x in tensors.items()
                ]
            }
        return None


def _json_length(request: HttpRequest) -> int:
    header = request.header(_JSON_LENGTH)
    body_bytes = len(request.body)
    if _JSON_LENGTH not in request.headers:
        return body_bytes
    if not (header.isdecimal() and len(header) < 20 and 0 < int(header) <= body_bytes):
        raise MalformedBodyError("Inference-Header-Content-Length must be the length of the JSON that starts the body")
    return int(header)


def _raw_contents(asked: InferRequest, rest: memoryview) -> list[memoryview | None]:
    if (declared := sum(tensor.binary_size or 0 for tensor in asked.inputs)) != len(rest):
        raise MalformedBodyError(f"{len(rest)} bytes follow the JSON, whose binary_data_size add up to {declared}")
    raws = []
    for tensor in asked.inputs:
        raw, rest = (None, rest) if (size := tensor.binary_size) is None else (rest[:size], rest[size:])
        raws.append(raw)
    return raws
