"""Each module here loads a Hugging Face folder for the task of the same name in ortserve.tasks."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from ortserve.builder.sources.original import LoadedModel
from ortserve.builder.sources.pretrained import Checkpoint
from ortserve.config.source import Source
from ortserve.plugins import plugin_module, plugin_names


class TaskLoader(Protocol):
    """What each module defines."""

    # If not, a model that fits keeps being served as `tensor` until the task is named.
    INFERRED: bool | Callable[[Source], bool]

    def fits(self, checkpoint: Checkpoint) -> bool: ...

    def load(self, source: Source, folder: Path) -> LoadedModel:
        """Also writes the files that the task needs, such as a tokenizer, into the bundle's `folder`."""


def loader_of(task: str) -> TaskLoader:
    return cast(TaskLoader, import_module(plugin_module(__name__, task)))


def is_inferred(task: str, source: Source) -> bool:
    inferred = loader_of(task).INFERRED
    return inferred(source) if callable(inferred) else inferred


def tasks_that_fit(checkpoint: Checkpoint) -> list[str]:
    return [task for task in plugin_names(__name__) if loader_of(task).fits(checkpoint)]
