"""Writes a bundle's graph as one target needs it."""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ortserve.batching.buckets import Bucket, bucket_shapes
from ortserve.bundle.folder import StoredGraph, decoder_file
from ortserve.errors import ConversionError
from ortserve.graph.attention import Kernels
from ortserve.graph.capturing import replace_gather_nd
from ortserve.graph.editing import OLDEST_OPSET, can_be_rewritten, fix_shapes, infer_types
from ortserve.graph.files import save_graph
from ortserve.graph.int8 import is_convolutional
from ortserve.graph.packing import pack_tokens
from ortserve.graph.pixels import take_bytes
from ortserve.graph.streamlining import streamline
from ortserve.runtime.offline import quantize_with_static_scales
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.tuning.accuracy import calibration_count
from ortserve.tuning.fast_paths import pixel_recipe
from ortserve.tuning.plan import Rewritten, Setup


def write_variant(
    graph: StoredGraph, setup: Setup, buckets: Mapping[str, Bucket], paths: Collection[FastPath], folder: Path
) -> Rewritten:
    """Writes the graph, and a file for each bucket."""
    target = setup.target
    model = ir.load(graph.file)
    provider = provider_of(target)
    file = folder / graph.file.name
    is_packed = FastPath.PACKED in paths
    is_fused = FastPath.FUSED in paths or is_packed
    kernels = Kernels() if is_fused else provider.attention_kernels(target)
    attention = streamline(model, None if setup.plain_attention else kernels, graph.spec.can_be_padded)
    if target.precision == "int8" and not can_be_rewritten(model):
        raise ConversionError(f"int8 needs a graph of opset {OLDEST_OPSET} or later")
    if FastPath.BYTES in paths and (recipe := pixel_recipe(graph)):
        take_bytes(model, graph.spec.inputs[0].name, recipe.scale, recipe.mean, recipe.std)
    if (is_packed or provider.packs_tokens(target)) and graph.spec.mask and graph.spec.can_be_padded and not buckets:
        pack_tokens(model, graph.spec.mask, through_attention=is_packed)
    if is_fused:
        provider.finish_fusing(model, target)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        calibrated = 0
        if target.precision == "int8" and is_convolutional(model):
            calibrated = calibration_count(graph)
            model = _calibrated(model, graph, calibrated, setup.first_layers_in_fp32, Path(scratch))
        elif target.precision == "int8":
            provider.quantize_matrices(model)
        provider.make_safe(model, target)
        if FastPath.REPLAY in paths:
            replace_gather_nd(model)
        if buckets:
            save_graph(model, file)
        else:
            provider.save_graph(model, file)
    for name, bucket in buckets.items():
        model = ir.load(file)  # so that the buckets' files share its weights file
        fix_shapes(model, bucket_shapes(graph.spec, bucket))
        ir.save(model, folder / name)
    if graph.spec.decoder:
        _write_decoder(decoder_file(graph.file), provider.decoder_target(target), decoder_file(file))
    return Rewritten(calibrated=calibrated, attention=attention)


def _write_decoder(original: Path, target: Target, file: Path) -> None:
    provider = provider_of(target)
    infer_types(model := ir.load(original))
    if target.precision == "int8":
        provider.quantize_matrices(model)
    provider.make_safe(model, target)
    provider.save_graph(model, file)


def _calibrated(model: ir.Model, graph: StoredGraph, count: int, first_layers_in_fp32: bool, scratch: Path) -> ir.Model:
    copies = graph.spec.fixed_batch or 1
    read = {value.name for value in model.graph.inputs}
    batches = [
        {name: np.array([row] * copies) for name, row in probe.inputs.items() if name in read}
        for probe in graph.evaluation[:count]
    ]
    NameFixPass()(model)  # layers are left out by name
    save_graph(model, plain := scratch / "plain.onnx")
    quantize_with_static_scales(plain, quantized := scratch / "quantized.onnx", batches, first_layers_in_fp32)
    return ir.load(quantized)
