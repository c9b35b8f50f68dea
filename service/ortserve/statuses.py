"""The one table from errors to HTTP statuses, which metrics and logs use for every transport."""

from ortserve import errors

CLIENT_GONE = 499  # nginx's convention; only metrics and logs see it

Statuses = dict[type[Exception], tuple[int, str]]

STATUSES: Statuses = {
    errors.MalformedBodyError: (400, "malformed_body"),
    errors.UnauthorizedError: (401, "unauthorized"),
    errors.ForbiddenError: (403, "forbidden"),
    errors.UnknownModelError: (404, "unknown_model"),
    errors.TooLargeError: (413, "too_large"),
    errors.UnsupportedBodyError: (415, "unsupported_body"),
    errors.InvalidInputError: (422, "invalid_value"),
    errors.OverloadedError: (429, "overloaded"),
    errors.NotReadyError: (503, "not_ready"),
    errors.DeviceFailedError: (503, "device_failed"),
    errors.DeadlineError: (504, "deadline_passed"),
}
BAD_VALUE_IS_400: Statuses = STATUSES | {
    errors.InvalidInputError: (400, "invalid_value"),
    errors.TextTooLongError: STATUSES[errors.InvalidInputError],  # so that a client can tell it, and split the text
}


def explained(error: BaseException, statuses: Statuses = STATUSES) -> tuple[int, str, str]:
    """The status, code and message that a caller gets."""
    if isinstance(error, errors.ClientGoneError):
        return CLIENT_GONE, "client_gone", "the client closed the connection"
    kind = next((each for each in type(error).__mro__ if each in statuses), None)
    return (
        (*statuses[kind], str(error)) if kind else (500, "internal_error", "the server failed; its log has the cause")
    )
