"""Graph rewrites, on generated graphs and on the tiny models' exports."""

import re
from itertools import cycle

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.graph.attention import AttentionLayers, Kernels
from ortserve.graph.editing import infer_types
from ortserve.graph.int8 import quantize_per_token
from ortserve.graph.packing import pack_tokens
from ortserve.graph.projections import split_projections
from ortserve.graph.pruning import prune_unread_positions
from ortserve.graph.streamlining import streamline
from ortserve.runtime import offline
from ortserve.runtime.offline import largest_int8_weight, save_for_this_cpu
from tests.support import tiny
from tests.support.networks import run

WIDTH = 16
# Each takes {x} of [batch, length, WIDTH] to {y} of the same shape.
PER_TOKEN = {
    "project": "{y} = MatMul({x}, w)",
    "bias": "{y} = Add(b, {x})",
    "residual": "{y} = Add({x}, x0)",
    "gelu": "{y} = Gelu({x})",
    "norm": "{y} = LayerNormalization({x}, b)",
    "softmax": "{y} = Softmax({x})",
    "turn": "{y}a = Slice({x}, zero, one, last) {y}b = Slice({x}, one, end, last) {y}c = Neg({y}b) "
    "{y} = Concat<axis = 2>({y}c, {y}a)",
    "heads": "{y}a = Reshape({x}, split) {y}b = Softmax({y}a) {y} = Reshape({y}b, join)",
}
MIXING = {
    "softmax over positions": "{y} = Softmax<axis = 1>({x})",
    "centre": "{y}a = ReduceMean({x}, one) {y} = Sub({x}, {y}a)",
    "roll": "{y}a = Slice({x}, zero, one, one) {y}b = Slice({x}, one, end, one) {y} = Concat<axis = 1>({y}b, {y}a)",
    "reverse": "{y} = Slice({x}, last, first, one, last)",
    "attend": "{y}a = Transpose<perm = [0, 2, 1]>({x}) {y}b = MatMul({x}, {y}a) "
    "{y}c = Softmax({y}b) {y} = MatMul({y}c, {x})",
    "swap": "{y}a = Transpose<perm = [1, 0, 2]>({x}) {y}b = Softmax<axis = 0>({y}a) "
    "{y} = Transpose<perm = [1, 0, 2]>({y}b)",
}
STEPS = PER_TOKEN | MIXING


def generated(steps, position):
    body = " ".join(STEPS[step].format(x=f"x{index}", y=f"x{index + 1}") for index, step in enumerate(steps))
    constants = (
        f"int64 at = {{{position}}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64[1] first = {{-9999}}, "
        "int64[1] zero = {0}, int64[1] end = {9999}, "
        f"int64[4] split = {{0, 0, 2, {WIDTH // 2}}}, int64[3] join = {{0, 0, {WIDTH}}}"
    )
    graph = f"g (float[N, L, {WIDTH}] x0) => (float[N, {WIDTH}] y) <{constants}>"
    graph += f" {{ {body} y = Gather<axis = 1>(x{len(steps)}, at) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
    for name, array in {"w": random(WIDTH, WIDTH) / 4, "b": random(WIDTH)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model = ir.from_proto(model)
    infer_types(model)
    return model


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def operators(model, op_type):
    return [node for node in model.graph if node.op_type == op_type]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=6), st.sampled_from([0, -1, 1]), st.integers(2, 5))
def test_pruning_never_changes_an_answer(steps, position, length):
    model, x = generated(steps, position), random(3, length, WIDTH)
    expected = run(model, x0=x)
    prune_unread_positions(model)
    np.testing.assert_allclose(run(model, x0=x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("position", [0, -1])
def test_pruning_reaches_back_to_the_last_operator_that_mixes_positions(position):
    model = generated(["project", "centre", "project", *PER_TOKEN], position)
    prune_unread_positions(model)
    assert [str(node.outputs[0].shape[1]) for node in operators(model, "MatMul")] == ["L", "1", "1"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["project", "bias", "gelu", "residual"]), max_size=3), st.sampled_from([0, 1e-3, 1e4]))
def test_int8_is_close_and_does_not_depend_on_the_batch(steps, loudness):
    model, x = generated(["project", *steps], 0), random(2, 3, WIDTH)
    x[1] *= loudness
    expected = run(model, x0=x)
    quantize_per_token(model, largest_int8_weight())
    assert not operators(model, "MatMul")
    for index, row in enumerate(run(model, x0=x)):
        np.testing.assert_allclose(row, run(model, x0=x[index, None])[0], rtol=1e-6)
        np.testing.assert_allclose(row, expected[index], atol=0.06 * np.abs(expected[index]).max())


@pytest.mark.parametrize("name", ["bert", "roberta", "embedder"])
def test_attention_is_fused_and_tokens_are_packed_without_changing_an_answer(server, cache, name):
    model = ir.load(cache / "bundles" / server.status(name)["version"] / "model.onnx")
    ids = np.array([[2, 9, 30, 14, 3], [2, 11, 3, 1, 1]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).astype(np.int64), "token_type_ids": ids * 0}
    expected = run(model, **inputs)
    assert streamline(model, Kernels(branches=True), ignores_padding=True) == AttentionLayers(linear=2)
    assert not operators(model, "Softmax")
    pack_tokens(model, "attention_mask")
    assert {str(node.outputs[0].shape[1]) for node in operators(model, "MatMul")} <= {"tokens", "1"}
    np.testing.assert_allclose(run(model, **inputs), expected, atol=1e-5)


def parsed(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    infer_types(model := ir.from_proto(model))
    return model


@settings(max_examples=60)
@given(st.lists(st.integers(-12, 8), min_size=2, max_size=2), st.booleans())
def test_splitting_a_projection_never_changes_an_answer(starts, has_bias):
    starts = [start if start >= 0 else min(start, -5) for start in starts]
    cuts = ", ".join(f"int64[1] s{n} = {{{at}}}, int64[1] e{n} = {{{at + 4}}}" for n, at in enumerate(starts))
    graph = f"""g (float[N, L, {WIDTH}] x) => (float[N, L, 4] y) <{cuts}, int64[1] last = {{-1}}> {{
        {"product = MatMul(x, w)  whole = Add(product, b)" if has_bias else "whole = MatMul(x, w)"}
        first = Slice(whole, s0, e0, last)  second = Slice(whole, s1, e1, last)  y = Mul(first, second)
    }}"""
    model, x = parsed(graph, w=random(WIDTH, 12), b=random(12)), random(2, 3, WIDTH)
    expected = run(model, x=x)
    split_projections(model)
    are_apart = abs(starts[0] % 12 - starts[1] % 12) >= 4
    assert len(operators(model, "MatMul")) == (2 if are_apart else 1)
    np.testing.assert_allclose(run(model, x=x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_fusion_is_left_out_where_it_is_timed_slower(tmp_path, monkeypatch, is_slow):
    seconds = cycle([1, 2 if is_slow else 0.5])  # of the nodes apart, and fused
    monkeypatch.setattr(offline, "timeit", lambda run, number: run() and next(seconds))
    kind = f"float[N, L, {WIDTH}]"
    graph = f"g ({kind} x, {kind} z) => ({kind} y) {{ s = Add(x, z)  y = LayerNormalization(s, w, w) }}"
    ir.save(parsed(graph, w=random(WIDTH)), tmp_path / "plain.onnx")
    offline.save_for_this_cpu(tmp_path / "plain.onnx", tmp_path / "saved.onnx")
    assert bool(operators(ir.load(tmp_path / "saved.onnx"), "SkipLayerNormalization")) != is_slow


def test_packed_weights_of_odd_sizes_are_aligned_as_the_kernels_need(tmp_path):
    weights = [np.random.default_rng(0).random(shape, np.float32) for shape in ((3, 501), (501, 7), (7, 1001))]
    graph = "g (float[N, 3] x) => (float[N, 1001] y) { a = MatMul(x, w0)  b = MatMul(a, w1)  y = MatMul(b, w2) }"
    model = onnx.load(tiny.save_onnx(tmp_path / "plain.onnx", graph))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(weights))
    onnx.save(model, tmp_path / "plain.onnx")
    save_for_this_cpu(tmp_path / "plain.onnx", saved := tmp_path / "packed.onnx")
    offsets = re.findall(r"\|(\d+);", str(onnx.load(saved, load_external_data=False)))
    assert [int(offset) % 64 for offset in offsets] == [0, 0, 0]
    session, x = onnxruntime.InferenceSession(saved, providers=["CPUExecutionProvider"]), np.ones((5, 3), np.float32)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.linalg.multi_dot([x, *weights]), rtol=1e-5)
