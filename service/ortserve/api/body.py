"""Reads a prediction request. The body's content decides what it is, since `curl -d` calls everything a form."""

import codecs
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from pydantic import ValidationError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ortserve.api.json_body import parse_json
from ortserve.api.schemas import Parameters
from ortserve.config.fields import explain
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, MalformedBodyError, TooLargeError, UnsupportedBodyError, quoted
from ortserve.tasks.image import is_image

_DEFAULTS = Parameters()
_EXAMPLE = 'send JSON such as {"inputs": "some text"}, or an image file'


@dataclass(slots=True)
class Prediction:
    """What a request asks for."""

    inputs: Any
    model: str | None
    parameters: Parameters
    body_bytes: int
    has_files: bool


async def read_prediction(request: Request, body: bytes, settings: Settings) -> Prediction:
    text = body.removeprefix(codecs.BOM_UTF8).lstrip()
    fields: dict[str, Any]
    has_files = False
    if not text:
        raise MalformedBodyError(f"the body is empty; {_EXAMPLE}")
    if text.startswith((b"{", b"[", b'"')):
        fields = _request_fields(parse_json(text, settings))
    elif is_image(body):
        fields, has_files = {"inputs": body}, True
    elif (content_type := request.headers.get("content-type", "").lower()).startswith("multipart/form-data"):
        fields, has_files = {"inputs": await _files(request, body, settings.max_inputs)}, True
    elif "json" in content_type and text[:64].isascii():
        fields = _request_fields(parse_json(text, settings))
    else:
        raise UnsupportedBodyError(f"the body is neither JSON nor an image; {_EXAMPLE}")
    query = dict(request.query_params) if request.scope["query_string"] else {}
    model = agreed_model(query.pop("model", None), fields.get("model"))
    return Prediction(fields["inputs"], model, _parameters(query, fields.get("parameters")), len(body), has_files)


def agreed_model(first: str | None, second: Any) -> str | None:
    """A model may be named in the path, the query and the body, but only one model."""
    if not isinstance(second, str | None):
        raise InvalidInputError(f"model: expected a name, not {quoted(second)}")
    if first is not None and second is not None and first != second:
        raise InvalidInputError(f"model: the request names both {quoted(first)} and {quoted(second)}; name one")
    return second if first is None else first


def _request_fields(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise InvalidInputError('the body must be a JSON object; put the value under "inputs"')
    for key in fields.keys() - {"inputs", "model", "parameters"}:
        raise InvalidInputError(f'unknown field {quoted(key)}; a request has "inputs", "model" and "parameters"')
    if "inputs" not in fields:
        raise InvalidInputError('inputs: this field is required, as in {"inputs": "some text"}')
    return fields


async def _files(request: Request, body: bytes, limit: int) -> list[bytes]:
    async def replay() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(request.headers, replay(), max_files=limit)
    parser.spool_max_size = len(body)  # it is in memory already, and the disk may be read-only
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        if "Too many files" in str(error):
            raise TooLargeError(f"there are more files than max_inputs ({limit}); split the request") from None
        raise MalformedBodyError(f"the multipart body is malformed: {str(error)[:200]}") from None
    boundary = parse_options_header(request.headers["content-type"])[1][b"boundary"]
    if b"--%s--" % boundary not in body:
        raise MalformedBodyError("the multipart body is cut short")
    files = []
    for name, part in form.multi_items():
        if not isinstance(part, UploadFile):
            raise InvalidInputError(
                f"the form field {quoted(name)} is not a file; model and parameters go in the query"
            )
        files.append(await part.read())
    return files


def _parameters(query: dict[str, str], given: Any) -> Parameters:
    if not query and given is None:
        return _DEFAULTS
    if not isinstance(given, dict | None):
        raise InvalidInputError(f'parameters: expected an object such as {{"top_k": 3}}, not {quoted(given)}')
    try:
        from_query = Parameters.model_validate(query, strict=False).model_dump(exclude_unset=True)
        return Parameters.model_validate(from_query | (given or {}))
    except ValidationError as error:
        raise InvalidInputError(f"parameters.{explain(error)}; there are top_k and timeout_ms") from None
