"""Keeps a version open after another has taken its place, for as long as any request needs it."""

import asyncio


class Leases:
    """Use it from one event loop. Each `with` block is a lease."""

    def __init__(self) -> None:
        self._count = 0
        self._unused: asyncio.Event | None = None

    def __enter__(self) -> None:
        self._count += 1

    def __exit__(self, *exception: object) -> None:
        self._count -= 1
        if self._unused and not self._count:
            self._unused.set()

    async def until_unused(self) -> None:
        if self._count:
            self._unused = asyncio.Event()
            await self._unused.wait()
