"""A Hugging Face folder: finds its task and hands it to that task's loader."""

from dataclasses import replace
from pathlib import Path

import transformers

from ortserve.builder.sources.original import LoadedModel
from ortserve.builder.sources.pretrained import base_model_files, describe_checkpoint
from ortserve.builder.tasks import is_inferred, loader_of, tasks_that_fit
from ortserve.child import Progress
from ortserve.config.fields import RAW_TASK
from ortserve.config.own_images import CLASSIFIES_IMAGES
from ortserve.config.source import Source
from ortserve.errors import ConfigError, OrtserveError, SourceError, first_line
from ortserve.tasks import task_class


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        loaded = loader_of(source.task).load(source, folder) if source.task else _load_by_inferred_task(source, folder)
    except OrtserveError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not source.trust_remote_code:
            raise SourceError(
                "this model needs its own Python code, which was not run; "
                "read that code, then allow it with `trust_remote_code: true` in model.yaml"
            ) from error
        raise SourceError(f"transformers cannot load it: {first_line(error)}") from error
    _require_keys_to_apply(source, loaded)
    return replace(loaded, files=[*loaded.files, *base_model_files(source)])


def _require_keys_to_apply(source: Source, loaded: LoadedModel) -> None:
    if (source.prompts or source.default_prompt) and "prompt_name" not in task_class(
        loaded.task
    ).parameters.model_fields:
        raise ConfigError(f"the task {loaded.task} takes no prompts; remove `prompts` and `default_prompt`")
    if source.labels and loaded.task != CLASSIFIES_IMAGES:
        raise ConfigError(f"`labels` has no effect on the task {loaded.task}; its labels are id2label in config.json")
    if source.max_length and not any(graph.spec.max_length for graph in loaded.graphs.values()):
        raise ConfigError(f"the task {loaded.task} reads no text; remove `max_length`")


def _load_by_inferred_task(source: Source, folder: Path) -> LoadedModel:
    fitting = tasks_that_fit(checkpoint := describe_checkpoint(source))
    if task := next((name for name in fitting if is_inferred(name, source)), None):
        return loader_of(task).load(source, folder)
    if checkpoint.saved_as:
        raise SourceError(f"sentence-transformers saved it as a {checkpoint.saved_as}, for which ortserve has no task")
    loaded = loader_of(RAW_TASK).load(source, folder)
    offers = [f"it is served as {RAW_TASK}, and could also be served with `--task {name}`" for name in fitting]
    return replace(loaded, notes=(*loaded.notes, *offers))
