"""The OpenAPI document: FastAPI's own for its routes, and the prediction endpoints, which it does not see."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from ortserve.web.protocol import Protocol

_SCHEMAS = "#/components/schemas/"
FILE_SCHEMA = {"type": "string", "format": "binary"}
_ANY_FILE = {"application/octet-stream": {"schema": FILE_SCHEMA}}


def openapi_document(app: FastAPI, protocols: Sequence[Protocol], needs_key: Callable[[str], bool]) -> dict[str, Any]:
    document = get_openapi(
        title=app.title, version=app.version, summary=app.summary, routes=app.routes, servers=app.servers
    )
    components = document.setdefault("components", {"schemas": {}})

    def refer(model: type[BaseModel]) -> dict[str, str]:
        schema = model.model_json_schema(ref_template=_SCHEMAS + "{model}")
        components["schemas"] |= schema.pop("$defs", {}) | {model.__name__: schema}
        return {"$ref": _SCHEMAS + model.__name__}

    predictions: dict[str, Any] = {}
    for protocol in protocols:
        for endpoint in protocol.endpoints:
            schema = endpoint.schema
            for path in endpoint.paths:
                in_path = [
                    {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                    for name in re.findall(r"{(\w+)}", path)
                ]
                operation = {
                    "tags": [protocol.name],
                    "summary": type(endpoint).__name__,
                    "description": endpoint.__doc__,
                    "operationId": re.sub(r"\W+", "_", path).strip("_"),
                    "parameters": in_path,
                    "requestBody": {"required": True, "content": json_content(refer(schema)) if schema else _ANY_FILE},
                    "responses": {"200": {"description": "The answer", "content": json_content({})}},
                }
                predictions[path] = document["paths"].pop(path, {}) | {
                    "post": operation | endpoint.describe(path, refer)
                }
    document["paths"] = predictions | document["paths"]
    for path in filter(needs_key, document["paths"]):
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for operation in document["paths"][path].values():
            operation["security"] = [{"key": []}]
    return document


def json_content(schema: dict[str, str]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
