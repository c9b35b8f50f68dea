"""The registry of sources."""

from importlib import import_module
from pathlib import Path

from ortserve.builder.originals.base import LoadedModel
from ortserve.child import Progress
from ortserve.config.source import Source

# Imported on demand: transformers takes seconds, and an .onnx file needs no torch at all.
_MODULES = {
    "folder": "hugging_face",
    "python": "python",
    "pt2": "pt2",
    "torchscript": "torchscript",
    "onnx": "onnx_file",
}


def load_source(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    """Loads a local source, and writes the files that its task needs into `folder`."""
    loaded: LoadedModel = import_module(f"{__name__}.{_MODULES[source.kind]}").load(source, folder, progress)
    if not source.image:
        return loaded
    from ortserve.builder.sources.own_image import with_image_task

    return with_image_task(loaded, source, source.image)
