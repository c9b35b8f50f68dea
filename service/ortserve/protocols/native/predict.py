"""POST /predict and /predict/{model}."""

from dataclasses import asdict
from typing import Any

from ortserve.loading.version import Version
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.native.body import read_call
from ortserve.protocols.native.schemas import ErrorResponse, PredictRequest, PredictResponse, request_parameters
from ortserve.statuses import STATUSES
from ortserve.tasks.common.values import Blob
from ortserve.web.errors import Reply
from ortserve.web.file_replies import file_reply
from ortserve.web.json_arrays import holds_arrays
from ortserve.web.openapi import FILE_SCHEMA, json_content
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, Refer, truncated_header


class Predict(Endpoint[tuple[Call, HttpRequest]]):
    """Send JSON, or for a model of images or sound the file itself: as the raw body or as multipart."""

    paths = ("/predict", "/predict/{model}")
    schema = PredictRequest
    takes_any_model = is_listed_by_model = True

    def read(self, request: HttpRequest) -> tuple[Call, tuple[Call, HttpRequest]]:
        if self.is_quick(request):
            call = read_call(request, self.settings, arrays=False)
            return call, (call, request)
        # The body may name the model, so it has to be read before we know whether that takes arrays. Hooks get lists.
        named = request.path_parameters.get("model")
        call = read_call(request, self.settings, arrays=named is None or request.routes().find(named).takes_numbers())
        if (
            named is None
            and not call.has_files
            and holds_arrays(call.inputs)
            and not request.routes().find(call.model).takes_numbers()
        ):
            call = read_call(request, self.settings, arrays=False)
        return call, (call, request)

    def write(self, result: Result, asked: tuple[Call, HttpRequest], dumps: Dumps) -> Reply:
        call, request = asked
        if type(result.predictions[0]) is Blob and (reply := file_reply(result.predictions, request.header(b"accept"))):
            reply.headers += truncated_header(result)
            return reply
        model, version = result.answered_by
        predictions = result.signature.as_answer_to(call.inputs, result.predictions)
        answer = {"model": model, "version": version, "predictions": predictions, "truncated": result.truncated}
        return Reply(dumps(answer if result.steps is None else answer | {"steps": list(map(asdict, result.steps))}))

    def example(self, served: Version, inputs: Any) -> Any:
        return {"model": served.id.model, "inputs": inputs}

    def describe(self, path: str, refer: Refer) -> dict[str, Any]:
        names = ("model", "version") if path == "/predict" else ("version",)
        schemas = {name: {"type": "string"} for name in names} | request_parameters()
        # /docs would send every default, also to a model whose task has no such parameter.
        in_query = [
            {"name": name, "in": "query", "schema": {key: x for key, x in schema.items() if key != "default"}}
            for name, schema in schemas.items()
        ]
        form = {"type": "object", "properties": {"file": {"type": "array", "items": FILE_SCHEMA}}}
        content = {
            "application/json": {"schema": refer(PredictRequest)},
            "application/octet-stream": {"schema": FILE_SCHEMA},
            "multipart/form-data": {"schema": form},
        }
        responses = {"200": {"description": "The predictions", "content": json_content(refer(PredictResponse))}}
        for status, _ in STATUSES.values():
            codes = " or ".join(code for other, code in STATUSES.values() if other == status)
            responses[str(status)] = {"description": codes, "content": json_content(refer(ErrorResponse))}
        return {
            "parameters": in_query,
            "requestBody": {"required": True, "content": content},
            "responses": responses,
        }
