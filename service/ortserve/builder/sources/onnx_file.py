"""An .onnx file."""

from pathlib import Path

from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.originals.onnx_file import OnnxFile, load_tensor_model
from ortserve.builder.sources.yolo import yolo_model
from ortserve.child import Progress
from ortserve.config.own_images import DETECTS_OBJECTS
from ortserve.config.source import Source


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    file = OnnxFile(source.path)
    return yolo_model(file, source) if source.task == DETECTS_OBJECTS else load_tensor_model(file, source)
