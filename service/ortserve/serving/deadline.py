"""A call's time limit."""

import asyncio
import math

from ortserve.errors import DeadlineError


class deadline:
    """Like `asyncio.timeout`, but it raises `DeadlineError`, and only when the time has really run out."""

    __slots__ = ("_timeout", "_timeout_ms")

    def __init__(self, timeout_ms: float) -> None:
        self._timeout_ms = timeout_ms
        self._timeout = asyncio.timeout(None if timeout_ms == math.inf else timeout_ms / 1000)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        try:
            await self._timeout.__aexit__(kind, error, None)
        except TimeoutError:
            raise DeadlineError(f"no answer within timeout_ms ({self._timeout_ms:g})") from None
