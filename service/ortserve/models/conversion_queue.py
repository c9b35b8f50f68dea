"""The order in which on-demand models are converted."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class ConversionQueue:
    """Models are converted in the background one at a time, but one that a request waits for goes ahead."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, asyncio.Future[None]] = {}
        self._running: set[asyncio.Future[None]] = set()

    @asynccontextmanager
    async def turn(self, key: Hashable, is_urgent: bool) -> AsyncIterator[None]:
        begun = self._waiting[key] = asyncio.get_running_loop().create_future()
        try:
            if is_urgent or not self._running:
                self.hurry(key)
            await begun
            yield
        finally:
            self._waiting.pop(key, None)
            self._running.discard(begun)
            if self._waiting and not self._running:
                self.hurry(next(iter(self._waiting)))

    def hurry(self, key: Hashable) -> None:
        if begun := self._waiting.pop(key, None):
            self._running.add(begun)
            if not begun.done():  # else it was cancelled, and passes its turn on
                begun.set_result(None)
