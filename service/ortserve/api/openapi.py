"""The OpenAPI document, with examples that work on the models being served."""

from collections.abc import Callable
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from ortserve.api.exchange import Front
from ortserve.api.schemas import Parameters
from ortserve.serving.repository import Repository

_LARGEST_EXAMPLE_BYTES = 20_000
_MODEL_IN_PATH = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
_FILE = {"type": "string", "format": "binary"}


def openapi_document(app: FastAPI, front: Front, is_open: Callable[[str], bool]) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    repository = front.repository
    for path in front.bodies.keys() & document["paths"]:
        body = front.bodies[path]
        schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= schema.pop("$defs", {}) | {body.__name__: schema}
        reference = {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}
        document["paths"][path]["post"] |= {
            "parameters": [_MODEL_IN_PATH] * ("{model}" in path),
            "requestBody": {"required": True, "content": {"application/json": reference}},
        }
    locked = repository.settings.api_key is not None
    # The document needs no key, so it must not tell what a locked server serves.
    examples = {} if locked else _examples(repository)
    in_query = [
        {"name": name, "in": "query", "schema": schema}
        for name, schema in Parameters.model_json_schema()["properties"].items()
    ]
    for path, place in (("/predict", "query"), ("/predict/{model}", "path")):
        model = {"name": "model", "in": place, "required": place == "path", "schema": {"type": "string"}}
        if place == "path":
            model["examples"] = {name: {"value": name} for name in examples}
        bodies = {
            name: {"value": {"inputs": inputs} | ({"model": name} if place == "query" else {})}
            for name, inputs in examples.items()
        }
        form = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE}}}
        content = {
            "application/json": {"schema": {"$ref": "#/components/schemas/PredictRequest"}, "examples": bodies},
            "application/octet-stream": {"schema": _FILE},
            "multipart/form-data": {"schema": form},
        }
        document["paths"][path]["post"] |= {
            "parameters": [model, *in_query],
            "requestBody": {"required": True, "content": content},
        }
    if locked:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                if not is_open(path):
                    operation["security"] = [{"key": []}]
    return document


def _examples(repository: Repository) -> dict[str, Any]:
    slots = sorted(repository.slots.values(), key=lambda slot: not slot.entry.config.default)
    examples = {slot.entry.name: slot.model.task.example() for slot in slots if slot.model}
    return {
        name: inputs
        for name, inputs in examples.items()
        if inputs and len(orjson.dumps(inputs)) <= _LARGEST_EXAMPLE_BYTES
    }
