"""How the tuner sizes batches, and what it does on a machine that is busy with other work."""

import subprocess
import sys
import time
from contextlib import ExitStack, closing
from unittest import mock

import numpy as np
import pytest

from ortserve.batching.engine import Engine
from ortserve.bundle.folder import Bundle
from ortserve.config.server import Settings
from ortserve.loading.load import Purpose
from ortserve.loading.loader import Loader
from ortserve.runtime import contention
from ortserve.runtime.cpu import usable_cores
from ortserve.tuning.plan import Timing
from ortserve.tuning.sizing import best_for_texts
from ortserve.tuning.timing import Stopwatch
from tests.support import tiny
from tests.support.fakes import SPEC, FakeRunner
from tests.support.in_process import NoChildren


def size_chosen(rate, most_rows=256):
    def time(rows):
        return Timing(streams=2, threads=1, rows=rows, rows_per_second=rate(rows))

    return best_for_texts(time, time(1), most_rows, thorough=False).rows


@pytest.mark.parametrize(("peak", "expected"), [(1, 1), (8, 8), (24, 24), (72, 72), (1000, 216)])
def test_the_batch_size_for_texts_follows_a_real_gain(peak, expected):
    assert size_chosen(lambda rows: 1e6 / (1 + abs(np.log(rows / peak)))) == expected


def test_a_first_start_times_only_the_usual_size_of_a_slow_model():
    timed = []
    assert size_chosen(lambda rows: timed.append(rows) or 100 + rows) == 8
    assert timed == [1, 8]


def test_one_lucky_timing_does_not_move_the_batch_size():
    lucky = {24: 1500}
    assert size_chosen(lambda rows: lucky.pop(rows, 1000)) == 8
    assert not lucky


def test_texts_are_timed_in_the_mixed_batches_that_the_queue_makes(server, cache):
    graph = Bundle(cache / "bundles" / server.status("bert")["version"]).graphs["model"]
    watch, batches = Stopwatch(graph.probes[0].inputs, 0.01, 0.3, graph.usual_texts), []
    engine = Engine(graph.spec, FakeRunner())
    engine.for_stream, engine.run = lambda: engine, lambda rows, alone: batches.append(rows)
    assert watch.quickest_rate(engine, streams=1, rows=8, row_s=1e-4) > 0
    lengths = [[graph.spec.length_of(row) for row in batch] for batch in batches]
    assert max(map(max, lengths)) > 2 * min(map(min, lengths))
    assert max(map(len, lengths)) > 1
    budget = 8 * graph.spec.length_of(watch.row)
    assert all(len(batch) == 1 or len(batch) * max(batch) <= budget for batch in lengths)


def test_busy_processes_are_noticed():
    with ExitStack() as stack:
        for _ in range(2 * usable_cores()):
            command = [sys.executable, "-u", "-c", "print()\nwhile True: pass"]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        assert contention.machine_is_busy()


def test_runs_that_waited_are_noticed_even_if_the_other_work_has_ended(monkeypatch):
    monkeypatch.setattr(contention, "machine_is_busy", lambda: False)
    runner, watch = FakeRunner(), Stopwatch({"x": np.ones(1, np.float32)}, 0.02)
    runner.fail = lambda rows: time.sleep(0.01)
    watch.quickest_rate(Engine(SPEC, runner), streams=1, rows=1)
    assert watch.was_busy


def test_a_result_from_a_busy_machine_is_kept_only_until_a_start_on_an_idle_one(tmp_path, logged_warnings):
    settings = Settings(cache_dir=tmp_path / "cache", provider="cpu")
    (entry,) = settings.selection([str(tiny.save_scaler(tmp_path / "m.onnx"))]).entries()

    def start(is_busy, retune=False):
        """Whether it timed the model, and whether the timing in use is from a busy machine."""
        children, stages = type("Children", (NoChildren,), {"machine_is_busy": is_busy}), []
        with (
            mock.patch.object(contention, "machine_is_busy", return_value=is_busy),
            closing(Loader(settings, children=children)) as loader,
        ):
            served = loader.load(
                loader.prepare(entry, Purpose.TUNE if retune else Purpose.ALONE, on_progress=stages.append)
            )
            served.pipeline.close()
        return any(stage.startswith("timing") for stage in stages), served.executor.main.plan.winner.busy

    assert start(is_busy=True) == (True, True)
    assert start(is_busy=True) == (False, True)
    assert start(is_busy=False) == (True, False)
    assert start(is_busy=False) == (False, False)
    assert start(is_busy=True) == (False, False)
    assert start(is_busy=True, retune=True) == (True, True)
    assert "timings are unreliable" in logged_warnings()
    assert start(is_busy=False) == (False, False)
