"""Each module here loads a Hugging Face folder for the task of the same name in ortserve.tasks."""

from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.originals.pretrained import Checkpoint
from ortserve.config.source import Source
from ortserve.plugins import plugin_module, plugin_names


class TaskLoader(Protocol):
    """What each module defines. It may also list in `OWN_KEYS` the keys of model.yaml that only it reads."""

    def fits(self, checkpoint: Checkpoint) -> bool: ...

    def load(self, source: Source, folder: Path) -> LoadedModel:
        """Also writes the files that the task needs, such as a tokenizer, into the bundle's `folder`."""


def loader_of(task: str) -> TaskLoader:
    return cast(TaskLoader, import_module(plugin_module(__name__, task)))


def inferred_task(checkpoint: Checkpoint) -> str | None:
    return next((task for task in plugin_names(__name__) if loader_of(task).fits(checkpoint)), None)
