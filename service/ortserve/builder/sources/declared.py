"""A module whose inputs are declared in its config."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from ortserve.builder.originals.base import LoadedModel, tensor_model
from ortserve.builder.originals.script_original import ScriptOriginal
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.bundle.manifest import InputSpec
from ortserve.config.model import InputConfig
from ortserve.config.source import Source
from ortserve.convert.structure import flatten
from ortserve.errors import SourceError


def declared_model(model: nn.Module, source: Source, inputs: Mapping[str, InputConfig]) -> LoadedModel:
    batch = () if source.whole else (-1,)
    specs = [InputSpec(name=name, dtype=x.dtype, shape=(*batch, *(x.shape or ()))) for name, x in inputs.items()]
    by_name = _takes_names(model, list(inputs))
    call = partial(_call, by_name=by_name, outputs=source.outputs)
    if not isinstance(model, torch.jit.ScriptModule):
        return tensor_model(source, TorchOriginal(model, call), specs)
    order = [each.name for each in script_arguments(model) if each.name in inputs] if by_name else list(inputs)
    return tensor_model(source, ScriptOriginal(model, call, order, source.outputs), specs)


def script_arguments(model: nn.Module) -> list[Any]:
    """The arguments of a TorchScript module's `forward`, which has no Python signature."""
    return list(cast(Any, model.forward).schema.arguments[1:])


def _call(model: nn.Module, inputs: dict[str, torch.Tensor], by_name: bool, outputs: tuple[str, ...]) -> Any:
    result = model(**inputs) if by_name else model(*inputs.values())
    if not outputs:
        return result
    if isinstance(result, dict) and result.keys() >= set(outputs):
        return {name: result[name] for name in outputs}
    tensors, _ = flatten(result, share=False)
    if len(outputs) > len(tensors):
        raise SourceError(f"outputs: there are {len(outputs)} names, but the model returns {len(tensors)} tensors")
    return {name: tensor for name, tensor in zip(outputs, tensors, strict=False) if name}


def _takes_names(model: nn.Module, names: list[str]) -> bool:
    """Whether inputs are passed by keyword. If `forward` has none of the names, they go in the config's order."""
    if isinstance(model, torch.jit.ScriptModule):
        return set(names) <= {argument.name for argument in script_arguments(model)}
    parameters = inspect.signature(model.forward).parameters
    unknown = [name for name in names if name not in parameters]
    kinds = {parameter.kind for parameter in parameters.values()}
    if not unknown or kinds == {inspect.Parameter.VAR_KEYWORD}:
        return True
    if unknown == names:
        return False
    if inspect.Parameter.VAR_KEYWORD in kinds:
        return True
    raise SourceError(f"inputs: forward has no parameter {unknown[0]!r}; it has {', '.join(parameters)}")
