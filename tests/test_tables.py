"""The reader that `samples` and `ortserve predict` share."""

import csv
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ortserve.errors import TableError
from ortserve.tables import Quoting, Table

CELLS = st.text(st.sampled_from('ab é,;"\n\r'), max_size=6)


def read(tmp_path, name, content, quoting=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.problem or row.value for row in Table(tmp_path / name, quoting=quoting).rows()]


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), max_size=5),
    delimiter=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\r\n", "\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, delimiter, line_end, encoding, quoting):
    # Such cells are ambiguous where only some are quoted, and have tests of their own.
    cells = [cell for row in rows for cell in row]
    if quoting == csv.QUOTE_MINIMAL:
        assume(not any(cell.endswith("\r") and line_end == "\n" for cell in cells))
        assume(not any("\n" in cell and delimiter in cell and '"' not in cell for cell in cells))
    with (file := tmp_path_factory.getbasetemp() / "a.csv").open("w", encoding=encoding, newline="") as text:
        csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=quoting).writerows([("a", "b"), *rows])
    expected = [{"a": a, "b": b} for a, b in rows if (a + b).strip() and (a, b) != ("a", "b")]
    assert [row.value for row in Table(file).rows()] == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\ngood, very\n"a ""b"""\n', [{"text": "good, very"}, {"text": 'a "b"'}]),
        ("a.csv", '"a, b, c";d\n1;2', [{"a, b, c": "1", "d": "2"}]),
        ("a.csv", "a,a\n1,2\n3", [{"a": "1", "a (2)": "2"}, {"a": "3", "a (2)": ""}]),
        ("a.csv", "a\r1\r\r2", [{"a": "1"}, {"a": "2"}]),
        ("a.csv", "a\n" + "x" * 200_000, [{"a": "x" * 200_000}]),
        ("a.tsv", 'a\tb\nsize 5"\tso "good"', [{"a": 'size 5"', "b": 'so "good"'}]),
        ("a.csv", 'a\tb\n"great"\t1\nbad\t0', [{"a": "great", "b": "1"}, {"a": "bad", "b": "0"}]),
        ("a.tsv", "a\tb, c, d\n1\t2, 3, 4", [{"a": "1", "b, c, d": "2, 3, 4"}]),
        ("a.csv", "a;b, c, d\n1;2", [{"a": "1", "b, c, d": "2"}]),
        ("a.csv", '"a\nb",c\n1,2', [{"a\nb": "1", "c": "2"}]),
        ("a.csv", "sep=;\r\na;b\r\n1;2", [{"a": "1", "b": "2"}]),
        ("a.txt", "one\rline\r\ntwo\r\r\n", ["one\rline", "two"]),
        ("a.txt", "old\rMac\r", ["old", "Mac"]),
        ("a.jsonl", "1\r2\r\n3", [1, 2, 3]),
        ("a.csv", 'a,b\r\n1,"x\r\ny\rz"\r\n', [{"a": "1", "b": "x\r\ny\rz"}]),
        ("a.csv", "a,b\n1,x\ry\n", [{"a": "1", "b": "x\ry"}]),
        ("a.csv", 'a,b\r1,"x\ny"\r2,z', [{"a": "1", "b": "x\ny"}, {"a": "2", "b": "z"}]),
        ("a.csv", "a,b\n1,x,\n2,,\n", [{"a": "1", "b": "x"}, {"a": "2", "b": ""}]),
        ("a.csv", "a,b\n1,x\n\ufeffa,b\n2,y", [{"a": "1", "b": "x"}, {"a": "2", "b": "y"}]),
        ("a.csv", 'a, b\n1, x\n2, "y, z"', [{"a": "1", "b": "x"}, {"a": "2", "b": "y, z"}]),
        ("a.csv", "0,1\n0,1", [{"0": "0", "1": "1"}]),
        ("a.csv", 'a,b\nx,"Hello\nWell, fine"', [{"a": "x", "b": "Hello\nWell, fine"}]),
        ("a.csv", '"a","b"\n1,"great\n2,size 5"', [{"a": "1", "b": "great\n2,size 5"}]),
        ("a.csv", 'a,b\n1,"""great"\n2,"size 5"""', [{"a": "1", "b": '"great'}, {"a": "2", "b": 'size 5"'}]),
        ("a.txt", "one\u2028line\n \n", ["one\u2028line"]),
        ("a.jsonl", '"cut \\ud83d"\n[1]', ["cut \ufffd", [1]]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_odd_files(tmp_path, name, content, expected):
    assert read(tmp_path, name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "a,b\n1,2,3\nlast,4", "has 3 fields"),
        ("a.csv", "a,b\n1,000,\nlast,4", "has 3 fields"),
        ("a.csv", "a,b\nnot bad, but boring,\nlast,4,", "has 3 fields"),
        ("a.csv", 'a,b\n"so" good,1\nlast,4', "written twice"),
        ("a.csv", "a,b\ncafé,1\nlast,4".encode("cp1252"), "CSV UTF-8"),
        ("a.txt", b"caf\xe9\nlast", "not UTF-8"),
        ("a.jsonl", '{"a": \n"last"', "not JSON"),
        ("a.jsonl", "[" * 100_000 + '\n"last"', "not JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_spoils_only_itself(tmp_path, name, content, cause):
    bad, last = read(tmp_path, name, content)
    assert cause in bad
    assert last in ("last", {"a": "last", "b": "4"})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'a,b\n1,2\n"open,1\nx,2\n', "line 3 .* opens a quotation"),
        ("a.tsv", "a\tb\n1\t2".encode("utf-16"), "CSV UTF-8"),
        ("a.csv", 'a,b\n1,"great\n2,bad, very\n3,size 5"', "line 2 .* ends on line 4, but each"),
        ("a.csv", 'a;b\r\n"great;x\r\nsize 5";y', "line 2 .* ends on line 3, but each"),
        ("a.parquet", "a,b", "not readable Parquet"),
    ],
)
def test_a_file_whose_rows_are_unclear_is_refused(tmp_path, name, content, cause):
    with pytest.raises(TableError, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize("rows", ['"great"\t1', '1\t"so" good', '"open\t1\nshut"\t2', '""\t""', '1\t"x\ty\nz"'])
def test_a_tsv_cell_that_starts_with_a_quotation_mark_is_refused(tmp_path, rows):
    with pytest.raises(TableError, match=r"line 3 .* --quoting"):
        read(tmp_path, "a.tsv", f"a\tb\nbad\t0\n{rows}")


def test_a_quoted_tsv_header_is_refused_after_a_byte_order_mark(tmp_path):
    with pytest.raises(TableError, match=r"line 1 .* --quoting"):
        read(tmp_path, "a.tsv", '\ufeff"a"\tb\n1\t2')


@pytest.mark.parametrize(
    ("quoting", "rows", "expected"),
    [
        (Quoting.NONE, '"great"\t"so" good', [{"a": '"great"', "b": '"so" good'}]),
        (Quoting.NONE, '"open\t1\nshut"\t2', [{"a": '"open', "b": "1"}, {"a": 'shut"', "b": "2"}]),
        (Quoting.CSV, '"great"\t"""so"" good"', [{"a": "great", "b": '"so" good'}]),
        (Quoting.CSV, '1\t"x\ty\nz"', [{"a": "1", "b": "x\ty\nz"}]),
    ],
)
def test_tsv_is_read_with_the_quoting_that_is_given(tmp_path, quoting, rows, expected):
    assert read(tmp_path, "a.tsv", f"a\tb\n{rows}", quoting) == expected


def test_a_far_date_from_spark_does_not_wrap_around(tmp_path):
    table = pa.table({"until": [datetime(9999, 12, 31)]})
    with pq.ParquetWriter(
        tmp_path / "a.parquet", table.schema, use_deprecated_int96_timestamps=True, store_schema=False
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.sql.parquet.row.metadata": "{}"})
    assert [row.value for row in Table(tmp_path / "a.parquet").rows()] == table.to_pylist()
