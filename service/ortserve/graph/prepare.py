"""Adapts an FP32 graph to a target. The wrapper and the server both come through here."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ortserve.graph.alarms import guard_integer_division, watch_indices
from ortserve.graph.half import to_half
from ortserve.graph.openvino import guard_for_openvino
from ortserve.graph.scatter import serialise_scatters
from ortserve.runtime.providers import PROVIDERS
from ortserve.runtime.providers.base import Target


def prepare(model: ir.Model, target: Target) -> None:
    provider = PROVIDERS[target.provider]
    if target.provider == "cpu":
        serialise_scatters(model)
    if provider.narrows_numbers:
        guard_for_openvino(model)
    elif target.precision == "fp16":
        to_half(model)
    guard_integer_division(model)
    if not provider.checks_indices:
        watch_indices(model)


def fix_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    for value in model.graph.inputs:
        if value.name and value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
