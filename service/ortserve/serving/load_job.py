"""One load of one model: its time limit, its cancellation, and its turn at heavy work."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from ortserve.child import WARNING, Children, Progress
from ortserve.config.discovery import ModelEntry
from ortserve.errors import SourceError, StoppedError
from ortserve.serving.bundles import Built
from ortserve.serving.deployment import Deployment

log = logging.getLogger(__name__)

_POLL_S = 0.05
_IDLE_S = 5  # a child that uses no CPU for this long disturbs nobody's timings
_LONGEST_TURN_S = 600  # a load that spins for ever must not stop all others

Value = TypeVar("Value")


@dataclass(eq=False)
class LoadJob:
    entry: ModelEntry
    on_progress: Progress = lambda stage: None
    retune: bool = False
    while_serving: bool = False  # so it runs at low priority, and its timings are not remembered
    replaces: Deployment | None = None
    reopens: bool = False  # `replaces`, whose device has failed
    must_be: Built | None = None  # the model to load, even if its files have been edited since it was built
    skipped: list[str] = field(default_factory=list)  # why each device so far was not used
    children: Children = field(default_factory=Children)
    stage: str = "starting"
    waited_s: float = 0  # for its turn, which does not count against its time limit
    cancelled: bool = False
    thread: threading.Thread | None = None

    def progress(self, stage: str) -> None:
        self.require_wanted()
        if stage.startswith(WARNING):
            log.warning("%s: %s", self.entry.title, stage.removeprefix(WARNING))
            return
        self.stage = stage
        log.info("%s: %s", self.entry.title, stage)
        self.on_progress(stage)

    def turn_to(self, entry: ModelEntry, replaces: Deployment | None) -> None:
        """The next version of the same model."""
        self.entry, self.replaces, self.skipped, self.waited_s = entry, replaces, [], 0

    def require_wanted(self) -> None:
        if self.cancelled:
            raise StoppedError("the load was cancelled")

    def cancel(self) -> None:
        """From any thread."""
        self.cancelled = True
        self.children.close()

    def run(self, work: Callable[[], Value], limit_s: float, discard: Callable[[Value], object]) -> Value:
        """In its own thread, which is left behind if a user's code hangs in it. A late result goes to `discard`."""
        outcome: Future[Value] = Future()

        def call() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        started, self.thread = time.monotonic(), threading.Thread(target=call, name="load", daemon=True)
        self.thread.start()
        try:
            while self.thread.is_alive():
                self.thread.join(_POLL_S)
                self.require_wanted()
                if time.monotonic() - started - self.waited_s > limit_s:
                    raise SourceError(
                        f"loading took longer than load_seconds ({limit_s:g}), and was stopped while {self.stage}"
                    )
        except BaseException:
            self.cancel()
            outcome.add_done_callback(lambda late: late.exception() or discard(late.result()))
            raise
        return outcome.result()


class Turns:
    """One conversion or timing at a time: together they would spoil the timings and add up their memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: LoadJob | None = None
        self._cpu_s: float | None = None
        self._taken = self._last_active = 0.0

    def take(self, job: LoadJob) -> None:
        """Held until `give_up`, so that a model is not left converted but unserved behind other conversions."""
        if not self._try_to_take(job):
            job.progress("waiting for another model's conversion")
            while not self._try_to_take(job):
                started = time.monotonic()
                time.sleep(_POLL_S)
                job.waited_s += time.monotonic() - started
                job.require_wanted()

    def give_up(self, job: LoadJob) -> None:
        with self._lock:
            if self._holder is job:
                self._holder = None

    def _try_to_take(self, job: LoadJob) -> bool:
        with self._lock:
            holder, now = self._holder, time.monotonic()
            if holder and holder is not job and not holder.cancelled:
                if (cpu_s := holder.children.cpu_seconds()) is None or cpu_s != self._cpu_s:
                    self._cpu_s, self._last_active = cpu_s, now
                if now - self._last_active < _IDLE_S and now - self._taken < _LONGEST_TURN_S:
                    return False
            self._holder, self._cpu_s, self._taken = job, None, now
            return True
