"""When a GPU's memory is given back."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortserve.runtime import trimming
from ortserve.runtime.capture_gate import GPU_GATE
from ortserve.runtime.freeing import wait_until_freed
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session
from tests.support import tiny
from tests.support.devices import GPU_PROVIDERS, usual_target
from tests.support.simulated_cuda import simulate_cuda


def test_a_session_that_is_dropped_during_a_capture_is_freed_after_it(tmp_path, monkeypatch):
    simulate_cuda(monkeypatch)
    session = Session(tiny.save_scaler(tmp_path / "m.onnx"), usual_target("cuda"), Resources(1))
    weakref.finalize(session._session, (freed := threading.Event()).set)
    with GPU_GATE.capturing():
        del session
        assert not freed.wait(0.1)
    wait_until_freed()
    assert freed.is_set()


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
def test_sessions_open_run_and_go_on_several_threads_at_once(tmp_path, provider):
    def use(factor):
        file, right = tiny.save_scaler(tmp_path / f"{factor}.onnx", factor), 0
        for rows in range(1, 21):
            session = Session(file, usual_target(provider), Resources(1))
            right += all((y == factor).all() for y in session.run({"x": np.ones((rows, 3), np.float32)}).values())
        return right

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(2, 6))) == [20] * 4


class Arena:
    """With a clock that passes only while the trimmer sleeps, which it does only when the test lets it."""

    def __init__(self, monkeypatch):
        self.now, self.trims, self.waiting = 0, [], []
        self.trimmer = trimming.Trimmer(self.trim)
        monkeypatch.setattr(trimming, "time", self)
        monkeypatch.setattr(trimming, "threading", self)

    def Thread(self, target, **options):
        self.start = lambda: self.waiting.append(target)
        return self

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def trim(self, batch):
        self.trims.append((self.now, len(batch["x"])))

    def run(self, at, rows, has_worked=True):
        self.now = at
        self.trimmer.note({"x": np.zeros(rows)}, has_worked)

    def wait(self):
        while self.waiting:
            self.waiting.pop()()
        return self.trims


@pytest.mark.parametrize(
    ("runs", "trims"),
    [
        ([(0, 2), (1, 1), (2, 8)], []),
        ([(0, 2), (1, 1), (2, 100)], [(12, 1)]),
        ([(0, 1), (1, 100), (5, 60)], [(15, 1)]),
        ([(0, 1), (1, 1000), (5, 100), (9, 100)], [(11, 1)]),
        ([(0, 2), (1, 1, False), (2, 1000, False)], [(12, 2)]),
    ],
    ids=["all small", "one large", "more like it", "ordinary load goes on", "failed runs"],
)
def test_the_arena_shrinks_once_the_largest_batches_have_stopped(monkeypatch, runs, trims):
    arena = Arena(monkeypatch)
    for run in runs:
        arena.run(*run)
    assert arena.wait() == trims
