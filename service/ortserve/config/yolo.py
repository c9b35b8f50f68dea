"""Recognises a YOLO detector by the metadata that its export has. That decides its task, and so its version id."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

_TAIL_BYTES = 2**20  # the metadata follows the weights
_STRIDE_ENTRY = b"\x0a\x06stride\x12"


def is_yolo_file(file: Path) -> bool:
    with suppress(OSError):
        status = file.stat()
        return _is_yolo_file(file, status.st_size, status.st_mtime_ns)
    return False


def is_yolo(metadata: Mapping[str, str]) -> bool:
    """YOLOv5 names no task. The same exporter writes RT-DETR, which prepares images differently."""
    is_detector = metadata.get("task", "detect") == "detect" and "detr" not in metadata.get("description", "").lower()
    return is_detector and "stride" in metadata and bool(class_names(metadata))


def class_names(metadata: Mapping[str, str]) -> list[str]:
    names = literal(metadata.get("names"))
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number), number) for number in range(len(names))]
    return list(map(str, names)) if isinstance(names, list) else []


def literal(text: str | None) -> Any:
    """Parses a value of the metadata, which is a Python literal. None if it is missing or invalid."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text or "")
    return None


@lru_cache(4096)
def _is_yolo_file(file: Path, size: int, changed: int) -> bool:
    with file.open("rb") as stream:
        stream.seek(max(size - _TAIL_BYTES, 0))
        if _STRIDE_ENTRY not in stream.read():
            return False
    import onnx  # imported late, since it would slow every other model's warm start

    with suppress(Exception):  # the build reports what is wrong with a broken file
        model = onnx.load(file, format="protobuf", load_external_data=False)
        return len(model.graph.output) == 1 and is_yolo({each.key: each.value for each in model.metadata_props})
    return False
