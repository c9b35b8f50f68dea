"""The OpenAPI document: FastAPI's own for its routes, and the prediction endpoints, which it does not see.

/docs cannot tie an example body to the model that is chosen in a path. So a route offers only one model's example
there, and each model also gets routes of its own.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from ortserve.loading.version import Version
from ortserve.web.protocol import Endpoint, Protocol, Refer, small_example

_SCHEMAS = "#/components/schemas/"
FILE_SCHEMA = {"type": "string", "format": "binary"}
_ANY_FILE = {"application/octet-stream": {"schema": FILE_SCHEMA}}


def openapi_document(
    app: FastAPI, protocols: Sequence[Protocol], shown: Sequence[Version], needs_key: Callable[[str], bool]
) -> dict[str, Any]:
    """It has examples for the models that are `shown`."""
    document = get_openapi(
        title=app.title, version=app.version, summary=app.summary, routes=app.routes, servers=app.servers
    )
    components = document.setdefault("components", {"schemas": {}})

    def refer(model: type[BaseModel]) -> dict[str, str]:
        schema = model.model_json_schema(ref_template=_SCHEMAS + "{model}")
        components["schemas"] |= schema.pop("$defs", {}) | {model.__name__: schema}
        return {"$ref": _SCHEMAS + model.__name__}

    inputs = [(each, example) for each in shown if (example := small_example(each)) is not None]
    of_models: dict[str, Any] = {}
    predictions: dict[str, Any] = {}
    for protocol in protocols:
        for endpoint in protocol.endpoints:
            bodies = {x.id.model: body for x, example in inputs if (body := endpoint.example(x, example)) is not None}
            for path in endpoint.paths:
                operation = _operation(endpoint, path, refer, bodies) | {"tags": [protocol.name]}
                predictions[path] = document["paths"].pop(path, {}) | {"post": operation}
                for name in bodies if endpoint.is_listed_by_model and "{model}" in path else ():
                    own = path.replace("{model}", quote(name, safe=""))
                    operation = _operation(endpoint, own, refer, {name: bodies[name]})
                    of_models[own] = {"post": operation | {"tags": ["Your models"], "operationId": f"post {own}"}}
    document["paths"] = of_models | predictions | document["paths"]
    for path in filter(needs_key, document["paths"]):
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for operation in document["paths"][path].values():
            operation["security"] = [{"key": []}]
    return document


def json_content(schema: dict[str, str]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _operation(endpoint: Endpoint[Any], path: str, refer: Refer, bodies: dict[str, Any]) -> dict[str, Any]:
    content = json_content(refer(endpoint.schema)) if endpoint.schema else _ANY_FILE
    operation: dict[str, Any] = {
        "summary": type(endpoint).__name__,
        "description": endpoint.__doc__,
        "operationId": re.sub(r"\W+", "_", path).strip("_"),
        "parameters": [],
        "requestBody": {"required": True, "content": content},
        "responses": {"200": {"description": "The answer", "content": json_content({})}},
    } | endpoint.describe(path, refer)
    if "{model}" in path:
        bodies = dict(list(bodies.items())[:1])
        in_path = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"].insert(0, in_path | ({"example": next(iter(bodies))} if bodies else {}))
    if bodies:
        examples = {name: {"value": body} for name, body in bodies.items()}
        operation["requestBody"]["content"]["application/json"]["examples"] = examples
    return operation
