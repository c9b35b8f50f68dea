"""Reads a prediction request. The body's content decides what it is, since `curl -d` calls everything a form."""

import codecs
from typing import Any

from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, MalformedBodyError, quoted
from ortserve.pipeline.call import Call, read_timeout
from ortserve.web.json_body import parse_json
from ortserve.web.multipart import Part, is_form, read_form
from ortserve.web.protocol import HttpRequest

_EXAMPLE = 'send JSON such as {"inputs": "some text"}, or a file for a model that takes one'
_TYPES_OF_ANY_BODY = ("", "application/x-www-form-urlencoded", "text/plain")  # what clients send unless told otherwise


def read_call(request: HttpRequest, settings: Settings, arrays: bool) -> Call:
    """`arrays` is for a model that takes numbers; see `parse_json`."""
    fields, has_files = read_fields(request, settings, arrays)
    if not has_files:
        _require_known(fields)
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


def read_fields(request: HttpRequest, settings: Settings, arrays: bool = False) -> tuple[dict[str, Any], bool]:
    """Returns the fields of a JSON body and False, or a body's files under `inputs` and True."""
    text = request.body.removeprefix(codecs.BOM_UTF8).lstrip()
    if not text:
        raise MalformedBodyError(f"the body is empty; {_EXAMPLE}")
    if not text.startswith((b"{", b"[", b'"')):
        if is_form(request):
            return {"inputs": list(map(_file, read_form(request, settings)))}, True
        if "json" not in request.header(b"content-type").lower() or not text[:64].isascii() or b"\0" in text[:64]:
            return {"inputs": request.body}, True
    try:
        fields = parse_json(text, settings, request.memory, arrays)
    except MalformedBodyError:
        if not _is_other_file(request, text):
            raise
        return {"inputs": request.body}, True
    if not isinstance(fields, dict):
        raise InvalidInputError('the body must be a JSON object; put the value under "inputs"')
    return fields, False


def _is_other_file(request: HttpRequest, text: bytes) -> bool:
    """Whether a body that starts like JSON but does not parse is a file, such as RTF or a log."""
    media_type = request.header(b"content-type").partition(";")[0].strip().lower()
    return text.startswith(rb"{\rtf") or not ("json" in media_type or media_type in _TYPES_OF_ANY_BODY)


def _file(part: Part) -> bytes:
    if not part.is_file:
        raise InvalidInputError(
            f"the form field {quoted(part.name)} is not a file; model and parameters go in the query"
        )
    return part.content


def _agreed_model(first: str | None, second: Any) -> str | None:
    """A model may be named in the path, the query and the body, but only one model."""
    if not isinstance(second, str | None):
        raise InvalidInputError(f"model: expected a name, not {quoted(second)}")
    if first is not None and second is not None and first != second:
        raise InvalidInputError(f"model: the request names both {quoted(first)} and {quoted(second)}; name one")
    return second if first is None else first


def _require_known(fields: dict[str, Any]) -> None:
    for key in fields.keys() - {"inputs", "model", "version", "parameters"}:
        raise InvalidInputError(
            f'unknown field {quoted(key)}; a request has "inputs", "model", "version" and "parameters"'
        )
    if "inputs" not in fields:
        raise InvalidInputError('inputs: this field is required, as in {"inputs": "some text"}')
