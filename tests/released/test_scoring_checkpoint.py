"""A run of `ortserve predict` that an earlier release began must still resume.

Commit 9dcfbb6 made fixtures/scoring: whole.jsonl by a run that ended, and the rest by runs that were killed with five
rows in their checkpoint and seven on disk. Never regenerate them: if a test here fails, fix the code."""

import hashlib
import json
import shutil

import pytest

from tests.released.conftest import FIXTURES
from tests.support.scoring import like, lines, score

pytestmark = pytest.mark.usefixtures("own_cache")

FLAGS = ("--column", "review", "--keep", "id", "--parameter", "top_k=2")


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "scoring", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("out", ["scores.jsonl", "scores.parquet"])
def test_a_killed_run_resumes_to_the_whole_output(bundles, stopped, out):
    status, summary, rows = score(bundles / "classifier", "reviews.csv", *FLAGS, out=out)
    if out == "scores.parquet":
        rows = [{key: value for key, value in row.items() if value is not None} for row in rows.to_pylist()]
    whole = lines(stopped / "whole.jsonl")
    assert rows == [row | {"prediction": like(row["prediction"])} if "prediction" in row else row for row in whole]
    assert status == 3
    assert "resuming after 5." in summary
    assert "Rows that failed: 2. The first error is in line 3" in summary
    assert "cut to fit the model: 1." in summary


def test_rows_that_the_release_misread_are_scored_again(bundles, stopped):
    """It took a lone CR for the end of a row, so its five rows are not this file's first five."""
    content = b"id,review\n1,good\rfilm\n" + b"2,bad\n" * 6
    (stopped / "reviews.csv").write_bytes(content)
    file = stopped / "scores.jsonl.unfinished/checkpoint.json"
    checkpoint = json.loads(file.read_bytes())
    checkpoint["run"]["input"] = hashlib.sha256(content).hexdigest()
    file.write_text(json.dumps(checkpoint))
    status, _, rows = score(bundles / "classifier", "reviews.csv", *FLAGS, out="scores.jsonl")
    assert (status, [row["id"] for row in rows]) == (0, ["1"] + ["2"] * 6)
