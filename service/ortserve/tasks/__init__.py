"""Each module here is a task, named after its file, whose class is `TASK`. Its loader is in ortserve.builder.tasks."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.config.source import HOOKS_FILE
from ortserve.errors import BundleError
from ortserve.plugins import plugin_module, plugin_names
from ortserve.tasks.common.base import Task
from ortserve.tasks.common.hooks import Hooked, import_hooks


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
    interface: Interface, folder: Path, limits: InputLimits | None = None, sends_bytes: bool = False
) -> Task[Any]:
    task = task_class(interface.task)(interface, folder, limits or InputLimits())
    task.sends_bytes = sends_bytes
    return Hooked(task, import_hooks(folder / HOOKS_FILE)) if interface.hooks else task
