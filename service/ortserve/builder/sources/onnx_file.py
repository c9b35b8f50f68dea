"""An .onnx file."""

from pathlib import Path

from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.originals.onnx_file import load_tensor_model
from ortserve.child import Progress
from ortserve.config.source import Source


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    return load_tensor_model(source.path, source)
