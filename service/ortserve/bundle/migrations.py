"""Reads the manifest of an older bundle as the current format. The bundle's files are never changed."""

from collections.abc import Callable
from typing import Any

from ortserve.bundle.manifest import MAIN_GRAPH

Written = dict[str, Any]


def upgraded(written: Written) -> Written:
    while written["format"] in _MIGRATIONS:
        written = _MIGRATIONS[written["format"]](written)
    return written


def _from_format_1(old: Written) -> Written:
    """It had one graph. The inputs of a text task were all sequences, which were padded along their only axis."""
    is_raw = old["task"] == "tensor"
    pad_values = old.get("pad_values") or {}
    names = [spec["name"] for spec in old["inputs"]]
    is_text = not is_raw and "input_ids" in names
    graph = {key: old[key] for key in ("reference", "guards", "fixed_batch", "summarises_the_batch") if key in old} | {
        "inputs": [
            spec | ({"length_axis": 0, "pad_value": pad_values.get(spec["name"])} if is_text else {})
            for spec in old["inputs"]
        ],
        "outputs": [
            spec | ({"length_axis": 0} if is_text and spec["shape"][:1] == [-1] else {}) for spec in old["outputs"]
        ],
        "raw_inputs": is_raw,
        "max_length": old.get("settings", {}).get("max_length"),
        "mask": "attention_mask" if is_text and "attention_mask" in names else None,
    }
    settings = old.get("settings", {})
    if "prompt" in settings:  # only the default prompt was kept, as a string
        settings = settings | {"prompt": {"text": settings["prompt"]}}
    return old | {"format": 2, "graphs": {MAIN_GRAPH: graph}, "settings": settings}


_MIGRATIONS: dict[int, Callable[[Written], Written]] = {1: _from_format_1}
