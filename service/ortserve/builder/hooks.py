"""Takes a user's hooks.py into a bundle, and tries it there."""

import ast
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ortserve.builder.end_to_end import prediction_for
from ortserve.builder.originals.base import Case
from ortserve.bundle.manifest import Interface
from ortserve.config.source import HOOKS_FILE
from ortserve.errors import ConversionError, SourceError, first_line
from ortserve.runtime.session import Tensors
from ortserve.tasks import load_task
from ortserve.tasks.common.hooks import import_hooks


def copy_hooks(file: Path, folder: Path) -> None:
    """Before the model is loaded, so that a slip costs no conversion."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes(), file.name)))
    except (SyntaxError, ValueError) as error:
        raise SourceError(f"{file}: {first_line(error)}") from error
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    for name in (each.partition(".")[0] for each in imported):
        if file.with_name(f"{name}.py").exists() or any(file.with_name(name).glob("*.py")):
            raise SourceError(f"{file} imports {name}, which is not part of the bundle; copy what it needs into it")
    import_hooks(shutil.copyfile(file, folder / HOOKS_FILE))


def example_rows(interface: Interface, folder: Path) -> list[Tensors]:
    """The hooks' own example, if they have one, as the model gets it."""
    task = load_task(interface, folder)
    if (example := _example(folder)) is None:
        return []
    try:
        return task.encode(example, task.parameters()).rows
    except Exception as error:
        raise SourceError(f"{HOOKS_FILE}: EXAMPLE is not a valid input: {error}") from error


def try_decoding(interface: Interface, folder: Path, run: Callable[[str, Tensors], Tensors]) -> None:
    """On the hooks' own example, if they have one. `run` gives a graph's outputs for a row."""
    if (example := _example(folder)) is None:
        return
    task = load_task(interface, folder)
    try:
        prediction_for(task, Case(example, {}), run)
    except (SourceError, ConversionError):  # the model's, and not the hook's
        raise
    except Exception as error:
        raise SourceError(f"{HOOKS_FILE}: decode fails on EXAMPLE: {first_line(error)}") from error


def _example(folder: Path) -> Any:
    return getattr(import_hooks(folder / HOOKS_FILE), "EXAMPLE", None)
