"""Helpers for tests of `ORTInferenceModule`."""

import copy
from contextlib import contextmanager
from unittest import mock

import onnxruntime
import pytest
import torch
from torch import nn

from ortserve import ConversionError, OpenVINOProviderOptions, ORTInferenceModule

CPU = OpenVINOProviderOptions(provider="cpu")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def wrap(model, **options):
    return ORTInferenceModule(model if isinstance(model, nn.Module) else Function(model), **options)


def assert_runs_like(wrapper, model, *args, **kwargs):
    """The wrapper gives the eval-mode model's answer, and ONNX Runtime computed it."""
    reference = copy.deepcopy(model).eval() if isinstance(model, nn.Module) else model
    expected = reference(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    session = onnxruntime.InferenceSession
    with mock.patch.object(session, "run", autospec=True, side_effect=session.run) as run:
        actual = wrapper(*args, **kwargs)
    assert run.called
    assert wrapper.execution.provider != "torch"
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    return actual


@contextmanager
def counting_exports():
    with mock.patch("torch.export.export", side_effect=torch.export.export) as export:
        yield export


def assert_refused(wrapper, cause, *args, **kwargs):
    with pytest.raises(ConversionError, match=cause):
        wrapper(*args, **kwargs)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
