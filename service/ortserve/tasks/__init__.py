"""Each module here is a task, named after its file, whose class is `TASK`. Its loader is in ortserve.builder.tasks."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ortserve.bundle.identity import file_hash
from ortserve.bundle.manifest import Interface
from ortserve.config.fields import CHAIN_TASK
from ortserve.config.server import InputLimits
from ortserve.config.source import HOOKS_FILE
from ortserve.errors import BundleError, BundleGoneError
from ortserve.plugins import plugin_module, plugin_names
from ortserve.tasks.chain import Chain
from ortserve.tasks.common.base import Task
from ortserve.tasks.common.hooks import Hooked
from ortserve.tasks.common.own_code import OwnCode


def task_class(name: str) -> type[Task[Any]]:
    if name not in plugin_names(__name__):
        raise BundleError(f"this ortserve does not know the task {name!r}; upgrade it")
    found: type[Task[Any]] = import_module(plugin_module(__name__, name)).TASK
    return found


@cache
def all_parameters() -> dict[str, Any]:
    """The JSON schema of each parameter that some task has."""
    schemas = [task_class(name).parameters.model_json_schema() for name in plugin_names(__name__)]
    return {name: field for schema in schemas for name, field in schema["properties"].items()}


def load_task(
    interface: Interface,
    folder: Path,
    limits: InputLimits | None = None,
    sends_bytes: bool = False,
    own_folder: Path | None = None,
) -> Task[Any]:
    """`own_folder` is the folder of another process's `Task.own_code`, which must outlive this task."""
    _require_same_outside_files(interface)
    if interface.task == CHAIN_TASK:
        return Chain(interface, limits or InputLimits(), _own_code(interface.own_files, folder, own_folder))
    task = task_class(interface.task)(interface, folder, limits or InputLimits())
    task.sends_bytes = sends_bytes
    return Hooked(task, _own_code((HOOKS_FILE, *interface.own_files), folder, own_folder)) if interface.hooks else task


def _own_code(files: Sequence[str], folder: Path, own_folder: Path | None) -> OwnCode:
    return OwnCode(own_folder or folder, files, is_lasting=bool(own_folder))


def _require_same_outside_files(interface: Interface) -> None:
    """Otherwise the same version id would give other answers."""
    for path, sha256 in interface.outside_files.items():
        if file_hash(Path(path)) != sha256:
            raise BundleGoneError(
                f"its own code reads {path}, which has changed or gone since this version was built; build it again, "
                "with that file beside the code and listed under `files`"
            )
