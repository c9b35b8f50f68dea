"""Which of a provider's fast paths suit a graph, what each needs, and whether it has earned its place."""

from collections.abc import Collection

from ortserve.batching.buckets import Bucket, buckets_for
from ortserve.bundle.folder import StoredGraph
from ortserve.config.model import BucketsConfig
from ortserve.errors import ConversionError
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath
from ortserve.tasks import task_class
from ortserve.tasks.common.image_recipe import ImageRecipe
from ortserve.tuning.plan import Candidate, Setup

FIXED_BATCHES = BucketsConfig(batch=(1, 4, 8, 16, 32, 64))
_SMALL_BATCHES = BucketsConfig(batch=(1, 4), length=(32, 128))
_MOST_BYTES_TO_COPY = 2**29  # each fixed shape holds its own copy of the weights on the device
_GAIN = 1.03
_LONE_GAIN = 1.1
_NOISE = 1.05


def suited_paths(graph: StoredGraph, plain: Setup, pads: bool) -> list[FastPath]:
    """`pads` says that the plain session has passed the check of padding."""
    offered = provider_of(plain.target).fast_paths(plain.target)
    spec = graph.spec
    if not offered:
        return []
    operators = _operators(graph)
    has_fixed_rows = not any(-1 in each.shape for each in spec.inputs)
    has_strings = any(each.dtype == "object" for each in (*spec.inputs, *spec.outputs))
    size_bytes = sum(size for name, size in graph.manifest.files.items() if name.startswith(graph.file.name))
    can_be_fixed = size_bytes <= _MOST_BYTES_TO_COPY and not plain.buckets and (has_fixed_rows or pads)
    pads_attention = pads and "Softmax" in operators and not plain.buckets
    suits = {
        # A GPU changes its attention kernel with the length, and the probes of raw tensors may all be short.
        FastPath.FUSED: bool(operators & {"Softmax", "LayerNormalization"}) and (has_fixed_rows or not spec.raw_inputs),
        FastPath.PACKED: pads_attention and spec.mask is not None,
        # In FP32, only texts longer than a trial's reach the kernel that needs it.
        FastPath.ROUNDED: pads_attention and plain.target.precision == "fp16",
        FastPath.BYTES: pixel_recipe(graph) is not None,
        FastPath.FIXED: can_be_fixed and has_fixed_rows and "Conv" in operators and not spec.fixed_batch,
        FastPath.STAGED: not has_strings,
        FastPath.REPLAY: can_be_fixed and not has_strings and not operators & {"If", "Loop", "Scan", "NonZero"},
    }
    return [path for path in offered if suits[path] and (path is FastPath.FUSED or not spec.decoder)]


def small_buckets(graph: StoredGraph) -> list[Bucket]:
    """The shapes that are so small that launching their kernels takes longer than running them."""
    return [each for each in buckets_for(graph.spec, _SMALL_BATCHES) if each[1] <= max(_SMALL_BATCHES.length)]


def pixel_recipe(graph: StoredGraph) -> ImageRecipe | None:
    """The image recipe, if the graph's first input is an image that the task has normalised."""
    takes_floats = graph.spec is graph.manifest.graph and graph.spec.inputs[0].dtype == "float32"
    can_send_bytes = takes_floats and task_class(graph.manifest.task).can_send_bytes
    return ImageRecipe.model_validate(graph.manifest.settings) if can_send_bytes else None


def as_fed(graph: StoredGraph, paths: Collection[FastPath]) -> StoredGraph:
    """The graph with its test inputs in the form that it takes after the rewrites of `paths`."""
    if FastPath.BYTES not in paths:
        return graph
    if not (recipe := pixel_recipe(graph)):
        raise ConversionError("the model takes no image")
    name = graph.spec.inputs[0].name
    return StoredGraph(graph.folder, graph.manifest, graph.name, lambda row: row | {name: recipe.undo(row[name])})


def improves(candidate: Candidate, best: Candidate) -> bool:
    """Whether `candidate` is faster under load or for a lone request, and no slower in the other beyond noise."""
    assert candidate.lone_ms
    assert best.lone_ms
    busy = candidate.rows_per_second / best.rows_per_second
    lone = best.lone_ms / candidate.lone_ms
    keeps_checks = candidate.batching >= best.batching and candidate.padding >= best.padding
    return keeps_checks and (busy >= _GAIN or lone >= _LONE_GAIN) and min(busy, lone) >= 1 / _NOISE


def _operators(graph: StoredGraph) -> set[str]:
    import onnx_ir as ir  # the onnx package would slow every warm start

    return {node.op_type for node in ir.load(graph.file).graph}
