"""Finds out which files a user's code depends on."""

import os
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_NOT_THE_MODELS = (sys.prefix, sys.base_prefix, site.getusersitepackages(), "/proc", "/sys", "/dev", "/etc", "/usr")


@contextmanager
def files_read(home: Path) -> Iterator[list[Path]]:
    """Collects the user's files that the block imports or opens, so that a change to one makes a new bundle."""
    opened: set[str] = set()
    listening = True

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if listening and event == "open" and not isinstance(arguments[0], int):
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_RDWR):
                opened.add(os.path.abspath(os.fsdecode(path)))

    modules_before = set(sys.modules)
    files: list[Path] = []
    sys.addaudithook(listen)
    try:
        yield files
    finally:
        listening = False
    new_modules = [module for name, module in list(sys.modules.items()) if name not in modules_before]
    opened |= {file for module in new_modules if (file := getattr(module, "__dict__", {}).get("__file__"))}
    excluded = [Path(prefix) for prefix in _NOT_THE_MODELS if not home.is_relative_to(prefix)]
    found = {
        path for path in map(Path, opened) if path.suffix != ".pyc" and not any(map(path.is_relative_to, excluded))
    }
    # safetensors opens its files outside Python, where the hook does not see it.
    found |= {weights for parent in {path.parent for path in found} for weights in parent.glob("*.safetensors")}
    files += sorted(path for path in found if path.is_file())
