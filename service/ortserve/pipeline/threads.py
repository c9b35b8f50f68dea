"""Runs a function off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

Value = TypeVar("Value")


async def in_thread(pool: ThreadPoolExecutor | None, function: Callable[..., Value], *arguments: Any) -> Value:
    """Like `run_in_executor`, but cancelling frees the arguments at once, even while the job is still queued."""
    work = [partial(function, *arguments)]
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, lambda: work.pop()())
    finally:
        work.clear()


def in_own_thread(function: Callable[..., Value], *arguments: Any) -> "asyncio.Future[Value]":
    """Runs work that may hang, on a network mount or in a user's code, without blocking a pool or process exit."""
    outcome: Future[Value] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function(*arguments))
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)
