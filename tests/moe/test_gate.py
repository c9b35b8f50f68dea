import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ort_moe.topKgate import TopKGate, top1gating, top2gating
from tests.support.wrapping import random

RATIOS = {"load_balance": 1, "sparsity_l1": 0.2, "mean_importance": 0.3, "z_loss": 0.4, "ideal_load_balance": 0.5}
LOGS = dict.fromkeys(
    ["gate_entropy", "gate_probability", "gate_routed", "expert_fraction", "expert_routed_fraction"], True
)


def slow_routing(logits, k, factor, real, drop_type):
    """{(place, token): (expert, weight)} for each choice that survives."""
    tokens, count = logits.shape
    capacity = math.inf if factor is None else math.ceil(max(4, min(tokens, k * tokens / count * factor)))
    ranked = [sorted(zip(row.softmax(0).tolist(), range(count), strict=True), reverse=True) for row in logits]
    claims = [(place, token) for place in range(k) for token in range(tokens) if real[token]]
    if drop_type == "routing_weight":
        claims.sort(key=lambda claim: -ranked[claim[1]][claim[0]][0])
    kept, filled = {}, [0] * count
    for place, token in claims:
        weight, expert = ranked[token][place]
        filled[expert] += 1
        if filled[expert] <= capacity:
            kept[place, token] = expert, weight
    totals = [sum(kept.get((place, token), (0, 0))[1] for place in range(k)) for token in range(tokens)]
    return {key: (expert, weight / (totals[key[1]] if k == 2 else 1)) for key, (expert, weight) in kept.items()}


def slow_losses(rows, place, straight_through):
    count, terms = len(rows[0]), []
    for row in rows:
        p, order = row.softmax(0), row.argsort(descending=True)
        open_p = p * (torch.arange(count) != order[0]) / (1 - p[order[0]]) if place else p
        soft = open_p.sqrt() if not place else (row / 2).exp() * (torch.arange(count) != order[0])  # temperature 2
        hard = torch.eye(count)[order[place]] + straight_through * (soft / soft.sum() - (soft / soft.sum()).detach())
        terms.append((open_p, hard, (p / p.norm()).sum(), row.exp().sum().log() ** 2))
    mean, share, sparsity, z = (sum(column) / len(rows) for column in zip(*terms, strict=True))
    losses = [count * (mean * share).sum(), sparsity, count * (mean**2).sum(), z, count * (share**2).sum()]
    return sum(ratio * loss for ratio, loss in zip(RATIOS.values(), losses, strict=True))


@settings(max_examples=80)
@given(
    real=st.lists(st.sampled_from([True, True, True, False]), min_size=1, max_size=40).filter(any),
    count=st.integers(2, 5),
    k=st.sampled_from([1, 2]),
    factor=st.sampled_from([None, 0.5, 1, 1.25]),
    drop_type=st.sampled_from(["cut", "routing_weight"]),
    straight_through=st.booleans(),
    seed=st.integers(0, 999),
)
def test_routing_losses_and_statistics_equal_a_per_token_reference(
    real, count, k, factor, drop_type, straight_through, seed
):
    logits = (random(len(real), count, seed=seed) + torch.arange(count)).double().requires_grad_()
    options = {"straight_through": straight_through, "straight_through_temperature": 2, "second_place_loss_ratio": 0.5}
    options |= {"nonpadding": torch.tensor(real), "token_drop_type": drop_type, "gate_log_req": LOGS}
    routing = (top1gating, top2gating)[k - 1](logits, factor, balance_ratio=list(RATIOS.values()), **options)
    kept = slow_routing(logits, k, factor, real, drop_type)
    for place in range(k):
        experts, weights = zip(*(kept.get((place, token), (-1, 0)) for token in range(len(real))), strict=True)
        assert (routing.experts[place].tolist(), routing.weights[place].tolist()) == (
            list(experts),
            pytest.approx(weights),
        )

    rows = [row for row, is_real in zip(logits, real, strict=True) if is_real]
    loss = sum(share * slow_losses(rows, place, straight_through) for place, share in enumerate([1, 0.5][:k]))
    torch.testing.assert_close(
        *((each, torch.autograd.grad(each, logits)) for each in (routing.loss, loss)), atol=1e-6, rtol=1e-5
    )

    routed = [logits[token] for place, token in kept if place == 0]
    totals = {
        "gate_entropy": sum(-(row.softmax(0) * row.log_softmax(0)).sum().item() for row in rows),
        "gate_probability": sum(row.softmax(0).max().item() for row in routed),
        "gate_routed": len(routed),
        "expert_fraction": [sum(row.argmax().item() == expert for row in rows) for expert in range(count)],
        "expert_routed_fraction": [sum(row.argmax().item() == expert for row in routed) for expert in range(count)],
    }
    for name, total in totals.items():
        assert (routing.log[name] * len(rows)).tolist() == pytest.approx(total, abs=1e-4)


def test_random_dropping_fills_the_capacity_with_any_token():
    torch.manual_seed(0)
    logits = torch.tensor([[1.0, 0]] * 20)
    kept = torch.stack([top1gating(logits, 1, token_drop_type="random").experts[0] == 0 for _ in range(200)])
    assert kept.sum(1).unique().tolist() == [10]
    assert kept.float().mean(0).tolist() == pytest.approx([0.5] * 20, abs=0.15)


def test_gumbel_noise_samples_from_the_probabilities():
    torch.manual_seed(0)
    logits = torch.tensor([[0.6, 0.3, 0.1]] * 5000).log()
    for gating, shares in ((top1gating, [0.6, 0.3, 0.1]), (top2gating, [0, 0.75, 0.25])):
        assert (gating(logits, None, logits_gumbel=1).experts[-1].bincount() / 5000).tolist() == pytest.approx(
            shares, abs=0.03
        )


def test_jitter_scales_the_input_in_training_only():
    gate, x = TopKGate(6, 3, k=1, capacity_factor=None, switch_jitter=0.3), random(50, 6)
    torch.manual_seed(0)
    jittered = x * (0.7 + 0.6 * torch.rand(50, 6))
    torch.manual_seed(0)
    torch.testing.assert_close(gate(x).weights[0], gate.wg(jittered).softmax(1).amax(1))
    torch.testing.assert_close(gate.eval()(x).weights[0], gate.wg(x).softmax(1).amax(1))


def test_eval_drops_nothing_unless_asked():
    for options, dropped in (({}, 0), ({"eval_capacity_factor": 1}, 30)):
        assert (TopKGate(2, 4, k=1, **options).eval()(torch.ones(40, 2)).experts < 0).sum() == dropped


def test_the_gate_keeps_float32_under_autocast():
    with torch.autocast("cpu"):
        assert TopKGate(2, 4)(torch.ones(3, 2).bfloat16()).weights.dtype == torch.float32
