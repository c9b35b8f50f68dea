"""ONNX Runtime's own tools for rewriting graph files."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from timeit import timeit
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ortserve.errors import ConversionError, first_line
from ortserve.runtime.ort import onnxruntime, open_session
from ortserve.runtime.types import Tensors

_ALIGNMENT = 4096
_TIMINGS = 50
# By ONNX Runtime's name for each fusion: the separate nodes, and the fused operator.
_DOUBTFUL_FUSIONS = {
    "SkipLayerNormFusion": (
        "a = Add(x, w)  s = Add(a, z)  y = LayerNormalization(s, w, w)",
        "y = com.microsoft.SkipLayerNormalization(x, z, w, w, w)",
    ),
    "BiasGeluFusion": ("a = Add(x, w)  y = Gelu(a)", "y = com.microsoft.BiasGelu(x, w)"),
}


def save_for_this_cpu(graph: Path, out: Path) -> None:
    """Saves the CPU provider's optimised graph, with weights packed as its kernels want them.

    Sessions map that file, so two of them share one copy of the weights. It is only valid on this kind of processor.
    """
    _save_optimised(graph, out, onnxruntime().GraphOptimizationLevel.ORT_ENABLE_ALL, True, slow_fusions())
    _align_weights(out)


def slow_fusions() -> list[str]:
    """The fusions whose operator is slower on this machine than the nodes it replaces. This varies by release."""
    rows = np.random.default_rng(0).standard_normal((1, 64, 384), np.float32)
    slow = []
    for fusion, nodes in _DOUBTFUL_FUSIONS.items():
        runs = [partial(_small_session(each, rows).run, None, {"x": rows, "z": rows}) for each in nodes]
        # Alternate the two, and take the quickest of many runs, since a disturbance can only add time.
        apart_s, fused_s = np.min([[timeit(run, number=1) for run in runs] for _ in range(_TIMINGS)], axis=0)
        slow += [fusion] if fused_s > apart_s else []
    return slow


def _small_session(nodes: str, rows: NDArray[Any]) -> Any:
    kind = f"float{list(rows.shape)}"
    graph = f"g ({kind} x, {kind} z) => ({kind} y) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]> {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(rows[0, 0], "w"))
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def largest_int8_weight() -> int:
    """The largest INT8 weight that is safe on this processor.

    Without VNNI, x86 adds pairs of products in 16 bits. Full-range weights saturate that sum, and accuracy is lost.
    """
    graph = "g (uint8[4, 64] x, int8[64, 16] w) => (int32[4, 16] y) { y = MatMulInteger(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
    session = onnxruntime().InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (sums,) = session.run(None, {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)})
    return 127 if (sums == 255 * 127 * 64).all() else 63


def quantize_with_static_scales(graph: Path, out: Path, batches: Sequence[Tensors], first_layers_in_fp32: bool) -> None:
    """INT8 for convolutional nets. Each activation's scale is fixed by `batches`, so no request affects another."""
    folded = out.with_name("folded.onnx")  # with batch norm inside the convolutions
    _save_optimised(graph, folded, onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC, packed=False)
    quantization = import_module("onnxruntime.quantization")
    upcoming = iter(batches)
    # The quantizer logs advice on the root logger, which would configure itself for the whole program if it had no
    # handler.
    logging.root.addHandler(handler := logging.NullHandler())
    logging.root.addFilter(_is_not_quantizers_advice)
    try:
        quantization.quantize_static(
            folded,
            out,
            SimpleNamespace(get_next=lambda: next(upcoming, None)),
            op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
            nodes_to_exclude=_first_layers(onnx.load(folded, load_external_data=False)) if first_layers_in_fp32 else [],
            per_channel=True,
            reduce_range=largest_int8_weight() < 127,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            # The mean of each input's extremes: one outlier should not cost every other input its resolution.
            extra_options={"CalibMovingAverage": True},
        )
    except Exception as error:
        raise ConversionError(f"the model cannot be quantized: {first_line(error)}") from error
    finally:
        logging.root.removeFilter(_is_not_quantizers_advice)
        logging.root.removeHandler(handler)


def _is_not_quantizers_advice(record: logging.LogRecord) -> bool:
    return record.levelno > logging.WARNING or "onnxruntime" not in Path(record.pathname).parts


def _first_layers(model: onnx.ModelProto) -> list[str]:
    """The names of the nodes in about the first tenth of a net, where channels differ most in scale.

    They end where only one feature map is passed on: a cut through a residual block loses more than no cut at all.
    """
    nodes = list(model.graph.node)
    features = set[str]()
    convolutions = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
    tenth = max(len(convolutions) // 10, 1)
    ends = convolutions[tenth : 2 * tenth + 1]
    for index, node in enumerate(nodes):
        if index in ends and len(features.intersection(value for each in nodes[index:] for value in each.input)) == 1:
            return [each.name for each in nodes[:index] if each.name]
        if node.op_type == "Conv" or (node.op_type != "Shape" and features.intersection(node.input)):
            features.update(node.output)
    return []


def _save_optimised(graph: Path, out: Path, level: object, packed: bool, unwanted_fusions: Sequence[str] = ()) -> None:
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(out)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{out.name}.data")
    options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", "4096")
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", str(int(packed)))
    try:
        open_session(graph, options, ["CPUExecutionProvider"], unwanted_fusions)
    except Exception as error:
        raise ConversionError(f"ONNX Runtime cannot load the graph: {first_line(error)}") from error
    model = onnx.load(out, load_external_data=False)
    if _drop_repeated_initializers(model.graph):
        out.write_bytes(model.SerializeToString())


def _drop_repeated_initializers(graph: onnx.GraphProto) -> bool:
    """Keeps only the last copy of each initializer, which is the current one. Returns whether any was repeated.

    ONNX Runtime writes the initializers of a branch or a loop twice, and then refuses the file.
    """
    last = {tensor.name: index for index, tensor in enumerate(graph.initializer)}
    repeated = [index for index, tensor in enumerate(graph.initializer) if last[tensor.name] != index]
    for index in reversed(repeated):
        del graph.initializer[index]
    in_bodies = [_drop_repeated_initializers(attribute.g) for node in graph.node for attribute in node.attribute]
    return bool(repeated) or any(in_bodies)


def _align_weights(graph: Path) -> None:
    """ONNX Runtime aligns only blocks over 1 MB, but its kernels crash on packed weights that are not aligned."""
    model = onnx.load(graph, load_external_data=False)
    file = graph.with_name(f"{graph.name}.data")
    if not file.exists():
        return
    unaligned = file.rename(file.with_suffix(".unaligned"))
    with unaligned.open("rb") as source, file.open("wb") as target:

        def move(offset: str, length: str) -> str:
            start = target.seek(-target.tell() % _ALIGNMENT, os.SEEK_CUR)
            source.seek(int(offset))
            target.write(source.read(int(length)))
            return str(start)

        for tensor in _initializers(model.graph):
            entries = {entry.key: entry for entry in tensor.external_data}
            for key, entry in entries.items():
                if key == "offset":
                    entry.value = move(entry.value, entries["length"].value)
                elif key.startswith("prepacked"):  # a name, then |offset;length;checksum for each block
                    entry.value = re.sub(r"(?<=\|)\d+(?=;(\d+);)", lambda block: move(block[0], block[1]), entry.value)
    unaligned.unlink()
    graph.write_bytes(model.SerializeToString())


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from _initializers(attribute.g)
