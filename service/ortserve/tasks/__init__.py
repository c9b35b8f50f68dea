"""The registry of tasks."""

from pathlib import Path

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import BundleError
from ortserve.tasks.base import Task
from ortserve.tasks.embedding import Embedding
from ortserve.tasks.image_classification import ImageClassification
from ortserve.tasks.tensor import Tensor
from ortserve.tasks.text_classification import TextClassification

_TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "embedding": Embedding,
    "image-classification": ImageClassification,
    "tensor": Tensor,
}


def load_task(interface: Interface, folder: Path, limits: InputLimits | None = None) -> Task:
    if interface.task not in _TASKS:
        raise BundleError(f"this ortserve does not know the task {interface.task!r}; upgrade it")
    return _TASKS[interface.task](interface, folder, limits or InputLimits())
