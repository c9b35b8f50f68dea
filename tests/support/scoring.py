"""`ortserve predict`, in the test's own process and working folder."""

import json
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from ortserve.cli import app


def score(model, name, *flags, out="out.jsonl"):
    """Returns the exit status, the summary and the rows."""
    with (
        mock.patch("ortserve.cli.predict.prepare_to_run"),
        mock.patch("ortserve.cli.configure_logging"),
        mock.patch("signal.signal"),
    ):
        result = CliRunner().invoke(app, ["predict", str(model), name, "--out", out, *flags], catch_exceptions=False)
    assert not Path(f"{out}.unfinished").exists()
    return result.exit_code, result.stderr, pq.read_table(out) if out.endswith("parquet") else lines(Path(out))


def lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def like(ranking):
    return [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in ranking]
