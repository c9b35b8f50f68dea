"""Helpers for tests of `ORTModule`."""

import copy
from unittest import mock

import onnxruntime
import torch
from torch import nn

from torch_ort import ORTModule, set_seed


def pair(model):
    """The wrapped model, and a twin that stays in PyTorch."""
    return ORTModule(copy.deepcopy(model)), model


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.2), nn.Linear(6, 3))


def assert_same_step(wrapped, twin, *inputs):
    """The same output, gradients and buffers from the same seed, with both passes on ONNX Runtime."""
    results, session = [], onnxruntime.InferenceSession
    method = "run_with_iobinding" if inputs[0].is_cuda else "run"
    with mock.patch.object(session, method, autospec=True, side_effect=getattr(session, method)) as run:
        for model in (wrapped, twin):
            set_seed(1)
            model.zero_grad()
            own = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
            output = model(*own)
            output = getattr(output, "logits", output)
            (output * torch.randn_like(output.contiguous())).mean().backward()
            gradients = {name: each.grad for name, each in model.named_parameters()}
            results.append((output, gradients, [each.grad for each in own], dict(model.named_buffers())))
    assert run.call_count == 2
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
