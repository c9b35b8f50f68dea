"""The one table from errors to HTTP statuses."""

import logging
import traceback
from typing import Any

import orjson
from fastapi import Response

from ortserve import errors

log = logging.getLogger(__name__)

STATUSES: dict[type[Exception], tuple[int, str]] = {
    errors.MalformedBodyError: (400, "malformed_body"),
    errors.UnauthorizedError: (401, "unauthorized"),
    errors.UnknownModelError: (404, "unknown_model"),
    errors.TooLargeError: (413, "too_large"),
    errors.UnsupportedBodyError: (415, "unsupported_body"),
    errors.InvalidInputError: (422, "invalid_value"),
    errors.OverloadedError: (429, "overloaded"),
    errors.NotReadyError: (503, "not_ready"),
    errors.DeadlineError: (504, "deadline_passed"),
}
_OPENAI_TYPES = {"overloaded": "rate_limit_error"} | dict.fromkeys(
    ("not_ready", "deadline_passed", "internal_error"), "server_error"
)


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, media_type="application/json")


def error_body(code: str, message: str, path: str = "") -> dict[str, Any]:
    """In the shape of the protocol that `path` belongs to."""
    if path.startswith(("/v1/rerank", "/v2/rerank")):
        return {"message": message}
    if path.startswith("/v2"):
        return {"error": message}
    if path.startswith("/v1"):
        kind = _OPENAI_TYPES.get(code, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}
    return {"error": {"code": code, "message": message}}


def error_response(error: Exception, path: str, request_id: str = "") -> Response:
    if type(error) not in STATUSES:
        # Without its message, which may quote the input.
        trace = "".join(traceback.format_tb(error.__traceback__))
        fields = {"request_id": request_id}
        log.error("request %s failed with %s\n%s", request_id, type(error).__name__, trace, extra={"fields": fields})
        return json_response(error_body("internal_error", "the server failed; its log has the cause", path), 500)
    status, code = STATUSES[type(error)]
    if status == 422 and path.startswith(("/v1", "/v2")):  # as Triton, OpenAI and Cohere answer a bad value
        status = 400
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if isinstance(error, errors.OverloadedError):
        headers["Retry-After"] = str(error.retry_after_s)
    return json_response(error_body(code, str(error), path), status, headers)
