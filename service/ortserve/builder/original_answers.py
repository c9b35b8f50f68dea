"""The original model's predictions for a user's own inputs, for `ortserve check`. It runs in a child process."""

import pickle
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ortserve.builder.download import download
from ortserve.builder.end_to_end import prediction_for
from ortserve.builder.graphs import original_outputs
from ortserve.builder.originals.base import Case, Reference
from ortserve.builder.sample_media import as_png
from ortserve.builder.sources import load_source
from ortserve.bundle.folder import Bundle
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.errors import OrtserveError, first_line
from ortserve.runtime.session import Tensors
from ortserve.tasks import load_task
from ortserve.tasks.common.image import open_input
from ortserve.tasks.common.image_task import ImageTask


def original_answers(
    source: dict[str, Any], commit: str | None, bundle: str, exchange: str, progress: Progress
) -> list[str]:
    """Replaces the inputs and parameters in the file `exchange` with the answers.

    Returns the names of the references that computed them.
    """
    local = Source.model_validate(source)
    tempfile.tempdir = str(Path(exchange).parent)
    if local.kind == "hub":
        local = local.model_copy(update={"kind": "folder", "location": download(source, commit, progress)["folder"]})
    progress("loading the original")
    loaded = load_source(local, Path(tempfile.mkdtemp()), progress)
    manifest = Bundle(Path(bundle)).manifest
    task = load_task(manifest, Path(bundle), own_folder=Path(bundle))
    values, as_text = pickle.loads(Path(exchange).read_bytes())
    parsed = task.parameters.from_text(as_text)
    parameters = parsed.model_dump(exclude_unset=True)
    # Libraries decode files differently from the server, so they get photos already turned upright, and no audio.
    takes_images = isinstance(task, ImageTask)
    library = None if manifest.hooks or (task.takes_files and not takes_images) else loaded.reference
    library = library if library and _knows(library, parameters) else None
    open_library = cache(library.open) if library else None
    names: dict[str, None] = {}

    def run_original(graph: str, row: Tensors) -> Tensors:
        return original_outputs(loaded.graphs[graph], manifest.graphs[graph], row)

    def answer(value: Any) -> Any:
        if library and open_library and (takes_images or isinstance(value, type(library.cases[0].value))):
            with suppress(Exception):  # the library may fail, as on a long text that it does not truncate
                given = as_png(open_input(value, task.limits)) if takes_images else value
                prediction = open_library()(
                    given, **parsed.model_dump(include={*parameters, *library.cases[0].parameters})
                )
                names[library.name] = None
                return prediction
        names[f"{manifest.graph.reference}, for the network alone"] = None
        try:
            return prediction_for(task, Case(value, parameters), run_original)
        except Exception as error:
            return OrtserveError(first_line(error))

    progress("running the original")
    Path(exchange).write_bytes(pickle.dumps(list(map(answer, values))))
    return list(names)


def _knows(library: Reference, parameters: dict[str, Any]) -> bool:
    """Whether the library call that the build uses can stand in for the task with these parameters."""
    return not library.settings and parameters.keys() <= {name for case in library.cases for name in case.parameters}
