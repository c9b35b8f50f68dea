from functools import cache
from unittest import mock

import pytest


@pytest.fixture(scope="package", autouse=True)
def _read_the_operator_library_once():
    """torch.onnx.export parses all of it again for each export, which would be half of these tests' time."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    with mock.patch.object(onnxscript_apis, "get_torchlib_ops", cache(onnxscript_apis.get_torchlib_ops)):
        yield
