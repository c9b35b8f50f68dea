"""Finds out which files a user's code depends on, and whether it may depend on anything else."""

import ast
import os
import re
import site
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

_NOT_THE_MODELS = (sys.prefix, sys.base_prefix, site.getusersitepackages(), "/proc", "/sys", "/dev", "/etc", "/usr")
# Code that imports only these can reach a file, the network or its environment only by one of the names below.
_FOR_COMPUTING = {
    *("torch", "torchvision", "timm", "transformers", "einops", "numpy"),
    *("__future__", "abc", "collections", "copy", "dataclasses", "enum", "functools", "itertools", "logging", "math"),
    *("numbers", "operator", "re", "typing", "typing_extensions", "warnings"),
}
_READS = re.compile(r"load|(^|_)read|open|file|memmap|hub|pretrained|genfromtxt|^(os|sys)$", re.IGNORECASE)
_RUNS_TEXT = ("eval", "exec", "__import__")


@contextmanager
def files_read(home: Path, in_any_thread: bool = True) -> Iterator[list[Path]]:
    """Collects the user's files that the block imports or opens, so that a change to one makes a new bundle.

    What native code opens is not seen, except by safetensors. `is_self_contained` covers the rest.
    """
    opened: set[str] = set()
    listening = True
    thread = threading.get_ident()

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if not listening or event != "open" or isinstance(arguments[0], int):
            return
        if in_any_thread or threading.get_ident() == thread:
            path, _, flags = arguments
            # A file that the code rewrites after reading it, such as a counter, would make a new bundle at every load.
            note = opened.discard if flags & (os.O_WRONLY | os.O_RDWR) else opened.add
            note(os.path.abspath(os.fsdecode(path)))

    modules_before = set(sys.modules)
    files: list[Path] = []
    sys.addaudithook(listen)
    try:
        with _safetensors_audited():
            yield files
    finally:
        listening = False
    new_modules = [module for name, module in list(sys.modules.items()) if name not in modules_before]
    opened |= {file for module in new_modules if (file := getattr(module, "__dict__", {}).get("__file__"))}
    excluded = [Path(prefix) for prefix in _NOT_THE_MODELS if not home.is_relative_to(prefix)]
    found = {
        path for path in map(Path, opened) if path.suffix != ".pyc" and not any(map(path.is_relative_to, excluded))
    }
    files += sorted(path for path in found if path.is_file())


@contextmanager
def _safetensors_audited() -> Iterator[None]:
    """Makes safetensors report the files that it opens, as Python's own `open` does."""
    import safetensors

    native = safetensors.safe_open

    class AuditedOpen:  # a class, as the original is, since annotations name it
        def __new__(cls, filename: str | os.PathLike[str], *arguments: Any, **keywords: Any) -> Any:
            sys.audit("open", os.fspath(filename), "rb", os.O_RDONLY)
            return native(filename, *arguments, **keywords)

    with ExitStack() as patches:
        for_torch = ["safetensors.torch"] if sys.modules.get("torch") else []  # which hooks alone need not import
        for module in ("safetensors", "safetensors.numpy", *for_torch):
            patches.enter_context(mock.patch(f"{module}.safe_open", AuditedOpen))
        yield


def with_weights_beside(files: Sequence[Path]) -> list[Path]:
    """A library that took `safe_open` before it was replaced reads those unseen."""
    folders = {file.parent for file in files}
    return sorted({*files, *(weights for folder in folders for weights in folder.glob("*.safetensors"))})


def is_self_contained(files: Sequence[Path]) -> bool:
    """Whether code that read these files surely builds the same model for as long as they stay the same.

    Code that reads any data fails this, since it may choose other data next time, such as the newest checkpoint.
    """
    code = [file for file in files if file.suffix.lower() == ".py"]
    own_modules = {name for file in code for name in (file.stem, file.parent.name)}
    return len(code) == len(files) and not any(
        _may_reach_outside(node, _FOR_COMPUTING | own_modules)
        for file in code
        for node in ast.walk(ast.parse(file.read_bytes()))
    )


def _may_reach_outside(node: ast.AST, known_modules: set[str]) -> bool:
    match node:
        case ast.Import(names):
            return any(each.name.partition(".")[0] not in known_modules for each in names)
        case ast.ImportFrom(str(module), _, 0):
            return module.partition(".")[0] not in known_modules
        case ast.Name(name):
            return name in _RUNS_TEXT or bool(_READS.search(name))
        case ast.Attribute(_, name) | ast.alias(name):
            return bool(_READS.search(name))
    return False
