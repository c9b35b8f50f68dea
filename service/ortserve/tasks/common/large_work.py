"""Lets `encode` say that an input is large, where only its content shows that: a small file may be a huge image."""

import threading

_thread = threading.local()


class LargeWorkError(Exception):
    """Whoever called `reserve_for_small_work` encodes the input again, on another thread."""


def reserve_for_small_work() -> None:
    _thread.is_reserved = True


def begin_large_work() -> None:
    if getattr(_thread, "is_reserved", False):
        raise LargeWorkError
