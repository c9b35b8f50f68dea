"""Reads a prediction request. The body's content decides what it is, since `curl -d` calls everything a form."""

import codecs
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import orjson
from fastapi import Request
from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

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


async def read_prediction(request: Request, settings: Settings) -> Prediction:
    body = await _read_body(request, settings.max_body_bytes)
    content_type = request.headers.get("content-type", "").lower()
    text = body.removeprefix(codecs.BOM_UTF8).lstrip()
    fields: dict[str, Any]
    has_files = False
    if not text:
        raise MalformedBodyError(f"the body is empty; {_EXAMPLE}")
    if text.startswith((b"{", b"[", b'"')):
        fields = _json_fields(text)
    elif is_image(body):
        fields, has_files = {"inputs": body}, True
    elif content_type.startswith("multipart/form-data"):
        fields, has_files = {"inputs": await _files(request, body, settings.max_inputs)}, True
    elif "json" in content_type and text[:64].isascii():
        fields = _json_fields(text)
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


async def _read_body(request: Request, limit: int) -> bytes:
    chunks, size = [], 0
    declared = request.headers.get("content-length", "")
    if not declared.isdigit() or int(declared) <= limit:
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    break
            else:
                return b"".join(chunks)
        except ClientDisconnect:
            raise MalformedBodyError("the client left before the body was complete") from None
    raise TooLargeError(f"the body is over the limit of {limit} bytes; send fewer or smaller inputs")


def _json_fields(text: bytes) -> dict[str, Any]:
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise MalformedBodyError(f"the body is not valid JSON: {error}") from None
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

    parser = MultiPartParser(request.headers, replay(), max_files=limit + 1)
    parser.spool_max_size = len(body)  # it is in memory already, and the disk may be read-only
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise MalformedBodyError(f"the multipart body is malformed: {error}") from None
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
