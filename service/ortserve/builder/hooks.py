"""Takes a user's hooks or chain into a bundle, with its `files`, and tries it there."""

import ast
import filecmp
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from ortserve.builder.end_to_end import prediction_for
from ortserve.builder.files_read import files_read
from ortserve.builder.originals.base import Case
from ortserve.bundle.identity import file_hash, own_files
from ortserve.bundle.manifest import Interface
from ortserve.config.source import HOOKS_FILE, Source
from ortserve.errors import ConfigError, ConversionError, SourceError, first_line
from ortserve.runtime.session import Tensors
from ortserve.tasks import load_task
from ortserve.tasks.common.hooks import Hooked, import_hooks
from ortserve.tasks.common.own_code import OwnCode

_BUNDLES_OWN = re.compile(
    r"bundle\.json|model\.ya?ml|model\.(decoder\.)?onnx.*|(\w+\.)?(probes|evaluation|usual_texts)\.npz"
)


def copy_own_code(source: Source, folder: Path) -> tuple[str, ...]:
    """Before the model is loaded, so that a slip costs no conversion. Returns the names of its `files`."""
    code = source.path if source.kind == "chain" else source.hooks
    if not code:
        return ()
    name = code.name if source.kind == "chain" else HOOKS_FILE
    files = {place: file for place, file in own_files(source).items() if not file.samefile(code)}
    _require_imports_listed(code, {Path(place).parts[0].removesuffix(".py") for place in files})
    for place, file in files.items():
        if place == name or _BUNDLES_OWN.fullmatch(place) or (folder / place).exists():
            raise _name_is_taken(place)
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / place)
    shutil.copyfile(code, folder / name)
    return tuple(sorted(files))


def require_own_files_kept(source: Source, folder: Path) -> None:
    """The task and the graphs have written theirs since."""
    for place, file in own_files(source).items():
        if not filecmp.cmp(file, folder / place, shallow=False):
            raise _name_is_taken(place)


def try_importing(folder: Path, files: tuple[str, ...]) -> None:
    import_hooks(OwnCode(folder, (HOOKS_FILE, *files), is_lasting=True))


def example_rows(interface: Interface, folder: Path) -> list[Tensors]:
    """The hooks' own example, if they have one, as the model gets it."""
    task = _hooked(interface, folder)
    try:
        return [] if task.own_example is None else task.encode(task.own_example, task.parameters()).rows
    except Exception as error:
        raise SourceError(f"{HOOKS_FILE}: EXAMPLE is not a valid input: {error}") from error


def try_own_code(
    interface: Interface, folder: Path, run: Callable[[str, Tensors], Tensors] | None = None
) -> dict[str, str]:
    """Loads it, and tries any example of its hooks. `run` gives a graph's outputs for a row.

    Returns the value for `Interface.outside_files`. Imported code counts as a library, and is left out.
    """
    with files_read(folder, in_any_thread=False) as read:
        task = load_task(interface, folder, own_folder=folder)
        try:
            if run and isinstance(task, Hooked) and task.own_example is not None:
                prediction_for(task, Case(task.own_example, {}), run)
        except (SourceError, ConversionError):  # the model's, and not the hook's
            raise
        except Exception as error:
            raise SourceError(f"{HOOKS_FILE}: decode fails on EXAMPLE: {first_line(error)}") from error
    workspace = os.path.abspath(folder.parent)
    outside = [file for file in read if file.suffix not in (".py", ".so") and not file.is_relative_to(workspace)]
    return {str(file): sha256 for file in outside if (sha256 := file_hash(file))}


def _hooked(interface: Interface, folder: Path) -> Hooked:
    task = load_task(interface, folder, own_folder=folder)
    assert isinstance(task, Hooked)
    return task


def _require_imports_listed(code: Path, listed: set[str]) -> None:
    try:
        nodes = list(ast.walk(ast.parse(code.read_bytes(), code.name)))
    except (SyntaxError, ValueError) as error:
        raise SourceError(f"{code}: {first_line(error)}") from error
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    for name in sorted({each.partition(".")[0] for each in imported} - listed):
        is_file = code.with_name(f"{name}.py").exists()
        if is_file or any(code.with_name(name).glob("*.py")):
            raise SourceError(
                f"{code} imports {name}, which is not part of the bundle; add `files: [{name}{'.py' * is_file}]` to "
                "model.yaml"
            )


def _name_is_taken(place: str) -> ConfigError:
    return ConfigError(f"files: the bundle has a {place} of its own; rename yours, or move it into a folder")
