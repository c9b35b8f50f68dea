"""The original's answers, on which a lower precision is judged: when they are recorded, and how."""

import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from ortserve.builder import recording
from ortserve.config.server import Settings
from ortserve.loading.loader import Loader
from tests.support import tiny
from tests.support.fakes import SPEC
from tests.support.in_process import NoChildren

ROWS = [{"x": np.array([number], np.float32)} for number in range(100)]


def recorded(function, progress=id):
    """The answers, and the size of each batch that was run."""
    sizes = []

    def run(inputs):
        sizes.append(len(inputs["x"]))
        return {"y": function(inputs["x"])}

    graph = SimpleNamespace(spec=SPEC, evaluation=ROWS, original=SimpleNamespace(run=run))
    return [probe.outputs["y"].item() for probe in recording.record_evaluation(graph, SPEC, progress)], sizes


def test_rows_run_in_batches_with_a_count_on_screen(monkeypatch):
    monkeypatch.setattr(recording, "_REPORT_EVERY_S", 0)
    answers, sizes = recorded(lambda x: 2 * x, (stages := []).append)
    assert answers == list(range(0, 200, 2))
    assert sizes[-3:] == [32, 32, 4]
    assert any("64 of 100, about 0 s left" in stage for stage in stages)


@pytest.mark.parametrize(
    "function", [lambda x: 2 * x + x - x.mean(), lambda x: 2 * x.reshape(1, 1)], ids=["mixes rows", "takes one row"]
)
def test_a_model_that_batches_change_gets_its_answers_for_each_row_alone(function):
    assert recorded(function)[0] == list(range(0, 200, 2))


def test_fp32_records_nothing_and_a_later_lower_precision_or_build_does(tmp_path):
    tiny.save_scaler(tmp_path / "m/m.onnx")
    (tmp_path / "m/rows.jsonl").write_text("\n".join(f"[{number}, 1, 2]" for number in range(220)))
    tiny.write_model(tmp_path / "m", "source: m.onnx\nsamples: rows.jsonl\nprovider: cpu")

    def records(cache, precision, build=False):
        settings, stages = Settings(cache_dir=tmp_path / cache, precision=precision), []
        (entry,) = settings.selection([str(tmp_path / "m")]).entries()
        with closing(Loader(settings, children=NoChildren)) as loader:
            load = loader.prepare(entry, on_progress=stages.append)
            loader.bundle(load) if build else loader.load(load).pipeline.close()
        return "recording the original's answers for 220 inputs" in stages

    assert [records("one", precision) for precision in ("fp32", "auto", "fp32", "auto")] == [False, True, False, False]
    assert [records("two", "fp32", build) for build in (False, True, True)] == [False, True, False]


def test_a_build_sets_up_pytorchs_threads_before_it_is_imported():
    code = "import sys, ortserve.builder.build; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
