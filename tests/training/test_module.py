import copy
import logging
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.processes import run_ranks
from tests.support.training import assert_same_step, mlp, pair
from tests.support.wrapping import Function, assert_runs_like, random
from torch_ort import ConversionError, DebugOptions, ORTInferenceModule, ORTModule, set_seed
from torch_ort.optim import FusedAdam


def test_a_loop_with_accumulation_clipping_freezing_and_eval():
    models, histories = pair(mlp()), ([], [])
    for model, history in zip(models, histories, strict=True):
        set_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            model[0].weight.requires_grad_(step < 3)
            optimizer.zero_grad()
            for part in range(2):
                model.train()(random(8, 4, seed=step + part)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            with torch.no_grad():
                history.append(model.eval()(random(8, 4)))
    torch.testing.assert_close((histories[0], models[0].state_dict()), (histories[1], models[1].state_dict()))
    assert models[0][0].weight.grad is None
    assert {(each.stage, each.provider) for each in models[0].placements} == {
        (stage, "cpu") for stage in ("forward", "backward", "inference")
    }


def test_it_passes_for_the_module_and_saves_its_graphs(tmp_path):
    model = mlp()
    wrapped = ORTModule(model, DebugOptions(save_onnx=True, onnx_prefix="my", save_path=str(tmp_path)))
    assert wrapped.module is model
    assert all(ours is theirs for ours, theirs in zip(wrapped.parameters(), model.parameters(), strict=True))
    assert_same_step(wrapped, copy.deepcopy(model), random(5, 4))
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "my_backward_training.onnx",
        "my_torch_exported_training.onnx",
    ]
    assert "Gemm" in {node.op_type for node in onnx.load(tmp_path / "my_torch_exported_training.onnx").graph.node}
    assert copy.deepcopy(wrapped).state_dict().keys() == model.state_dict().keys()
    assert_runs_like(ORTInferenceModule(wrapped), model, random(2, 4))


def test_pytorchs_own_errors_pass_through_and_cause_no_fallback():
    wrapped, twin = pair(nn.Sequential(nn.Embedding(3, 2), nn.Flatten(), nn.Linear(4, 1)))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        wrapped(torch.tensor([[0, 1, 2]]))
    with pytest.raises(IndexError):
        wrapped(torch.tensor([[0, -1]]))
    assert_same_step(wrapped, twin, torch.tensor([[0, 1]]))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.LSTM(3, 2), "LSTM"),
        (lambda: Function(lambda x: (x * 2,) if x.sum() > 0 else (x * 3,)), "Data-dependent"),
        (lambda: Function(lambda x: (torch.special.i0e(x),)), "i0e"),
        (lambda: Function(lambda x: (x.bfloat16().sin().float(),)), "bfloat16"),
    ],
)
def test_what_cannot_run_is_named_in_an_error_or_one_warning(monkeypatch, build, cause):
    model, x = build(), random(2, 3).requires_grad_()
    with pytest.raises(ConversionError, match=cause):
        ORTModule(model)(x)
    monkeypatch.delenv("ORTMODULE_FALLBACK_POLICY")
    wrapped = ORTModule(model)
    with pytest.warns(UserWarning, match=cause) as caught:
        gradients = [torch.autograd.grad(each(x)[0].sum(), x) for each in (wrapped, wrapped, model)]
    torch.testing.assert_close(gradients[0], gradients[2])
    assert sum("falls back" in str(each.message) for each in caught) == 1
    assert (wrapped.placements[0].provider, wrapped.placements[0].calls) == ("torch", 2)


def test_a_graph_that_differs_from_pytorch_is_caught_even_in_tiny_gradients():
    loss, run = ORTModule(nn.Linear(3, 2))(random(2, 3)).sum() * 1e-9, onnxruntime.InferenceSession.run

    def slightly_wrong(*arguments):
        return [each * np.float32(1.01) for each in run(*arguments)]

    with (
        mock.patch.object(onnxruntime.InferenceSession, "run", slightly_wrong),
        pytest.raises(ConversionError, match=r"backward.*differs"),
    ):
        loss.backward()


def test_a_misspelt_policy_is_an_error(monkeypatch):
    monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "DISABLE")
    with pytest.raises(ValueError, match="FALLBACK_DISABLE"):
        ORTModule(mlp())


def _train_in_parallel():
    wrapped, twin = map(nn.parallel.DistributedDataParallel, pair(mlp()))
    for model in (wrapped, twin):
        set_seed(dist.get_rank())
        optimizer = FusedAdam(model.parameters(), eps=1e-2)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(wrapped.state_dict(), twin.state_dict())
    assert [(each.provider, each.calls) for each in wrapped.module.placements] == [("cpu", 3)] * 2
    return wrapped.module[0].weight.detach()


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path):
    first, second = run_ranks(_train_in_parallel, 2, tmp_path)
    assert torch.equal(first, second)
    assert not torch.equal(first, mlp()[0].weight)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        hidden = self.body(x)
        chances = (hidden * 1000).softmax(-1)  # some are 0, so the entropy's gradient is NaN
        return self.first(hidden), self.second(hidden), -(chances * chances.log()).sum()


def test_outputs_that_the_loss_does_not_use_give_no_gradient():
    models = pair(TwoHeads())
    for size, head in ((5, 0), (5, 1), (6, 0), (7, 0)):
        for model in models:
            model.zero_grad()
            model(random(size, 4))[head].square().mean().backward()
        ours, theirs = ([each.grad for each in model.parameters()] for model in models)
        torch.testing.assert_close(ours, theirs)
        assert sum(each is None for each in ours) == 2
    assert {each.provider for each in models[0].placements} == {"cpu"}


@pytest.fixture
def underflow(monkeypatch):
    """On any processor, ONNX Runtime rounds subnormal numbers to 0, as its softmax does without AVX-512."""
    run = onnxruntime.InferenceSession.run

    def flushing(*arguments):
        torch.set_flush_denormal(True)
        try:
            return run(*arguments)
        finally:
            torch.set_flush_denormal(False)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", flushing)


def test_a_gradient_that_is_really_zero_is_kept():
    wrapped = ORTModule(TwoHeads())
    first, second, *_ = wrapped(random(5, 4))
    (first.sum() + 0 * second.sum()).backward()
    assert torch.equal(wrapped.second.weight.grad, torch.zeros(4, 4))
    assert wrapped.body.weight.grad.isfinite().all()


@pytest.mark.usefixtures("underflow")
def test_underflow_in_a_saved_tensor_causes_no_fallback():
    """Only a graph's first call is checked, so one batch holds the hidden layers that all these seeds give."""
    hidden = []
    for seed in (13, 21, 27, 32, 33, 34, 35, 39):
        torch.manual_seed(seed)
        hidden.append(TwoHeads().body(random(5, 4)).detach())
        chances = (hidden[-1] * 1000).softmax(-1)
        assert ((chances > 0) & (chances < torch.finfo().smallest_normal)).any()
    heads, steps = TwoHeads(), []
    heads.body = nn.Identity()
    for model in pair(heads):
        first, second, entropy = model(x := torch.cat(hidden).requires_grad_())
        (first.sum() + 0 * second.sum()).backward()
        steps.append((first, second, entropy, x.grad, [each.grad for each in model.parameters()]))
    torch.testing.assert_close(*steps, equal_nan=True)


@pytest.mark.usefixtures("underflow")
def test_underflow_that_changes_a_result_is_caught():
    with pytest.raises(ConversionError, match=r"forward.*differs"):
        ORTModule(Function(lambda x: x.softmax(-1).log()))(torch.tensor([0.0, -95], requires_grad=True))


@pytest.mark.usefixtures("underflow")
def test_a_wrong_saved_tensor_is_caught_beside_underflow(monkeypatch):
    run = onnxruntime.InferenceSession.run

    def wrong_saved_tensors(*arguments):
        result, *saved = run(*arguments)
        assert saved
        return [result, *(each * np.float32(1.01) for each in saved)]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", wrong_saved_tensors)
    with pytest.raises(ConversionError, match=r"forward.*differs"):
        ORTModule(Function(lambda x: x.softmax(-1).square().sum()))(torch.tensor([0.0, 1, -95], requires_grad=True))


def test_one_kind_of_call_falls_back_alone(monkeypatch):
    monkeypatch.delenv("ORTMODULE_FALLBACK_POLICY")
    wrapped, x = ORTModule(Function(lambda x, peek=False: x * 2 if peek and x.sum() > 0 else x * 3)), random(2, 4)
    with pytest.warns(UserWarning, match="falls back"):
        wrapped(x, peek=True)
    torch.testing.assert_close(wrapped(x, peek=False), x * 3)
    assert [each.provider for each in wrapped.placements] == ["torch", "cpu"]


def test_a_log_call_causes_no_fallback():
    log = logging.getLogger("model")
    assert_same_step(*pair(Function(lambda x: log.warning("here") or x.sin())), random(2, 3))
