"""The registry of tasks."""

from pathlib import Path

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.config.source import HOOKS_FILE
from ortserve.errors import BundleError
from ortserve.tasks.base import Task
from ortserve.tasks.embedding import Embedding
from ortserve.tasks.hooks import Hooked, import_hooks
from ortserve.tasks.image_classification import ImageClassification
from ortserve.tasks.question_answering import QuestionAnswering
from ortserve.tasks.tensor import Tensor
from ortserve.tasks.text_classification import TextClassification
from ortserve.tasks.token_classification import TokenClassification

_TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "embedding": Embedding,
    "image-classification": ImageClassification,
    "question-answering": QuestionAnswering,
    "token-classification": TokenClassification,
    "tensor": Tensor,
}


def load_task(interface: Interface, folder: Path, limits: InputLimits | None = None) -> Task:
    if interface.task not in _TASKS:
        raise BundleError(f"this ortserve does not know the task {interface.task!r}; upgrade it")
    task = _TASKS[interface.task](interface, folder, limits or InputLimits())
    return Hooked(task, import_hooks(folder / HOOKS_FILE)) if interface.hooks else task
