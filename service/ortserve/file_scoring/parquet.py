"""Converts the finished rows to Parquet. A column's type is known only once every row has been seen."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ortserve.file_scoring.sources import Source
from ortserve.tables.parquet import open_parquet, parquet_batches

_GROUP_BYTES = 2**22  # of JSON, in one row group
_NO_COMMON_TYPE = (pa.ArrowException, OverflowError)


def to_parquet(lines: Path, out: Path, source: Source, kept: Mapping[str, str], is_float32: bool) -> None:
    """Kept columns of a Parquet input keep their type. A column whose values share no type holds JSON text."""
    copied = _stored_types(source, kept)
    found = _common_types(lines, [name for name in ("prediction", *kept) if name not in copied])
    if is_float32 and found["prediction"]:
        found["prediction"] = _as_float32(found["prediction"])
    types = {"index": pa.int64(), "error": pa.string(), **found, **copied}
    schema = pa.schema([(name, types[name] or pa.string()) for name in ("index", "prediction", "error", *kept)])
    batches = parquet_batches(source.path, set(kept.values()))
    unwritten = None  # rows of the input that are read already
    with pq.ParquetWriter(out, schema) as writer:
        for rows in _groups(lines):
            columns = {name: [row.get(name) for row in rows] for name in schema.names}
            columns |= {name: list(map(_json_text, columns[name])) for name in found if found[name] is None}
            if copied:  # copied as Arrow arrays, since Python values cannot represent every Arrow value
                unwritten = _extended(unwritten, batches, len(rows))
                columns |= {name: unwritten[kept[name]][: len(rows)] for name in copied}
                unwritten = unwritten.slice(len(rows))
            writer.write_table(pa.table(columns, schema))


def _stored_types(source: Source, kept: Mapping[str, str]) -> dict[str, Any]:
    """The Arrow type of each kept column. Empty unless the input is Parquet."""
    if not (source.table and source.table.format == "parquet"):
        return {}
    with open_parquet(source.path) as parquet:
        return {name: parquet.schema_arrow.field(column).type for name, column in kept.items()}


def _extended(table: Any, batches: Iterator[Any], count: int) -> Any:
    """`table`, extended from `batches` to at least `count` rows."""
    parts = [] if table is None else [table]
    missing = count - sum(map(len, parts))
    while missing > 0:
        parts.append(pa.table(next(batches)))
        missing -= len(parts[-1])
    return pa.concat_tables(parts)


def _groups(lines: Path) -> Iterator[list[dict[str, Any]]]:
    with lines.open("rb") as file:
        for group in iter(partial(file.readlines, _GROUP_BYTES), []):
            yield list(map(json.loads, group))


def _common_types(lines: Path, names: list[str]) -> dict[str, Any]:
    """For each column, the Arrow type that holds all its values, or None if there is no such type."""
    types = dict.fromkeys(names, pa.null())
    widened = set[str]()
    for rows in _groups(lines):
        for name, kind in types.items():
            try:
                if kind is not None:
                    both = [kind, pa.array([row.get(name) for row in rows]).type]
                    unified = pa.unify_schemas([pa.schema([(name, x)]) for x in both], promote_options="permissive")
                    pq.ParquetWriter(pa.MockOutputStream(), unified).close()  # Parquet has no type for `{}`
                    types[name] = unified.types[0]
                    widened |= {name} if pa.null() not in both and both[0] != both[1] else set()
            except _NO_COMMON_TYPE:
                types[name] = None
    for rows in _groups(lines) if widened else ():  # a float cannot hold every integer
        for name in widened:
            try:
                pa.array([row.get(name) for row in rows], types[name])
            except _NO_COMMON_TYPE:
                types[name] = None
    return types


def _as_float32(kind: Any) -> Any:
    if pa.types.is_list(kind):
        return pa.list_(_as_float32(kind.value_type))
    return pa.float32() if kind == pa.float64() else kind


def _json_text(value: Any) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)
