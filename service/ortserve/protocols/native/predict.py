"""POST /predict and /predict/{model}."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from ortserve.protocols.native.body import read_call
from ortserve.protocols.native.schemas import ErrorResponse, PredictRequest, PredictResponse, all_parameters
from ortserve.protocols.native.status import small_example
from ortserve.serving.calls import Call, Result
from ortserve.web.errors import STATUSES, Reply
from ortserve.web.json_arrays import holds_arrays
from ortserve.web.openapi import FILE_SCHEMA, json_content
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest


class Predict(Endpoint[None]):
    """Send JSON, or for a model of images or sound the file itself: as the raw body or as multipart."""

    paths = ("/predict", "/predict/{model}")
    schema = PredictRequest
    takes_any_model = True

    def read(self, request: HttpRequest) -> tuple[Call, None]:
        if self.is_quick(request):
            return read_call(request, self.settings, arrays=False), None
        # The body may name the model, so it has to be read before we know whether that takes arrays. Hooks get lists.
        named = request.path_parameters.get("model")
        call = read_call(request, self.settings, arrays=named is None or self._takes_numbers(named))
        if named is None and not call.has_files and not self._takes_numbers(call.model) and holds_arrays(call.inputs):
            call = read_call(request, self.settings, arrays=False)
        return call, None

    def write(self, result: Result, asked: None, dumps: Dumps) -> Reply:
        model, version = result.answered_by
        return Reply(
            dumps(
                {"model": model, "version": version, "predictions": result.predictions, "truncated": result.truncated}
            )
        )

    def describe(self, path: str, refer: Callable[[type[BaseModel]], dict[str, str]]) -> dict[str, Any]:
        in_path, examples = "{model}" in path, self._examples()
        model: dict[str, Any] = {
            "name": "model",
            "in": "path" if in_path else "query",
            "required": in_path,
            "schema": {"type": "string"},
        }
        if in_path:
            model["examples"] = {name: {"value": name} for name in examples}
        in_query = [{"name": name, "in": "query", "schema": schema} for name, schema in all_parameters().items()]
        in_query.append({"name": "version", "in": "query", "schema": {"type": "string"}})
        bodies = {
            name: {"value": {"inputs": inputs} | ({} if in_path else {"model": name})}
            for name, inputs in examples.items()
        }
        form = {"type": "object", "properties": {"file": {"type": "array", "items": FILE_SCHEMA}}}
        content = {
            "application/json": {"schema": refer(PredictRequest), "examples": bodies},
            "application/octet-stream": {"schema": FILE_SCHEMA},
            "multipart/form-data": {"schema": form},
        }
        responses = {"200": {"description": "The predictions", "content": json_content(refer(PredictResponse))}}
        for status, _ in STATUSES.values():
            codes = " or ".join(code for other, code in STATUSES.values() if other == status)
            responses[str(status)] = {"description": codes, "content": json_content(refer(ErrorResponse))}
        return {
            "parameters": [model, *in_query],
            "requestBody": {"required": True, "content": content},
            "responses": responses,
        }

    def _takes_numbers(self, model: str | None) -> bool:
        return self.service.repository.find(model).takes_numbers()

    def _examples(self) -> dict[str, Any]:
        if self.settings.api_key:  # the document needs no key, so it must not tell what a locked server serves
            return {}
        examples = {each.id.model: small_example(each.task) for each in self.service.repository.deployments()}
        return {name: inputs for name, inputs in examples.items() if inputs}
