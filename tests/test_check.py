"""`ortserve check`."""

import json

import pytest
from typer.testing import CliRunner

from ortserve.cli import app
from tests.support import networks, tiny
from tests.support.in_process import NoChildren
from tests.support.pictures import picture, saved


@pytest.fixture
def check(own_cache, monkeypatch):
    monkeypatch.setattr("ortserve.file_scoring.check.Children", NoChildren)
    monkeypatch.setattr("ortserve.cli.configure_logging", lambda settings: None)
    return lambda *arguments: CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def test_a_text_model_is_compared_with_its_library(check, zoo, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join([*tiny.TEXTS[:3], "good \x1b[2J film"]))
    result = check(zoo / "bert", tmp_path / "texts.txt", "--provider", "cpu")
    assert (result.exit_code, "\x1b" in result.output) == (0, False), result.output
    assert "Original:  transformers' text-classification pipeline\nAgreement: 100.0%, 4 of 4 rows" in result.output


@pytest.mark.slow
def test_photos_are_compared_with_their_librarys_preprocessing(check, zoo, tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved(picture(), "JPEG"))
    result = check(zoo / "resnet", tmp_path, "--provider", "cpu")
    assert "image-classification pipeline\nAgreement: 100.0%, 1 of 1 rows" in result.output


def test_rows_that_a_lower_precision_gets_wrong_come_first(check, tmp_path):
    networks.write(tmp_path / "m", networks.DENSE, "precision: int8\naccuracy: {same_label: 0.9}")
    swamped = [1e6 * x for x in networks.np.linalg.svd(networks.DENSE[1].T)[2][-1]] + networks.ROWS[0]
    rows = [networks.ROWS[1].tolist(), [1, 2], swamped.tolist()]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = check(tmp_path / "m", tmp_path / "rows.jsonl")
    assert result.exit_code == 3, result.output
    assert "Agreement: 50.0%, 1 of 2 rows" in result.output
    assert "neither can answer: 1. The first error is in line 2" in result.output
    assert "differ most:\n\nline 3" in result.output
