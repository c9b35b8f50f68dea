import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from ort_moe import layers, utils
from ort_moe.experts import FFNExpert, MergedFFNExpert
from ort_moe.grids import DistributionGrid
from ort_moe.moe import MixtureOfExpertsES, MixtureOfExpertsFunc
from ort_moe.topKgate import TopKGate
from tests.support.wrapping import CPU, assert_runs_like, counting_exports, random, wrap

GRID = DistributionGrid()


def mixture(k, merged=True, options=None, **gate):
    torch.manual_seed(0)
    experts = MergedFFNExpert(6, 8, 4, GRID) if merged else nn.ModuleList(FFNExpert(6, 8, GRID) for _ in range(4))
    return MixtureOfExpertsFunc(TopKGate(6, 4, GRID, k=k, **gate), experts, GRID, options=options)


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize(("merged", "options"), [(True, None), (False, None), (True, {"checkpoint_experts": True})])
def test_outputs_and_gradients_equal_a_loop_over_tokens(k, merged, options):
    layer, x, real = (
        mixture(k, merged, options, capacity_factor=0.5),
        random(10, 4, 6).requires_grad_(),
        random(10, 4) > -1,
    )
    tokens = x.flatten(0, 1)
    routing, expected = layer.gate(tokens, real), torch.zeros(40, 6)
    assert (routing.experts[:, real.flatten()] < 0).any()
    for place, token in (routing.experts >= 0).nonzero().tolist():
        number, row = routing.experts[place, token], tokens[token]
        answer = layer.moe_experts(row.expand(4, 1, 6))[number, 0] if merged else layer.moe_experts[number](row)
        expected[token] += routing.weights[place, token] * answer
    outputs = layer(x, nonpadding=real).flatten(0, 1), expected
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), [x, *layer.parameters()])) for each in outputs))


def test_memory_is_linear_in_tokens():
    def allocated(tokens):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            mixture(2)(random(tokens, 1, 6)).sum().backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in run.events())

    assert 5 < allocated(10_000) / allocated(1000) < 11


@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_but_padding_gives_zeros_and_a_finite_loss(tokens):
    layer = mixture(2, balance_ratio=[1] * 5)
    assert not layer(random(tokens, 1, 6), nonpadding=torch.zeros(tokens, 1)).any()
    assert utils.get_moe_loss(layer)[0] == 0


def test_with_equal_experts_the_decoder_is_pytorchs():
    ours = layers.TransformerMoEDecoderLayer(6, 2, 8, 0, "gelu", 2, expertslist=[FFNExpert(6, 8)] * 2).eval()
    theirs = nn.TransformerDecoderLayer(6, 2, 8, 0).eval()
    theirs.load_state_dict(ours.state_dict() | ours.moe.moe_experts[0].state_dict(), strict=False)
    for linear in (theirs.linear1, theirs.linear2):
        nn.init.zeros_(linear.bias)
    masks = {
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5),
        "memory_key_padding_mask": torch.eye(2, 3).bool(),
    }
    outputs = [nn.TransformerDecoder(each, 2)(random(5, 2, 6), random(3, 2, 6), **masks) for each in (ours, theirs)]
    torch.testing.assert_close(*outputs)


def test_losses_add_up_and_only_the_chosen_language_counts():
    encoder = layers.LanguageExpertMoEEncoderLayer(6, 2, 8, nexperts=4, nlang_experts=2, distribution_grid=GRID)
    decoder = layers.LanguageExpertMoEDecoderLayer(6, 2, 8, gate=TopKGate(6, 3, gate_log_req={"gate_routed": True}))
    model = nn.ModuleList([encoder, decoder])
    for language in (0, 1):
        decoder(random(2, 2, 6), encoder(random(3, 2, 6), lang_id=language), lang_id=language)
        loss, log, count = utils.get_moe_loss(model, layer_level=True)
        assert loss == sum(each.experts[f"seq2seq{language}"].moe.gate.loss for each in model)
        assert (count, log["gate_routed"], log["gate_routed_l1"]) == (2, 1, 1)
        loss.backward()
    twin = copy.deepcopy(encoder)
    assert (
        sum(map(utils.is_moe_parameter, twin.parameters())),
        sum(map(utils.is_gate_parameter, twin.parameters())),
    ) == (4, 2)
    utils.clear_moe_loss(model)
    assert utils.get_moe_loss(model) == (None, {}, 0)


@pytest.mark.parametrize("option", ["deepspeed_zero_optimization", "nvidia_apex_opt_level", "enable_tutel_cumsum"])
def test_options_that_need_other_libraries_are_refused_by_name(option):
    with pytest.raises(NotImplementedError, match=option):
        layers.TransformerMoEEncoderLayer(6, 2, 8, options={option: {"stage": 2}})


def test_slicing_and_slips_are_refused():
    for make in (MixtureOfExpertsES, lambda: DistributionGrid(expert_slicing_group_size=2)):
        with pytest.raises(NotImplementedError, match="slicing"):
            make()
    with pytest.raises(ValueError, match="merged_expert'"):
        mixture(1, options={"merged_expert": False})
    with pytest.raises(ValueError, match="must hold 4"):
        MixtureOfExpertsFunc(TopKGate(6, 4), MergedFFNExpert(6, 8, 2), GRID)


@pytest.mark.parametrize("provider", [None, CPU], ids=["default", "cpu"])
@pytest.mark.slow
def test_one_graph_routes_by_the_data_at_any_batch_and_length(provider):
    layer = mixture(2 if provider else 1, merged=provider is None)
    layer(random(2, 3, 6))  # leaves a loss behind, as training does
    wrapper = wrap(layer, provider_options=provider)
    with counting_exports() as export:
        for x in (random(3, 5, 6), random(7, 2, 6, seed=1), torch.ones(4, 9, 6), random(1, 1, 6)):
            assert_runs_like(wrapper, layer, x, nonpadding=x[..., 0] > -1)
    assert export.call_count == 1


def test_each_way_of_writing_a_padding_mask_keeps_padding_out_of_the_loss():
    layer, padding, losses = layers.TransformerMoEEncoderLayer(6, 2, 8, 0, nexperts=4), torch.eye(2, 5).bool(), []
    for mask in (padding, *(torch.where(padding, low, 0) for low in (-torch.inf, torch.finfo().min, -1e4)), None):
        layer.eval()(random(5, 2, 6), src_key_padding_mask=mask)
        losses.append(utils.get_moe_loss(layer)[0].item())
    assert losses[:4] == pytest.approx([losses[0]] * 4)
    assert losses[4] != pytest.approx(losses[0])


def test_a_loss_that_reentrant_checkpointing_has_cut_off_is_reported():
    checkpoint(layer := mixture(2).train(), random(5, 2, 6).requires_grad_(), use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        utils.get_moe_loss(layer)
