"""A fixture that saves the time torch's tracing spends on bookkeeping. Import it into a conftest.py."""

import gc
from functools import cache

import pytest


@pytest.fixture(autouse=True)
def fast_tracing(monkeypatch):
    from torch._export import utils

    # Tracing makes millions of objects, and by default spends a quarter of its time collecting them. Not restored,
    # since the next test would then pay for the collections that this one saved.
    gc.set_threshold(100_000)
    # torch lists every composite operator 54 times for each export, in case one has been added. Once a test is enough.
    if list_operators := getattr(utils, "_materialize_cpp_cia_ops", None):
        monkeypatch.setattr(utils, "_materialize_cpp_cia_ops", cache(list_operators))
