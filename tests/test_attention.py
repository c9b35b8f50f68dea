"""Each lowering of attention, against the plain graph or PyTorch."""

import json
import math
import shutil
from itertools import chain, pairwise, product
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn.functional import scaled_dot_product_attention

from ortserve.convert.export import Dynamism, export
from ortserve.convert.structure import flatten
from ortserve.graph.attention import LONGEST_PADDED, AttentionLayers, Kernels, lowering
from ortserve.graph.packing import pack_tokens
from ortserve.graph.streamlining import streamline
from ortserve.runtime.ort import runtime_version
from ortserve.runtime.providers import device_of, provider_of
from tests.support import tiny
from tests.support.devices import FLASH_QUERIES, GPU_PROVIDERS, run_on, usual_target
from tests.support.networks import run
from tests.support.service import answer, service_for

HEADS, WIDTH = 4, 8
ALL_KERNELS = [Kernels(), Kernels(branches=True), Kernels(branches=True, causal=True)]
LINEAR, SQUARE = AttentionLayers(linear=1), AttentionLayers(square=1)

# Each gives `band`, from the positions `at` of the queries and `of` of the keys.
BANDS = {
    "everywhere": "band = GreaterOrEqual(at, zero)",
    "causal": "band = LessOrEqual(of, at)",
    "not ahead": "ahead = Greater(of, at)  band = Not(ahead)",
    "window": "gap = Sub(at, of)  distance = Abs(gap)  band = LessOrEqual(distance, reach)",
    "open window": "gap = Sub(of, at)  distance = Abs(gap)  band = Less(distance, reach)",
    "causal window": "old = Sub(at, reach)  near = Greater(of, old)  seen = LessOrEqual(of, at) band = And(near, seen)",
    "looks ahead": "end = Add(at, reach)  band = GreaterOrEqual(end, of)",
}
OTHER_MASKS = {
    "only earlier": "band = Less(of, at)",
    "outside a window": "gap = Sub(at, of)  distance = Abs(gap)  band = Greater(distance, reach)",
    "every other": "gap = Sub(at, of)  rest = Mod(gap, reach)  band = Equal(rest, zero)",
    "chunks": "a = Div(at, reach)  b = Div(of, reach)  band = Equal(a, b)",
    "a prefix": "band = Less(of, reach)",
    "by their sum": "total = Add(at, of)  band = GreaterOrEqual(total, reach)",
}
MASKINGS = {
    "added": "bias = Where(allowed, nothing, lowest)  masked = Add(scaled, bias)",
    "replaced": "hidden = Not(allowed)  masked = Where(hidden, lowest, scaled)",
}


def generated(band, reach, masking="added", is_padded=True):
    padding = "real = Cast<to = 9>(mask)  keys = Unsqueeze(real, middle)  allowed = And(band, keys)"
    constants = (
        f"int64 zero = {{0}}, int64 one = {{1}}, int64 reach = {{{reach}}}, int64[2] middle = {{1, 2}}, "
        "int64[3] as_rows = {0, 1, 3}, int64[3] as_columns = {0, 1, 2}, float nothing = {0}, "
        "float lowest = {-3.4e38}, float scale = {0.4}"
    )
    heads = f"float[N, {HEADS}, L, {WIDTH}]"
    graph = f"""g ({heads} q, {heads} k, {heads} v, int64[N, L] mask) => ({heads} y) <{constants}, int64[L] numbers> {{
        size = Shape<start = 1>(mask)  length = Squeeze(size)  numbers = Range(zero, length, one)
        at = Unsqueeze(numbers, as_rows)  of = Unsqueeze(numbers, as_columns)
        {(BANDS | OTHER_MASKS)[band]}  {padding if is_padded else "allowed = Identity(band)"}
        turned = Transpose<perm = [0, 1, 3, 2]>(k)  scores = MatMul(q, turned)  scaled = Mul(scores, scale)
        {MASKINGS[masking]}  weights = Softmax(masked)  y = MatMul(weights, v)
    }}"""
    return ir.from_proto(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}'))


def operands(lengths, on_left=False):
    longest = max(lengths)
    mask = (np.arange(longest) < np.array(lengths)[:, None]).astype(np.int64)
    arrays = np.random.default_rng(0).standard_normal((3, len(lengths), HEADS, longest, WIDTH), np.float32)
    return dict(zip("qkv", arrays, strict=True)) | {"mask": mask[:, ::-1].copy() if on_left else mask}


def operators(model):
    return {node.op_type for node in model.graph.all_nodes()}


@settings(max_examples=200)
@given(
    band=st.sampled_from([*BANDS, *OTHER_MASKS]),
    reach=st.sampled_from([1, 2, 63, 64, 200]),
    masking=st.sampled_from(list(MASKINGS)),
    is_padded=st.booleans(),
    lengths=st.lists(st.sampled_from([1, 2, 63, 64, 65, 129, 257, 300]), min_size=1, max_size=3),
    on_left=st.booleans(),
    kernels=st.sampled_from(ALL_KERNELS),
    ignores_padding=st.booleans(),
)
def test_a_lowering_never_changes_an_answer(
    band, reach, masking, is_padded, lengths, on_left, kernels, ignores_padding
):
    model, inputs = generated(band, reach, masking, is_padded), operands(lengths, on_left)
    expected = run(model, **inputs)
    layers = streamline(model, kernels, ignores_padding)
    assert "Softmax" not in operators(model)
    if band in BANDS and kernels.branches:
        assert layers == LINEAR
    is_read = inputs["mask"][:, None, :, None] if ignores_padding and is_padded else 1
    np.testing.assert_allclose(run(model, **inputs) * is_read, expected * is_read, atol=2e-5)


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
@pytest.mark.parametrize("band", ["everywhere", "causal", "window", "causal window", "chunks"])
@pytest.mark.parametrize(("kernels", "precision"), [*((each, "fp32") for each in ALL_KERNELS), (Kernels(), "fp16")])
def test_each_lowering_on_a_gpus_kernels(tmp_path, monkeypatch, provider, band, kernels, precision):
    for name in ("LONGEST_PADDED", "_FEWEST_BLOCK_QUERIES", "_MOST_BLOCK_QUERIES"):
        monkeypatch.setattr(lowering, name, 8)
    long = FLASH_QUERIES - 1 if device_of(usual_target(provider)).is_software else 300
    # Only the CPU is given branches, and WebGPU returns zeros for the padded one beside the causal kernel.
    plain, model = (generated(band, 3, is_padded=not kernels.causal) for _ in range(2))
    target = usual_target(provider, precision)
    streamline(model, kernels, ignores_padding=True)
    provider_of(target).finish_fusing(model, target)
    for inputs in (operands([long, 9, 1]), operands([long, 9], on_left=True), operands([long]), operands([1])):
        is_read = inputs["mask"][:, None, :, None]
        actual, expected = run_on(target, model, tmp_path, **inputs), run(plain, **inputs)
        np.testing.assert_allclose(actual * is_read, expected * is_read, atol=2e-5 if precision == "fp32" else 2e-2)


@pytest.mark.parametrize(
    ("band", "kernels", "used"),
    [
        ("everywhere", Kernels(branches=True), {"If"}),
        ("window", Kernels(branches=True), {"Loop"}),
        ("causal", Kernels(branches=True), {"Loop"}),
        ("causal", Kernels(branches=True, causal=True), {"If", "GroupQueryAttention", "Loop"}),
        ("causal window", Kernels(branches=True, causal=True), {"Loop"}),
        ("window", Kernels(), set()),
    ],
)
def test_each_mask_gets_its_kernel(band, kernels, used):
    streamline(model := generated(band, 8), kernels, ignores_padding=True)
    assert operators(model) & {"If", "Loop", "GroupQueryAttention"} == used


@settings(max_examples=60)
@given(st.sampled_from(["everywhere", "window", "causal"]), st.lists(st.integers(1, 400), min_size=2, max_size=2))
def test_a_row_gets_the_same_bits_alone_as_in_any_batch_that_it_may_join(band, lengths):
    """INT8 would turn a difference in the last bit into one that shows."""
    streamline(model := generated(band, 64), Kernels(branches=True, causal=True), ignores_padding=True)
    lengths = lengths if max(lengths) <= LONGEST_PADDED else [max(lengths)] * 2
    inputs = operands(lengths)
    own = lengths[0]
    alone = {name: array[:1, :own] if name == "mask" else array[:1, :, :own] for name, array in inputs.items()}
    np.testing.assert_array_equal(run(model, **inputs)[:1, :, :own], run(model, **alone))


@pytest.mark.parametrize("band", ["everywhere", "window", "causal"])
def test_no_tensor_grows_with_the_square_of_the_length(band, tmp_path):
    def largest_tensor(length):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
        session.run(None, operands([length]))
        events = json.loads(Path(session.end_profiling()).read_text())
        outputs = chain.from_iterable(each["args"].get("output_type_shape", ()) for each in events)
        return max(math.prod(shape) for output in outputs for shape in output.values())

    model = generated(band, 64)
    streamline(model, Kernels(branches=True, causal=runtime_version() >= (1, 28)), ignores_padding=True)
    assert largest_tensor(2048) <= 2.1 * largest_tensor(1024)


def rotated(heads):
    angles = torch.arange(heads.shape[2])[:, None] * torch.logspace(0, -2, WIDTH // 2)
    angles = torch.cat([angles, angles], -1)
    first, second = heads[..., : WIDTH // 2], heads[..., WIDTH // 2 :]
    return heads * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def distances(heads):
    positions = torch.arange(heads.shape[2])
    return (positions[:, None] - positions).abs()


OWN_ATTENTION = {
    "plain": (lambda q, k, v, keys: scaled_dot_product_attention(q, k, v), LINEAR),
    "padded, rotary": (lambda q, k, v, keys: scaled_dot_product_attention(rotated(q), rotated(k), v, keys), LINEAR),
    "causal, shared heads": (
        lambda q, k, v, keys: scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
        LINEAR,
    ),
    "window": (lambda q, k, v, keys: scaled_dot_product_attention(q, k, v, keys & (distances(q) <= 3)), LINEAR),
    "relative bias": (lambda q, k, v, keys: scaled_dot_product_attention(q, k, v, -0.1 * distances(q)), SQUARE),
    "by hand": (
        lambda q, k, v, keys: (q @ k.transpose(-1, -2) / 3).masked_fill(~keys, -1e9).softmax(-1) @ v,
        LINEAR,
    ),
}


class Own(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.projection = attend, torch.nn.Linear(16, 3 * HEADS * WIDTH)

    def forward(self, tokens, mask):
        parts = (each.unflatten(-1, (HEADS, WIDTH)).transpose(1, 2) for each in self.projection(tokens).chunk(3, -1))
        return self.attend(*parts, mask[:, None, None].bool()).transpose(1, 2).flatten(2)


def exported_graph(module):
    tensors, layout = flatten(((torch.randn(2, 5, 16), torch.ones(2, 5, dtype=torch.int64)), {}))
    return export(module, layout, tensors, ["tokens", "mask"], [], Dynamism.ALL).model


@pytest.mark.parametrize("name", OWN_ATTENTION)
@torch.no_grad()
def test_a_users_own_attention_is_fused(name):
    attend, expected_layers = OWN_ATTENTION[name]
    module = Own(attend).eval()
    exported = exported_graph(module)
    for kernels in ALL_KERNELS:
        layers = streamline(model := exported.clone(), kernels, ignores_padding=False)
        assert layers == (expected_layers if kernels.branches else SQUARE)
        assert ("RotaryEmbedding" in operators(model)) == ("rotary" in name and kernels.branches)
        for lengths in ([1], [150, 150], [150, 9, 70]):
            mask = operands(lengths, on_left=True)["mask"]
            tokens = torch.randn(*mask.shape, 16)
            expected = module(tokens, torch.from_numpy(mask))
            np.testing.assert_allclose(run(model, tokens=tokens.numpy(), mask=mask), expected, atol=1e-5)


class PackedMultiHeadAttention(OpRun):
    """By its specification, since only CUDA has a kernel for it."""

    op_domain = "com.microsoft"

    def _run(self, query, key, value, bias, places, starts, num_heads, scale):
        assert (places.dtype, starts.dtype, starts[-1]) == (np.int32, np.int32, len(query))
        is_real = (np.arange(places.shape[1]) < np.diff(starts)[:, None]).ravel()
        assert places.ravel().tolist() == [*np.flatnonzero(is_real), *np.flatnonzero(~is_real)]
        rows = []
        for start, end in pairwise(starts):
            heads = (torch.tensor(each[start:end]).unflatten(1, (num_heads, -1)) for each in (query, key, value))
            joined = scaled_dot_product_attention(*(each.transpose(0, 1) for each in heads), scale=float(scale))
            rows.append(joined.transpose(0, 1).flatten(1))
        return (torch.cat(rows).numpy(),)


@pytest.mark.parametrize("name", ["by hand", "padded, rotary", "window", "plain"])
@pytest.mark.parametrize("runs_on", ["specification", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_attention_that_hides_only_padding_runs_without_it(tmp_path, name, runs_on):
    module = Own(OWN_ATTENTION[name][0]).eval()
    streamline(model := exported_graph(module), Kernels(), ignores_padding=True)
    pack_tokens(model, "mask", through_attention=True)
    if name in ("window", "plain"):
        assert "PackedMultiHeadAttention" not in operators(model)
        return
    assert "MultiHeadAttention" not in operators(model)
    for lengths, on_left in product(([1], [40, 40], [40, 9, 17]), (False, True)):
        mask = operands(lengths, on_left)["mask"]
        inputs = {"tokens": torch.randn(*mask.shape, 16).numpy(), "mask": mask}
        if runs_on == "cuda":
            actual = run_on(usual_target("cuda"), model, tmp_path, **inputs)
        else:
            (actual,) = ReferenceEvaluator(ir.to_proto(model), new_ops=[PackedMultiHeadAttention]).run(None, inputs)
        expected = module(*map(torch.from_numpy, inputs.values())).numpy()
        np.testing.assert_allclose(actual[mask == 1], expected[mask == 1], atol=1e-5)


@pytest.mark.anyio
async def test_on_the_cpu_a_long_row_is_batched_only_with_its_own_length(server, cache, tmp_path):
    shutil.copytree(cache / "bundles" / server.status("embedder")["version"], tmp_path / "m")
    async with service_for(tmp_path / "m", cache) as service:
        engine = service.model.main.executor.main_queue._engine
    lengths = (9, LONGEST_PADDED, LONGEST_PADDED + 1, LONGEST_PADDED + 2)
    rows = [{each.name: np.ones(length, np.int64) for each in engine.spec.inputs} for length in lengths]
    groups = [engine.item(row, padding=True).group for row in rows]
    assert (groups[0] == groups[1], len(set(groups))) == (True, 3)


@pytest.mark.anyio
async def test_the_plain_graph_serves_if_fused_attention_fails_its_check(server, zoo, cache, tmp_path, monkeypatch):
    def wrong(editor, *arguments, right=lowering._multi_head):
        return editor.add("Neg", right(editor, *arguments))

    monkeypatch.setattr(lowering, "_multi_head", wrong)
    shutil.copytree(cache / "bundles" / server.status("embedder")["version"], tmp_path / "m")
    async with service_for(tmp_path / "m", tmp_path / "cache") as service:
        (candidate,) = service.model.main.executor.main.plan.candidates
        assert (candidate.setup.plain_attention, candidate.attention) == (True, AttentionLayers(plain=2))
        served = (await answer(service, tiny.TEXTS)).predictions
    np.testing.assert_allclose(served, server.predict("embedder", tiny.TEXTS), atol=1e-5)
