"""Logs a failure of the server's, without the inputs that its message may quote."""

import logging
import traceback
from collections.abc import Mapping

from ortserve.errors import OwnCodeError

log = logging.getLogger("ortserve.requests")


def log_failure(error: BaseException, fields: Mapping[str, str] | None = None) -> None:
    """`fields` describe the request that failed, if there was one."""
    if log.isEnabledFor(logging.DEBUG):
        trace = "".join(traceback.format_exception(error))
    else:
        trace = f"{_without_messages(error)}Set ORTSERVE_LOG_LEVEL=debug to log the messages, which may quote inputs."
    cause = f"{type(error).__name__}: {error}" if isinstance(error, OwnCodeError) else type(error).__name__
    fields = fields or {"request_id": ""}
    log.error("request %s failed with %s\n%s", fields["request_id"], cause, trace, extra={"fields": fields})


def _without_messages(error: BaseException) -> str:
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return "caused by:\n".join(
        f"{''.join(traceback.format_tb(each.__traceback__))}{type(each).__name__}\n" for each in chain
    )
