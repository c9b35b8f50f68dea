"""A Hugging Face folder: finds its task and hands it to that task's loader."""

from dataclasses import replace
from pathlib import Path

import transformers

from ortserve.builder.sources.original import LoadedModel
from ortserve.builder.sources.pretrained import describe_checkpoint
from ortserve.builder.tasks import loader_of, tasks_that_fit
from ortserve.child import Progress
from ortserve.config.source import RAW_TASK, Source
from ortserve.errors import OrtserveError, SourceError, first_line


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return loader_of(source.task).load(source, folder) if source.task else _load_by_inferred_task(source, folder)
    except OrtserveError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not source.trust_remote_code:
            raise SourceError(
                "this model needs its own Python code, which was not run; "
                "read that code, then allow it with `trust_remote_code: true` in model.yaml"
            ) from error
        raise SourceError(f"transformers cannot load it: {first_line(error)}") from error


def _load_by_inferred_task(source: Source, folder: Path) -> LoadedModel:
    fitting = tasks_that_fit(describe_checkpoint(source))
    if task := next((name for name in fitting if loader_of(name).INFERRED), None):
        return loader_of(task).load(source, folder)
    loaded = loader_of(RAW_TASK).load(source, folder)
    offers = [f"it is served as {RAW_TASK}, and could also be served with `--task {name}`" for name in fitting]
    return replace(loaded, notes=(*loaded.notes, *offers))
