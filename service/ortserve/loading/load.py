"""One load of one version: what it is for, its time limit and its cancellation."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from ortserve.child import WARNING, Children, Progress
from ortserve.config.discovery import ModelEntry
from ortserve.errors import SourceError, StoppedError, first_line
from ortserve.executor.devices import OnFault
from ortserve.loading.bundles import Built
from ortserve.loading.meter import Meter
from ortserve.loading.prepared import Prepared
from ortserve.loading.version import Version

log = logging.getLogger(__name__)

Value = TypeVar("Value")


class Purpose(Enum):
    ALONE = auto()  # for a command or a program, which cannot time the model again later
    TUNE = auto()  # `ortserve tune`, which trusts no earlier timing
    START = auto()  # of a server
    EDIT = auto()  # this and the rest happen while the server takes requests
    PREPARE = auto()  # an on-demand model, which is converted and timed but not opened
    DEMAND = auto()  # such a model, for a request
    REOPEN = auto()  # the version that it replaces, whose device has failed
    RETIME = auto()  # the version that it replaces, which was timed on a busy machine


@dataclass(eq=False)
class Load:
    """`Loader.prepare` makes one. Its callbacks are called from other threads."""

    entry: ModelEntry
    children: Children
    purpose: Purpose = Purpose.ALONE
    replaces: Version | None = None
    must_be: Built | None = None  # the model to load, even if its files have been edited since it was built
    prepared: Prepared | None = None  # the same, for a model that is loaded on demand
    on_progress: Progress = lambda stage: None
    on_device_fault: OnFault = lambda reason: None  # of the version that it gives
    meter: Meter = field(default_factory=Meter, init=False)
    waited_s: float = field(default=0, init=False)  # for other loads, which does not count against its time limit
    is_cancelled: bool = field(default=False, init=False)
    _stage: str = field(default="starting", init=False)
    _thread: threading.Thread | None = field(default=None, init=False)
    _ended: threading.Event = field(default_factory=threading.Event, init=False)

    @property
    def is_while_serving(self) -> bool:
        return self.purpose not in (Purpose.ALONE, Purpose.TUNE, Purpose.START)

    def progress(self, stage: str) -> None:
        self.require_wanted()
        if stage.startswith(WARNING):
            log.warning("%s: %s", self.entry.title, stage.removeprefix(WARNING))
            return
        self._stage = stage
        log.info("%s: %s", self.entry.title, stage)
        self.on_progress(stage)

    def require_wanted(self) -> None:
        if self.is_cancelled:
            raise StoppedError("the load was cancelled")

    def cancel(self) -> None:
        """From any thread."""
        self.is_cancelled = True
        self._ended.set()
        self.children.close()

    def has_ended(self, timeout_s: float) -> bool:
        if self._thread:
            self._thread.join(timeout_s)
        return not (self._thread and self._thread.is_alive())

    def run(self, work: Callable[[], Value], limit_s: float, discard: Callable[[Value], object]) -> Value:
        """In its own thread, which is left behind if a user's code hangs in it. A late result goes to `discard`."""
        outcome: Future[Value] = Future()

        def call() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
            except BaseException as error:  # such as sys.exit in a user's code
                outcome.set_exception(SourceError(f"its code raised {first_line(error)} while {self._stage}"))
            self._ended.set()

        started = time.monotonic()
        thread = threading.Thread(target=call, name="load", daemon=True)
        thread.start()
        self._thread = thread
        try:
            while not self._ended.wait(max(left_s := started + limit_s + self.waited_s - time.monotonic(), 0.1)):
                if left_s <= 0:
                    raise SourceError(
                        f"loading took longer than load_seconds ({limit_s:g}), and was stopped while {self._stage}"
                    )
            self.require_wanted()
        except BaseException:
            self.cancel()
            outcome.add_done_callback(lambda late: late.exception() or discard(late.result()))
            raise
        return outcome.result()
