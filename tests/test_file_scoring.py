"""`ortserve predict`, in process except where a kill or the memory is the point."""

import json
import os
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

from ortserve.errors import OrtserveError
from ortserve.file_scoring.output import Output
from ortserve.pipeline.pipeline import Pipeline
from tests.support import tiny
from tests.support.in_process import fill_cache
from tests.support.pictures import picture, saved
from tests.support.scoring import like, score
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
    """Writes the input, unless its content is None, and scores it."""
    monkeypatch.chdir(tmp_path)

    def run(model, name, content, *flags, out="out.jsonl"):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode())
        return score(model, name, *flags, out=out)

    return run


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        (
            "a.csv",
            '\ufeffID;Review\r\n1;a good, funny film\r\n;\r\n2;"the ""dog""\nwas bad; very"\r\n\r\n3;é\r\n',
            ["--column", "review"],
        ),
        ("a.TSV", 'id\tsentence\n1\ta good, funny film\n2\t"the ""dog""\nwas bad; very"\n3\té', ["--quoting", "csv"]),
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


@pytest.mark.slow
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
        ("a.csv", 'id,text\n1,a\n2,"great\nWell, bad"', "inside quotes: 1. The first starts on line 3"),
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
        ("a.csv", "review,stars\ngood,5", [], r"\['review', 'stars'\] .* Choose with --column"),
        ("a.csv", "good\nbad", [], "not clear which column"),
        ("a.csv", "text\ngood", ["--keep", "id"], "no column 'id'"),
        ("a.csv", "text,error\ngood,1", ["--keep", "error"], "its own column"),
        ("a.csv", "text\ngood", ["--parameter", "top=1"], "--parameter top"),
        ("a.csv", "text\n", [], "has no rows"),
        ("a.csv", "Reviews,\nid,text\n1,good", [], "no title above it"),
        ("a.csv", "text,text\ngood,bad", [], "two columns named 'text'"),
        ("a.tsv", 'text\n"good"', [], "add --quoting csv"),
        ("a.txt", "good", ["--quoting", "none"], "only for a .csv or .tsv"),
        ("a.xlsx", "PK", [], "must be one of"),
        ("out.jsonl", '"good"', ["--overwrite"], "the input itself"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(predict, zoo, tmp_path, name, content, flags, cause):
    with pytest.raises(OrtserveError, match=cause):
        predict(zoo / "bert", name, content, *flags)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_a_text_that_is_cut_at_its_comma_is_an_error(predict, zoo):
    status, _, rows = predict(zoo / "bert", "a.csv", "id,text,note\n1,good,\n2,not bad, but boring,\n")
    assert (status, "error" in rows[0]) == (3, False)
    assert "line 3: it has 4 fields" in rows[1]["error"]


@pytest.mark.parametrize("name", ["id", "ID", "user_id", "PassengerId", "Row", "index", "label"])
def test_an_id_or_a_label_does_not_make_up_the_count_of_features(predict, zoo, name):
    with pytest.raises(OrtserveError, match=f"only with '{name}'"):
        predict(zoo / "double.onnx", "a.csv", f"{name},a,b\n1,2,3")


def test_an_id_is_a_feature_when_it_is_named_as_one(predict, zoo):
    rows = predict(zoo / "double.onnx", "a.csv", "id,a,b\n1,2,3", "--column", "id", "--column", "a", "--column", "b")[2]
    assert rows[0]["prediction"] == [2, 4, 6]


def test_the_summary_lists_the_features_that_were_chosen(predict, zoo):
    assert "['width', 'humid', 'id_2']" in predict(zoo / "double.onnx", "a.csv", "width,humid,id_2\n1,2,3")[1]


@pytest.mark.parametrize(
    ("model", "name", "content", "expected"),
    [
        ("double.onnx", "a.csv", "a,b,c\n1,,NA", [1, None, None]),
        ("double.onnx", "a.csv", 'x\n"[1, NaN, null]"', [1, np.nan, None]),
        ("double.onnx", "a.jsonl", '{"a": 1, "b": null, "c": NaN}', [1, None, np.nan]),
        ("double.onnx", "a.parquet", None, [1, None, np.nan]),
        ("remainder", "a.csv", "d,x\n4,", {"d": [4], "x": [None]}),
    ],
)
def test_a_missing_number_is_left_to_the_task(predict, zoo, model, name, content, expected):
    pq.write_table(pa.table({"a": [1], "b": pa.array([None], pa.float32()), "c": [np.nan]}), "a.parquet")
    given = []

    def note(pipeline, call, memory):
        given.extend(call.inputs)
        return real_predict(pipeline, call, memory)

    real_predict = Pipeline.predict
    with mock.patch.object(Pipeline, "predict", note):
        predict(zoo / model, name, content)
    np.testing.assert_equal(given, [expected])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.csv", "a,b,c\n1,2,3\n1,2", "fewer fields"), ("a.jsonl", '{"a": 1, "b": 2, "c": 3}\n{"a": 1}', "no key 'b'")],
)
def test_a_row_that_is_cut_short_has_no_missing_values(predict, zoo, name, content, cause):
    assert cause in predict(zoo / "double.onnx", name, content)[2][1]["error"]


def test_a_point_that_may_mark_thousands_is_not_guessed(predict, zoo):
    assert "may mark thousands" in predict(zoo / "double.onnx", "a.csv", "a;b;c\n1.250;1;1")[2][0]["error"]


def test_one_plain_decimal_shows_what_a_point_means(predict, zoo):
    assert predict(zoo / "double.onnx", "a.csv", "a;b;c\n1.250;1;1\n1;0.5;1")[2][0]["prediction"] == [2.5, 2, 2]


def times():
    """For each column: a value as Arrow counts it, its type, and its JSON."""
    stamp, text = pa.timestamp("ns"), "1970-01-01T00:00:01.000000001"
    return {
        "stamp": (10**9 + 1, stamp, text),
        "round": (10**9, stamp, "1970-01-01T00:00:01"),
        "zoned": (-1, pa.timestamp("ns", "Asia/Tokyo"), "1970-01-01T08:59:59.999999999+09:00"),
        "time": (10**9 + 1, pa.time64("ns"), "00:00:01.000000001"),
        "duration": (10**9 + 1, pa.duration("ns"), "0:00:01.000000001"),
        "list": ([10**9 + 1, None], pa.list_(stamp), [text, None]),
        "pair": ([10**9 + 1] * 2, pa.large_list(stamp), [text] * 2),
        "struct": ({"at": 10**9 + 1, "n": 1}, pa.struct({"at": stamp, "n": pa.int8()}), {"at": text, "n": 1}),
        "map": ([("at", 10**9 + 1)], pa.map_(pa.string(), stamp), [["at", text]]),
        "far": (3_000_000, pa.date32(), "10183-09-21"),
    }


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_kept_times_have_every_digit(predict, zoo, monkeypatch, out):
    monkeypatch.setattr("ortserve.file_scoring.parquet._GROUP_BYTES", 10_000)  # unlike the input's batches
    kept = {name: pa.array([value, None] * 50, kind) for name, (value, kind, _) in times().items()}
    pq.write_table(pa.table({"x": [[1, 2, 3]] * 100, "n": range(100), **kept}), "a.parquet")
    flags = [word for name in ("n", *kept) for word in ("--keep", name)]
    status, _, rows = predict(zoo / "double.onnx", "a.parquet", None, *flags, out=out)
    assert status == 0
    if out == "out.parquet":
        assert rows.select(["n", *kept]).equals(pq.read_table("a.parquet").drop_columns("x"))
    else:
        assert {name: rows[0][name] for name in kept} == {name: text for name, (_, _, text) in times().items()}


def after_the_first_rows(change):
    """Calls `change` once, when the run has written some rows."""
    append = Output.append
    changes = [change]

    def append_and_change(*arguments):
        append(*arguments)
        if changes:
            changes.pop()()

    return mock.patch.object(Output, "append", append_and_change)


def write_numbers(file, number):
    if file.suffix == ".parquet":
        pq.write_table(pa.table({"x": [[number] * 3] * 3000}), file, row_group_size=100)
    else:
        file.write_text(f"[{number}, {number}, {number}]\n" * 3000)


@pytest.mark.parametrize(
    ("name", "how"),
    [("a.txt", "edited"), ("a.txt", "replaced"), ("a.txt", "appended"), ("a.txt", "removed"), ("a.parquet", "edited")],
)
def test_a_table_that_changes_stops_the_run_which_resumes_once_it_is_put_back(predict, zoo, tmp_path, name, how):
    def change():
        before = file.stat()
        if how == "edited":
            write_numbers(file, 2)
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        elif how == "replaced":
            write_numbers(tmp_path / "new.txt", 2)
            (tmp_path / "new.txt").replace(file)
        elif how == "appended":
            with file.open("a") as text:
                text.write("[2, 2, 2]\n")
        else:
            file.unlink()

    write_numbers(file := tmp_path / name, 1)
    with after_the_first_rows(change), pytest.raises(OrtserveError, match=f"{name} changed during the run"):
        predict(zoo / "double.onnx", name, None)
    write_numbers(file, 1)
    status, summary, rows = predict(zoo / "double.onnx", name, None)
    assert (status, "resuming" in summary, [row["prediction"] for row in rows]) == (0, True, [[2, 2, 2]] * 3000)


@pytest.fixture
def photos(tmp_path):
    """Links to files that lie elsewhere, as in a hub's cache, and a table of them."""
    (tmp_path / "photos").mkdir()
    for name in "abc":
        (tmp_path / f"{name}.png").write_bytes(saved(picture((20, 20), 0)))
        (tmp_path / f"photos/{name}.png").symlink_to(tmp_path / f"{name}.png")
    (tmp_path / "list.csv").write_text("path\na.png\nb.png\nc.png")


@pytest.mark.parametrize(
    ("name", "changed"), [("photos", "a.png"), ("photos", "c.png"), ("photos", "photos/d.png"), ("list.csv", "c.png")]
)
def test_an_image_that_changes_stops_the_run_and_its_resuming(predict, zoo, tmp_path, photos, name, changed):
    with (
        after_the_first_rows(lambda: (tmp_path / changed).write_bytes(saved(picture((30, 30), 1)))),
        pytest.raises(OrtserveError, match="changed during the run"),
    ):
        predict(zoo / "resnet", name, None)
    with pytest.raises(OrtserveError, match=r"differs in its .*images or recordings"):
        predict(zoo / "resnet", name, None)


@pytest.mark.parametrize(
    ("out", "stop"), [("out.jsonl", signal.SIGKILL), pytest.param("out.parquet", signal.SIGINT, marks=pytest.mark.slow)]
)
@pytest.mark.slow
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
