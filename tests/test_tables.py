"""The reader that `samples` and `ortserve predict` share."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortserve.errors import TableError
from ortserve.tables import Table

CELLS = st.text(st.sampled_from('ab é,;"\n'), max_size=6)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.problem or row.value for row in Table(tmp_path / name).rows()]


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), max_size=5),
    delimiter=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\r\n", "\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, delimiter, line_end, encoding, quoting):
    with (file := tmp_path_factory.getbasetemp() / "a.csv").open("w", encoding=encoding, newline="") as text:
        csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=quoting).writerows([("a", "b"), *rows])
    assert [row.value for row in Table(file).rows()] == [{"a": a, "b": b} for a, b in rows if (a + b).strip()]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\ngood, very\n"a ""b"""\n', [{"text": "good, very"}, {"text": 'a "b"'}]),
        ("a.csv", '"a, b, c";d\n1;2', [{"a, b, c": "1", "d": "2"}]),
        ("a.csv", "a,a\n1,2\n3", [{"a": "1", "a (2)": "2"}, {"a": "3", "a (2)": ""}]),
        ("a.csv", "a\r1\r\r2", [{"a": "1"}, {"a": "2"}]),
        ("a.csv", "a\n" + "x" * 200_000, [{"a": "x" * 200_000}]),
        ("a.tsv", 'a\tb\n"so" good\t1\n', [{"a": '"so" good', "b": "1"}]),
        ("a.tsv", 'a\tb\n"open\t1\nshut"\t2\n', [{"a": '"open', "b": "1"}, {"a": 'shut"', "b": "2"}]),
        ("a.tsv", 'a\tb\n1\t"x\ty\nz"\n', [{"a": "1", "b": "x\ty\nz"}]),
        ("a.tsv", "a\tb, c, d\n1\t2, 3, 4", [{"a": "1", "b, c, d": "2, 3, 4"}]),
        ("a.csv", "a;b, c, d\n1;2", [{"a": "1", "b, c, d": "2"}]),
        ("a.csv", '"a\nb",c\n1,2', [{"a\nb": "1", "c": "2"}]),
        ("a.csv", "sep=;\r\na;b\r\n1;2", [{"a": "1", "b": "2"}]),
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
        ("a.parquet", "a,b", "not readable Parquet"),
    ],
)
def test_a_file_whose_rows_are_unclear_is_refused(tmp_path, name, content, cause):
    with pytest.raises(TableError, match=cause):
        read(tmp_path, name, content)
