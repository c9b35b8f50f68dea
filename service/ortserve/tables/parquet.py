"""Parquet's rows as Python values, which are the same with and without pandas."""

from collections.abc import Collection, Iterator
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ortserve.errors import TableError, first_line
from ortserve.tables.rows import Row

_ROWS_AT_ONCE = 64  # each may hold a photo
_SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"


class _Timestamp(datetime):
    """Python's times stop at microseconds. This class and the next two add the nanoseconds to their `str`."""

    nanosecond = 0

    def __str__(self) -> str:
        return _with_nanoseconds(self.isoformat(timespec="microseconds"), self.nanosecond)


class _Time(time):
    nanosecond = 0

    def __str__(self) -> str:
        return _with_nanoseconds(self.isoformat(timespec="microseconds"), self.nanosecond)


class _Duration(timedelta):
    nanosecond = 0

    def __str__(self) -> str:
        return _with_nanoseconds(super().__str__() + ("" if self.microseconds else ".000000"), self.nanosecond)


def open_parquet(file: Path) -> Any:
    try:
        # Spark stores microseconds. Read as nanoseconds, its usual "9999-12-31" would wrap around to 1816.
        unit = "us" if _SPARK_KEY in (pq.read_metadata(file).metadata or {}) else "ns"
        # Without a buffer size, the reader would hold a whole row group.
        return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit=unit)
    except (pa.ArrowException, OSError) as error:
        raise TableError(f"{file} is not readable Parquet: {first_line(error)}") from error


def parquet_batches(file: Path, columns: Collection[str] | None) -> Iterator[Any]:
    with open_parquet(file) as parquet:
        yield from parquet.iter_batches(_ROWS_AT_ONCE, columns=columns and list(columns), use_threads=False)


def parquet_rows(file: Path, columns: Collection[str] | None) -> Iterator[Row]:
    number = 0
    try:
        for batch in parquet_batches(file, columns):
            size = batch.nbytes // max(len(batch), 1)
            cells = dict(zip(batch.schema.names, map(_values, batch.columns), strict=True))
            for index in range(len(batch)):
                number += 1
                yield Row(number, {name: values[index] for name, values in cells.items()}, size)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise TableError(f"{file} cannot be read after row {number}: {first_line(error)}") from error


def _values(array: Any) -> list[Any]:
    return list(map(_value, array)) if _holds_times(array.type) else list(array.to_pylist())


def _holds_times(kind: Any) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _holds_times(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _holds_times(kind.value_type)
    return pa.types.is_temporal(kind) or any(_holds_times(kind.field(n).type) for n in range(kind.num_fields))


def _value(scalar: Any) -> Any:
    if not (scalar.is_valid and _holds_times(scalar.type)):
        return scalar.as_py()
    if isinstance(scalar, pa.ExtensionScalar | pa.DictionaryScalar):
        return _value(scalar.value)
    if isinstance(scalar, pa.MapScalar):
        return [(_value(entry[0]), _value(entry[1])) for entry in scalar.values]
    if isinstance(scalar, pa.ListScalar):
        return _values(scalar.values)
    if isinstance(scalar, pa.StructScalar):
        return {name: _value(field) for name, field in scalar.items()}
    if getattr(scalar.type, "unit", None) == "ns":
        return _exact_time(scalar.value, scalar.type)
    try:
        return scalar.as_py()
    except OverflowError:  # Python's years are 1 to 9999
        return scalar.cast(pa.string()).as_py()


def _exact_time(count: int, kind: Any) -> Any:
    """Arrow would ask for pandas, or drop the nanoseconds."""
    microseconds, nanosecond = divmod(count, 1000)
    exact: _Timestamp | _Time | _Duration
    if pa.types.is_timestamp(kind):
        value = pa.scalar(microseconds, pa.timestamp("us", kind.tz)).as_py()
        exact = _Timestamp.combine(value.date(), value.timetz())
    elif pa.types.is_time(kind):
        value = pa.scalar(microseconds, pa.time64("us")).as_py()
        exact = _Time(value.hour, value.minute, value.second, value.microsecond)
    else:
        value = timedelta(microseconds=microseconds)
        exact = _Duration(microseconds=microseconds)
    exact.nanosecond = nanosecond
    return exact if nanosecond else value


def _with_nanoseconds(text: str, nanosecond: int) -> str:
    end = text.index(".") + len(".000000")
    return f"{text[:end]}{nanosecond:03}{text[end:]}"
