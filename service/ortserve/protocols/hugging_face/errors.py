"""TEI's errors, whose `error` is also what `InferenceClient` shows."""

from ortserve.errors import InvalidInputError
from ortserve.statuses import STATUSES
from ortserve.web.errors import ErrorFormat

_TYPES = {"empty": "Empty", "overloaded": "Overloaded", "not_ready": "Unhealthy", "device_failed": "Unhealthy"}


class EmptyInputError(InvalidInputError):
    pass


class WrongModelError(InvalidInputError):
    """The model has another task than the route."""


def _body(status: int, code: str, message: str) -> dict[str, str]:
    return {"error": message, "error_type": _TYPES.get(code, "Backend" if status >= 424 else "Validation")}


ERRORS = ErrorFormat(_body, STATUSES | {EmptyInputError: (400, "empty"), WrongModelError: (424, "wrong_model")})
