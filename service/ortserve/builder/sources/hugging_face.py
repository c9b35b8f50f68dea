"""A Hugging Face folder: finds its task and hands it to that task's loader."""

from dataclasses import replace
from pathlib import Path

import transformers

from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.originals.pretrained import base_model_files, describe_checkpoint
from ortserve.builder.tasks import inferred_task, loader_of
from ortserve.builder.tasks._saved_model import saved_class
from ortserve.bundle.identity import named_files, visible_files
from ortserve.child import Progress
from ortserve.config.fields import RAW_TASK
from ortserve.config.own_images import CLASSIFIES_IMAGES
from ortserve.config.source import Source, only_for_tensors
from ortserve.errors import ConfigError, OrtserveError, SourceError, first_line
from ortserve.tasks import task_class

_NOT_DATA = (".yaml", ".yml", ".md", ".log", ".out")
_KEYS_OF_ONE_TASK = ("pooling", "ignore_language_model", "generation")


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        task = source.task or _task_of(source)
        _require_keys_to_apply(source, task)
        loaded = loader_of(task).load(source, folder)
    except OrtserveError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not source.trust_remote_code:
            raise SourceError(
                "this model needs its own Python code, which was not run; "
                "read that code, then allow it with `trust_remote_code: true` in model.yaml"
            ) from error
        raise SourceError(f"transformers cannot load it: {first_line(error)}") from error
    if source.max_length and not any(graph.spec.max_length for graph in loaded.graphs.values()):
        raise ConfigError(f"the task {task} reads no text; remove `max_length`")
    return replace(loaded, files=[*loaded.files, *base_model_files(source), *_data_of_own_code(source)])


def _task_of(source: Source) -> str:
    checkpoint = replace(describe_checkpoint(source), saved_as=saved_class(source))
    task = inferred_task(checkpoint)
    if checkpoint.saved_as and not task:
        raise SourceError(f"sentence-transformers saved it as a {checkpoint.saved_as}, for which ortserve has no task")
    return task or RAW_TASK


def _require_keys_to_apply(source: Source, task: str) -> None:
    if (source.prompts or source.default_prompt) and "prompt_name" not in task_class(task).parameters.model_fields:
        raise ConfigError(f"the task {task} takes no prompts; remove `prompts` and `default_prompt`")
    if source.labels and task != CLASSIFIES_IMAGES:
        raise ConfigError(f"`labels` has no effect on the task {task}; its labels are id2label in config.json")
    for key in _KEYS_OF_ONE_TASK:
        if getattr(source, key) and key not in getattr(loader_of(task), "OWN_KEYS", ()):
            raise ConfigError(f"`{key}` has no effect on the task {task}; remove the key")
    if source.whole and task != RAW_TASK:
        raise ConfigError(only_for_tensors(task))


def _data_of_own_code(source: Source) -> list[Path]:
    """The other files in the folder, since a model's own code may read any of them.

    model.yaml is left out, because it only says how the model is served.
    """
    if not source.trust_remote_code:
        return []
    named = set(named_files(source))
    return [file for file in visible_files(source.path) if file not in named and file.suffix not in _NOT_DATA]
