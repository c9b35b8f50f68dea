"""Each lowering of attention, against the plain graph or PyTorch."""

import json
import math
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from ortserve.convert.export import Dynamism, export
from ortserve.convert.structure import flatten
from ortserve.graph.attention import LONGEST_PADDED, AttentionLayers, Kernels, lowering
from ortserve.graph.streamlining import streamline
from ortserve.runtime.ort import runtime_version
from tests.support import tiny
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


@pytest.mark.parametrize("name", OWN_ATTENTION)
@torch.no_grad()
def test_a_users_own_attention_is_fused(name):
    attend, expected_layers = OWN_ATTENTION[name]
    module = Own(attend).eval()
    tensors, layout = flatten(((torch.randn(2, 5, 16), torch.ones(2, 5, dtype=torch.int64)), {}))
    exported = export(module, layout, tensors, ["tokens", "mask"], [], Dynamism.ALL).model
    for kernels in ALL_KERNELS:
        layers = streamline(model := exported.clone(), kernels, ignores_padding=False)
        assert layers == (expected_layers if kernels.branches else SQUARE)
        assert ("RotaryEmbedding" in operators(model)) == ("rotary" in name and kernels.branches)
        for lengths in ([1], [150, 150], [150, 9, 70]):
            mask = operands(lengths, on_left=True)["mask"]
            tokens = torch.randn(*mask.shape, 16)
            expected = module(tokens, torch.from_numpy(mask))
            np.testing.assert_allclose(run(model, tokens=tokens.numpy(), mask=mask), expected, atol=1e-5)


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
