"""Writes a bundle's graph as one target needs it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortserve.batching.buckets import Bucket, bucket_shapes
from ortserve.bundle.folder import GRAPH_FILE, Bundle
from ortserve.errors import ConversionError
from ortserve.graph.attention import fuse_attention
from ortserve.graph.editing import infer_types
from ortserve.graph.files import save_graph
from ortserve.graph.int8 import is_convolutional, quantize_per_token
from ortserve.graph.packing import pack_tokens
from ortserve.graph.prepare import fix_shapes, prepare
from ortserve.graph.pruning import prune_unread_positions
from ortserve.runtime.offline import largest_int8_weight, quantize_with_static_scales, save_for_this_cpu
from ortserve.runtime.providers.base import Target
from ortserve.tuning.accuracy import calibration_count

_OLDEST_OPSET = 13  # the rewrites add operators in their form since then


def write_variant(bundle: Bundle, target: Target, buckets: Mapping[str, Bucket], pack: bool, folder: Path) -> int:
    """Writes `GRAPH_FILE`, and a file for each bucket. Returns how many of the evaluation inputs calibrated it."""
    model = ir.load(bundle.graph)
    infer_types(model)
    if model.opset_imports.get("", 0) >= _OLDEST_OPSET:
        prune_unread_positions(model)
    elif target.precision == "int8":
        raise ConversionError(f"int8 needs a graph of opset {_OLDEST_OPSET} or later")
    if target.provider == "cpu" and target.precision != "fp16":
        fuse_attention(model)
    if pack:
        pack_tokens(model, "attention_mask")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        plain, quantized, prepared = (Path(scratch, f"{name}.onnx") for name in ("plain", "quantized", "prepared"))
        calibrated = 0
        if target.precision == "int8" and is_convolutional(model):
            calibrated = calibration_count(bundle)
            copies, read = bundle.manifest.fixed_batch or 1, {value.name for value in model.graph.inputs}
            batches = [
                {name: np.array([row] * copies) for name, row in probe.inputs.items() if name in read}
                for probe in bundle.evaluation[:calibrated]
            ]
            save_graph(model, plain)
            quantize_with_static_scales(plain, quantized, batches)
            model = ir.load(quantized)
        elif target.precision == "int8":
            if target.provider != "cpu":
                raise ConversionError("OpenVINO runs int8 for convolutional nets only; for others, use provider cpu")
            quantize_per_token(model, largest_int8_weight())
        prepare(model, target)
        if target.provider == "cpu" and not buckets:
            save_graph(model, prepared)
            save_for_this_cpu(prepared, folder / GRAPH_FILE)
        else:
            save_graph(model, folder / GRAPH_FILE)
    for name, bucket in buckets.items():
        model = ir.load(folder / GRAPH_FILE)  # so that the buckets' files share its weights file
        fix_shapes(model, bucket_shapes(bundle.manifest, bucket))
        ir.save(model, folder / name)
    return calibrated
