"""A model saved by `torch.jit.save`."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.sources.declared import declared_model, script_arguments
from ortserve.builder.sources.own_detector import own_detector
from ortserve.child import Progress
from ortserve.config.model import InputConfig
from ortserve.config.own_images import DETECTS_OBJECTS
from ortserve.config.source import Source
from ortserve.errors import SourceError, first_line
from ortserve.torch_internals import load_with_traced_inputs


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated the format
        model, traced = _read(source.path)
    if source.task == DETECTS_OBJECTS:
        return own_detector(model, source)
    names = [each.name for each in script_arguments(model) if not each.has_default_value()]
    if not (source.inputs or traced):
        example = ", ".join(f"{name}: {{dtype: float32, shape: [64]}}" for name in names)
        raise SourceError(
            f"{source.path} does not record the shapes of its inputs. Put a model.yaml beside it, with "
            f"`source: {source.path.name}` and the shape of one row, as in `inputs: {{{example}}}`"
        )
    first = 0 if source.whole else 1
    inputs = source.inputs or {
        name: InputConfig.model_validate({"dtype": str(dtype).removeprefix("torch."), "shape": shape[first:]})
        for name, (dtype, shape) in zip(names, traced, strict=True)
    }
    return declared_model(model, source, inputs)


def _read(file: Path) -> tuple[Any, list[tuple[torch.dtype, list[int]]]]:
    try:
        try:
            model, traced = load_with_traced_inputs(file)
        except RuntimeError as error:
            if not re.search(r"torchvision::|Unknown builtin op", str(error)):
                raise
            import torchvision  # noqa: F401  # it registers its operators, such as nms

            model, traced = load_with_traced_inputs(file)
    except ModuleNotFoundError as error:
        raise SourceError(
            f"{file} uses operators that PyTorch lacks; for torchvision's, install ortserve with the [vision] extra"
        ) from error
    except Exception as error:
        raise SourceError(f"torch.jit.load cannot read {file}: {first_line(error)}") from error
    return model.eval(), traced
