"""The one table from errors to HTTP statuses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson
from fastapi import Response

from ortserve import errors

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


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, media_type="application/json")


@dataclass(frozen=True)
class ErrorFormat:
    body: Callable[[str, str], dict[str, Any]]  # from a code and a message
    invalid_value_status: int = 422

    def response(self, error: BaseException) -> Response:
        kind = next((each for each in type(error).__mro__ if each in STATUSES), None)
        if kind is None:
            return json_response(self.body("internal_error", "the server failed; its log has the cause"), 500)
        status, code = STATUSES[kind]
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if isinstance(error, errors.OverloadedError):
            headers["Retry-After"] = str(error.retry_after_s)
        return json_response(
            self.body(code, str(error)), self.invalid_value_status if status == 422 else status, headers
        )


# The native API's, and that of any error that comes before a route is known.
OWN_ERRORS = ErrorFormat(lambda code, message: {"error": {"code": code, "message": message}})
