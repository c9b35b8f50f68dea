"""`ortserve predict`, in process except where a kill or the memory is the point."""

import json
import signal
import subprocess
from datetime import date
from decimal import Decimal
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from sentence_transformers import SentenceTransformer
from typer.testing import CliRunner

from ortserve.cli import app
from ortserve.errors import OrtserveError
from tests.support import tiny
from tests.support.in_process import fill_cache
from tests.support.pictures import picture, saved
from tests.support.server import COMMAND, environment, ortserve, wait_until

pytestmark = pytest.mark.usefixtures("own_cache")

TEXTS = ["a good, funny film", 'the "dog"\nwas bad; very', "é"]
WAITING_HOOKS = """
    import os, time

    def encode(number):
        while number == 700 and os.path.exists("wait"):
            time.sleep(0.01)
        time.sleep(0.001)
        return [number, 0, 0]
"""


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """Returns the exit status, the summary and the rows."""
    monkeypatch.chdir(tmp_path)

    def run(model, name, content, *flags, out="out.jsonl"):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode())
        with (
            mock.patch("ortserve.cli.predict.prepare_to_run"),
            mock.patch("ortserve.cli.configure_logging"),
            mock.patch("signal.signal"),
        ):
            result = CliRunner().invoke(
                app, ["predict", str(model), name, "--out", out, *flags], catch_exceptions=False
            )
        assert not list(tmp_path.glob("*.unfinished"))
        return result.exit_code, result.stderr, pq.read_table(out) if out.endswith("parquet") else lines(tmp_path / out)

    return run


def lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def like(ranking):
    return [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in ranking]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        (
            "a.csv",
            '\ufeffID;Review\r\n1;a good, funny film\r\n;\r\n2;"the ""dog""\nwas bad; very"\r\n\r\n3;é\r\n',
            ["--column", "review"],
        ),
        ("a.TSV", 'id\tsentence\n1\ta good, funny film\n2\t"the ""dog""\nwas bad; very"\n3\té', []),
        ("a.jsonl", "\n\n".join(json.dumps({"id": str(n), "text": x}) for n, x in enumerate(TEXTS, 1)), []),
    ],
    ids=["csv", "tsv", "jsonl"],
)
def test_each_format_gives_the_pipelines_answers(predict, zoo, name, content, flags):
    expected = transformers.pipeline("text-classification", str(zoo / "bert"), device="cpu")(TEXTS, top_k=2)
    status, summary, rows = predict(zoo / "bert", name, content, "--keep", "id", "--parameter", "top_k=2", *flags)
    assert rows == [{"index": n, "prediction": like(each), "id": str(n + 1)} for n, each in enumerate(expected)]
    assert (status, "Wrote 3 rows" in summary) == (0, True)


def test_parquet_keeps_its_types_and_vectors_are_float32(predict, zoo):
    kept = {"day": [date(2020, 1, 2)] * 4, "price": [Decimal("1.50")] * 4, "id": pa.array([1, None, 3, 4], pa.uint8())}
    pq.write_table(source := pa.table({"text": [None, *TEXTS], **kept}), "a.parquet", row_group_size=3)
    flags = [word for name in kept for word in ("--keep", name)]
    status, _, table = predict(zoo / "embedder", "a.parquet", None, *flags, out="out.parquet")
    assert (status, table.select(list(kept))) == (3, source.select(list(kept)))
    assert table["error"].to_pylist() == ["row 1: 'text' has no value", None, None, None]
    assert table["prediction"].type.value_type == pa.float32()
    expected = SentenceTransformer(str(zoo / "embedder"), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(table["prediction"].to_pylist()[1:], expected, atol=1e-4)
    assert predict(zoo / "embedder", "a.parquet", None, *flags)[2][1]["day"] == "2020-01-02"


def test_a_column_of_mixed_types_becomes_json_in_parquet(predict, zoo, monkeypatch):
    monkeypatch.setattr("ortserve.file_scoring.parquet._GROUP_BYTES", 1)
    content = '{"x": [1], "id": 1, "n": null}\n{"x": [1, 2, 3], "id": "b", "n": 2}\n{"x": [0, 0, 0], "n": 0.5}'
    content = content.replace('"x": [1],', '"x": [1], "big": 9007199254740993,').replace('"n": 2', '"n": 2, "big": 0.5')
    table = predict(
        zoo / "double.onnx", "a.jsonl", content, "--keep", "id", "--keep", "n", "--keep", "big", out="out.parquet"
    )[2]
    assert table.drop_columns("error").to_pydict() == {
        "index": [0, 1, 2],
        "prediction": [None, [2, 4, 6], [0, 0, 0]],
        "id": ["1", '"b"', None],
        "n": [None, 2, 0.5],
        "big": ["9007199254740993", "0.5", None],
    }


def test_bad_rows_get_their_own_error_among_many(predict, zoo):
    bad = {3: "[1, 2]", 4: "[", 1500: '"text"', 2999: "[-1]"}
    status, summary, rows = predict(zoo / "log", "a.txt", "\n".join(bad.get(n, f"[{n + 1}]") for n in range(3000)))
    assert [row["index"] for row in rows] == list(range(3000))
    assert {n: row["error"].split(":")[0] for n, row in enumerate(rows) if "error" in row} == {
        n: f"line {n + 1}" for n in bad
    }
    np.testing.assert_allclose(
        [row["prediction"][0] for row in rows if "error" not in row],
        [np.log(n + 1) for n in range(3000) if n not in bad],
        atol=1e-5,
    )
    assert (status, "failed: 4." in summary, "is in line 4" in summary) == (3, True, True)


def test_columns_become_each_kind_of_input(predict, zoo, server):
    def first(model, name, content, *flags):
        row = predict(zoo / model, name, content, "--overwrite", *flags)[2][0]
        return row.get("prediction") or row["error"]

    assert first("double.onnx", "a.csv", "a,id,b,c\n1,x,.5,1E1", "--keep", "id") == [2, 1, 20]
    assert first("double.onnx", "a.csv", ",0,1,2\n7,1,2,3") == [2, 4, 6]  # as pandas writes it
    with pytest.raises(OrtserveError, match="holds numbers"):
        first("double.onnx", "a.csv", "0,0,1.5e+00\n1,2,3")
    assert "not a number" in first("bert", "a.jsonl", '{"text": 1}')
    assert "with a point" in first("double.onnx", "a.csv", "a;b;c\n1;0,5;2")
    assert first("remainder", "a.csv", "D,X\n4,7") == [3]
    assert first("hooked", "a.jsonl", '{"width": 1, "height": 2, "depth": 3}')["girth"] == 12
    assert first("answerer", "a.csv", "context,question\ndog,a")["answer"] == "dog"
    assert first("bert", "a.csv", "b,a\nbad,good", "--column", "a", "--column", "b") == like(
        server.predict("bert", {"text": "good", "text_pair": "bad"})[0]
    )
    assert "cut to fit the model: 1." in predict(zoo / "bert", "a.txt", "good " * 99, "--overwrite")[1]


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.csv", 'id,text\n1,a\n2,"great\n3,bad\n4,size 5"', "inside quotes: 1. The first starts on line 3"),
        ("a.txt", "id\ttext\n1\tgood", "name it .tsv"),
        ("a.txt", "good\n\nbad", "have no index: 1."),
    ],
)
def test_the_summary_names_what_may_surprise(predict, zoo, name, content, note):
    assert note in predict(zoo / "bert", name, content)[1]


def test_a_folder_of_images_and_a_table_of_their_paths(predict, zoo, server, tmp_path):
    (tmp_path / "photos/more").mkdir(parents=True)
    files = {"a.JPG": saved(picture((50, 40), 0)), "broken.png": b"not one", "more/b.png": saved(picture((40, 60), 1))}
    for name, content in (files | {"notes.txt": b"", "._a.JPG": b""}).items():
        (tmp_path / "photos" / name).write_bytes(content)
    status, summary, rows = predict(zoo / "resnet", "photos", None)
    assert (status, [row["file"] for row in rows], "recordings: 1." in summary) == (3, list(files), True)
    assert "broken.png: not a readable image" in rows[1]["error"]
    expected = like(server.http.post("/predict/resnet", content=files["more/b.png"]).json()["predictions"][0])
    listed = predict(zoo / "resnet", "photos/list.csv", "path\nmore/b.png\ngone.png", "--overwrite")[2]
    assert rows[2]["prediction"] == listed[0]["prediction"] == expected
    assert "no file 'gone.png'" in listed[1]["error"]


@pytest.mark.parametrize(
    ("name", "content", "flags", "cause"),
    [
        ("a.csv", "review,stars\ngood,5", [], r"\['review', 'stars'\]. Choose with --column"),
        ("a.csv", "good\nbad", [], "not clear which column"),
        ("a.csv", "text\ngood", ["--keep", "id"], "no column 'id'"),
        ("a.csv", "text,error\ngood,1", ["--keep", "error"], "its own column"),
        ("a.csv", "text\ngood", ["--parameter", "top=1"], "--parameter top"),
        ("a.csv", "text\n", [], "has no rows"),
        ("a.xlsx", "PK", [], "must be one of"),
        ("out.jsonl", '"good"', ["--overwrite"], "the input itself"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(predict, zoo, tmp_path, name, content, flags, cause):
    with pytest.raises(OrtserveError, match=cause):
        predict(zoo / "bert", name, content, *flags)
    assert [file.name for file in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("out", "stop"), [("out.jsonl", signal.SIGKILL), pytest.param("out.parquet", signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_killed_run_resumes_and_no_other_run_touches_its_output(predict, tmp_path, cache, out, stop):
    model = tiny.write_model(
        tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx\nprovider: cpu", hooks=WAITING_HOOKS
    )
    fill_cache(model, cache=cache)
    (tmp_path / "a.jsonl").write_text("\n".join(map(str, range(2000))))
    (tmp_path / "wait").touch()
    written = tmp_path / (out if out == "out.jsonl" else f"{out}.unfinished/rows.jsonl")
    first = subprocess.Popen(
        [*COMMAND, "predict", model, "a.jsonl", "--out", out], env=environment(cache), stderr=subprocess.PIPE, text=True
    )
    try:
        checkpoint = tmp_path / f"{out}.unfinished/checkpoint.json"
        wait_until(lambda: checkpoint.exists() and json.loads(checkpoint.read_text())["rows"] == 700)
        with pytest.raises(OrtserveError, match="another run is writing"):
            predict(model, "a.jsonl", None, "--overwrite", out=out)
    finally:
        first.send_signal(stop)
        said = first.communicate(timeout=60)[1]
    assert (first.returncode, "to resume" in said) == ((130, True) if stop == signal.SIGINT else (-9, False))
    (tmp_path / "wait").unlink()
    so_far = written.read_bytes()

    with pytest.raises(OrtserveError, match="differs in its input"):
        predict(model, "b.jsonl", "1", out=out)
    for other in (so_far.replace(b"2.0", b"3.0"), so_far + b"a note"):
        written.write_bytes(other)
        with pytest.raises(OrtserveError, match="has changed"):
            predict(model, "a.jsonl", None, out=out)
        assert written.read_bytes() == other

    written.write_bytes(so_far + b'{"index":700,"prediction":[1400.0,0.0,0.0]}\n{"index":701,"predic')
    status, summary, rows = predict(model, "a.jsonl", None, out=out)
    rows = rows if isinstance(rows, list) else rows.to_pylist()
    assert [(row["index"], row["prediction"][0]) for row in rows] == [(n, 2 * n) for n in range(2000)]
    assert (status, "resuming after 700" in summary) == (0, True)
    with pytest.raises(OrtserveError, match="exists already"):
        predict(model, "a.jsonl", None, out=out)


@pytest.mark.slow
@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_ten_times_the_rows_take_the_same_memory(tmp_path, cache, out):
    model = tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx\nprovider: cpu")
    assert ortserve("tune", model, cache=cache).returncode == 0

    def peak_mb(rows):
        (source := tmp_path / "a.csv").write_text("a,b,c,note\n" + "".join(f"{n},1,2,{n:1000}\n" for n in range(rows)))
        measured = "import ortserve.cli as c\ntry: c.main()\nfinally: print(open('/proc/self/status').read())"
        command = [
            COMMAND[0],
            "-c",
            measured,
            "predict",
            model,
            source,
            "--keep",
            "note",
            "--overwrite",
            "--out",
            tmp_path / out,
        ]
        status = subprocess.run(command, env=environment(cache), capture_output=True, text=True, check=True).stdout
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    assert peak_mb(150_000) < peak_mb(15_000) + 25  # the rows alone are 150 MB
