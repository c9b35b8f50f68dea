"""Reads a prediction request. The body's content decides what it is, since `curl -d` calls everything a form."""

import codecs
from typing import Any

from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, MalformedBodyError, quoted
from ortserve.serving.calls import Call, read_timeout
from ortserve.tasks.common.image import is_image
from ortserve.web.json_body import parse_json
from ortserve.web.multipart import read_files
from ortserve.web.protocol import HttpRequest

_EXAMPLE = 'send JSON such as {"inputs": "some text"}, or a file for a model that takes one'


def read_call(request: HttpRequest, settings: Settings, arrays: bool) -> Call:
    """`arrays` is for a model that takes numbers; see `parse_json`."""
    body = request.body
    text = body.removeprefix(codecs.BOM_UTF8).lstrip()
    fields: dict[str, Any]
    has_files = False
    if not text:
        raise MalformedBodyError(f"the body is empty; {_EXAMPLE}")
    if text.startswith((b"{", b"[", b'"')):
        fields = _request_fields(parse_json(text, settings, request.memory, arrays))
    elif (content_type := request.header(b"content-type")).lower().startswith("multipart/form-data") and not is_image(
        body
    ):
        request.memory.grow(2 * len(body))
        fields, has_files = {"inputs": read_files(content_type, body, settings.max_inputs)}, True
    elif "json" in content_type.lower() and text[:64].isascii() and b"\0" not in text[:64]:
        fields = _request_fields(parse_json(text, settings, request.memory, arrays))
    else:
        fields, has_files = {"inputs": body}, True
    query = request.query()
    model = _agreed_model(query.pop("model", [None])[-1], fields.get("model"))
    model = _agreed_model(request.path_parameters.get("model"), model)
    if not isinstance(parameters := {} if fields.get("parameters") is None else fields["parameters"], dict):
        raise InvalidInputError(f'parameters: expected an object such as {{"top_k": 3}}, not {quoted(parameters)}')
    in_query = read_timeout(query.pop("timeout_ms", [None])[-1], is_text=True)
    timeout_ms = read_timeout(parameters.pop("timeout_ms", in_query))
    query.pop("version", None)
    return Call(
        fields["inputs"],
        model,
        request.version(fields.get("version")),
        has_files=has_files,
        parameters=parameters,
        text_parameters=query,
        timeout_ms=timeout_ms,
    )


def _agreed_model(first: str | None, second: Any) -> str | None:
    """A model may be named in the path, the query and the body, but only one model."""
    if not isinstance(second, str | None):
        raise InvalidInputError(f"model: expected a name, not {quoted(second)}")
    if first is not None and second is not None and first != second:
        raise InvalidInputError(f"model: the request names both {quoted(first)} and {quoted(second)}; name one")
    return second if first is None else first


def _request_fields(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise InvalidInputError('the body must be a JSON object; put the value under "inputs"')
    for key in fields.keys() - {"inputs", "model", "version", "parameters"}:
        raise InvalidInputError(
            f'unknown field {quoted(key)}; a request has "inputs", "model", "version" and "parameters"'
        )
    if "inputs" not in fields:
        raise InvalidInputError('inputs: this field is required, as in {"inputs": "some text"}')
    return fields
