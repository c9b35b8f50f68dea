"""The exporter's operator library is read once, and again only when it has changed."""

from unittest import mock

import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib import registration
from torch.onnx._internal._lazy_import import onnxscript_apis
from torch.onnx._internal.exporter._registration import ONNXRegistry

from ortserve.convert.onnx_registry import cached_onnx_registry
from tests.support.wrapping import CPU, assert_runs_like, random, wrap


def test_a_second_export_reads_nothing_and_the_first_leaves_no_translation_behind():
    stock = ONNXRegistry.from_torchlib
    wrap(torch.log1p, provider_options=CPU)(random(2).abs())
    with mock.patch.object(onnxscript_apis, "get_torchlib_ops", side_effect=AssertionError("read again")):
        assert_runs_like(wrap(torch.sin, provider_options=CPU), torch.sin, random(2))
        with cached_onnx_registry():
            registry = ONNXRegistry.from_torchlib(opset_version=torch.onnx._constants.ONNX_DEFAULT_OPSET)
    assert not any(each.is_custom for each in registry.get_decomps(torch.ops.aten.log1p.default))
    assert ONNXRegistry.from_torchlib == stock


def test_an_operator_that_is_loaded_after_an_export_is_found():
    """As when torchvision is imported late: onnxscript has the translation before torch has the operator."""

    @registration.torch_op("ortserve_test::negate", trace_only=True)
    def translation(x):
        return op.Neg(x)

    wrap(torch.sin, provider_options=CPU)(random(2))

    @torch.library.custom_op("ortserve_test::negate", mutates_args=())
    def negate(x: torch.Tensor) -> torch.Tensor:
        return -x

    negate.register_fake(torch.empty_like)
    assert_runs_like(wrap(lambda x: torch.ops.ortserve_test.negate(x), provider_options=CPU), torch.neg, random(2))
