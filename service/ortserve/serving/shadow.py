"""Runs answered requests again on another version, in a thread of its own, and compares the answers."""

import logging
import os
import pickle
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from ortserve.errors import InvalidInputError, StoppedError
from ortserve.runtime.session import Tensors
from ortserve.serving.calls import Call
from ortserve.serving.codec import read_parameters
from ortserve.serving.comparison import Comparison
from ortserve.serving.deployment import Deployment
from ortserve.serving.side_run import SideRun
from ortserve.serving.spare_capacity import SpareCapacity
from ortserve.tasks.common.agreement import DIFFERENT

log = logging.getLogger(__name__)

MOST_WAITING_BYTES = 2**25  # apart from max_queue_bytes, so that a shadow never causes a refusal
_LONGEST_WAIT_S = 30
_POLL_S = 0.05  # each look takes the GIL from the event loop

_numbers = count()


class Sample(NamedTuple):
    """An answered request."""

    call: Call
    predictions: list[Any]
    seconds: float
    size_bytes: int
    original_inputs: bytes | None  # pickled, for a model whose hooks may have changed those in the call


class Listener(ABC):
    """What the request path needs of a shadow, which may be in another process."""

    number: int
    share: float
    follows: Collection[str]  # the versions whose requests it gets
    has_room: bool

    def accepts(self, size_bytes: int) -> bool:
        if self.has_room and size_bytes <= MOST_WAITING_BYTES:
            return True
        self.note_skipped(1)
        return False

    @abstractmethod
    def add(self, sample: Sample) -> None:
        """Never waits and never fails."""

    @abstractmethod
    def note_skipped(self, requests: int) -> None: ...


class Shadow(Listener):
    def __init__(
        self, deployment: Deployment, against: list[Deployment], comparison: Comparison, spare: SpareCapacity
    ) -> None:
        self.deployment, self.against, self.comparison, self._spare = deployment, against, comparison, spare
        self.number, self.share, self.follows = next(_numbers), 1.0, frozenset(each.id.version for each in against)
        self.has_room = True  # once it is full, it takes no more until half is done, so workers need few updates
        self._waiting, self._waiting_bytes = deque[tuple[float, Sample]](), 0
        self._changed, self.is_closed = threading.Condition(), False
        self._busy_since, self._busy_s, self._is_first_row = 0.0, 0.0, True
        self._runner = ThreadPoolExecutor(1, "shadow-run", _lower_priority)

    def start(self, on_end: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=self._work, args=(on_end,), name="shadow", daemon=True)
        self._thread.start()

    def note_skipped(self, requests: int) -> None:
        self.comparison.skipped += requests

    def add(self, sample: Sample) -> None:
        with self._changed:
            self._waiting.append((time.monotonic(), sample))
            self._waiting_bytes += sample.size_bytes
            self.has_room = self._waiting_bytes < MOST_WAITING_BYTES
            self._changed.notify()

    def close(self, timeout_s: float = 0) -> bool:
        """Returns whether its thread has ended."""
        with self._changed:
            self.is_closed = True
            self._waiting.clear()
            self._changed.notify()
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _work(self, on_end: Callable[[], object]) -> None:
        run = SideRun(self.deployment, self._run_row)
        with suppress(StoppedError), self._runner:
            while True:
                with self._changed:
                    has_work = self._changed.wait_for(lambda: self._waiting or self.is_closed, 1)
                self.comparison.publish_skipped()
                if has_work:
                    self._wait_for_capacity()
                    if sample := self._take():
                        self._compare(run, sample)
                    del sample  # not to be held while idle
        on_end()

    def _take(self, older_than_s: float = -1) -> Sample | None:
        with self._changed:
            if not (self._waiting and time.monotonic() - self._waiting[0][0] > older_than_s):
                return None
            _, sample = self._waiting.popleft()
            self._waiting_bytes -= sample.size_bytes
            self.has_room |= self._waiting_bytes <= MOST_WAITING_BYTES // 2
            return sample

    def _wait_for_capacity(self) -> None:
        while True:
            while self._take(older_than_s=_LONGEST_WAIT_S):
                self.note_skipped(1)
            self.comparison.publish_skipped()
            if self.is_closed:
                raise StoppedError
            if self._spare.is_available():
                break
            time.sleep(_POLL_S if self.has_room else 2 * _POLL_S)
        self._busy_since = time.monotonic()

    def _compare(self, run: SideRun, sample: Sample) -> None:
        task, comparison, self._busy_s = self.deployment.task, self.comparison, 0
        try:
            inputs = pickle.loads(sample.original_inputs) if sample.original_inputs else sample.call.inputs
            values, parameters = task.split(inputs), read_parameters(task, sample.call)
            if len(values) != len(sample.predictions) or (sample.call.has_files and not task.takes_files):
                raise InvalidInputError("this version takes another kind of input")
        except Exception as error:
            for _ in sample.predictions:
                comparison.note_error(error)
            return
        for index, (value, served) in enumerate(zip(values, sample.predictions, strict=True)):
            if index:
                self._wait_for_capacity()
            self._is_first_row = True
            try:
                prediction = run.predict(value, parameters)
            except StoppedError:
                raise
            except BaseException as error:  # a panic in the tokenizer is no Exception
                log.debug("%s: version %s failed as a shadow", *self.deployment.id, exc_info=error)
                comparison.note_error(error)
            else:
                comparison.note_answer(self._similarity(prediction, served))
            self._note_use()
        comparison.note_request(self._busy_s, sample.seconds)

    def _similarity(self, prediction: Any, served: Any) -> float:
        with suppress(Exception):  # the two have different forms
            return self.deployment.task.similarity(prediction, served)
        return DIFFERENT

    def _run_row(self, run: Callable[[], list[Tensors]]) -> list[Tensors]:
        """A long input gives way between its rows."""
        if not self._is_first_row:
            self._note_use()
            self._wait_for_capacity()
        self._is_first_row = False
        return run() if self.deployment.main.plan.setup.tiny else self._runner.submit(run).result()

    def _note_use(self) -> None:
        self._spare.note_use(seconds := time.monotonic() - self._busy_since)
        self._busy_s += seconds


def _lower_priority() -> None:
    """Only for running the model: a thread that held the GIL at this priority could keep the event loop waiting."""
    if sys.platform == "linux":  # elsewhere it would be the whole process's
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
