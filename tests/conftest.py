import functools
import io
import logging
import os
import random
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from hypothesis import settings

from tests.support import zoo as zoo_models
from tests.support.browser import browser, page  # noqa: F401
from tests.support.devices import is_present
from tests.support.in_process import NoChildren, fill_cache
from tests.support.server import serving
from tests.support.speed import fast_tracing  # noqa: F401

HARDWARE = {
    "gpu": ("cuda", "GPU"),
    "webgpu": ("webgpu", "GPU"),
    "openvino": ("openvino", "CPU"),
    "intel_gpu": ("openvino", "GPU"),
    "npu": ("openvino", "NPU"),
}

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# The models are tiny, and the workers share the cores: more threads would only spin while they wait for one.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, one worker converts the shared models and takes every test that needs them."""
    for item in items:
        if "server" in item.fixturenames or vars(item.module).keys() & {"serving", "running"}:
            item.add_marker(pytest.mark.server)
        group = "released" if item.path.parent.name == "released" else item.path.stem
        if item.path.parent.name == "models":  # those share nothing, or name their own group
            item.add_marker(pytest.mark.slow)
        else:
            item.add_marker(pytest.mark.xdist_group("zoo" if "zoo" in item.fixturenames else group))


@functools.cache
def reaches_the_hub():
    with suppress(Exception):
        return bool(huggingface_hub.model_info("sentence-transformers/all-MiniLM-L6-v2", timeout=20))


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not reaches_the_hub():
        pytest.skip("the Hugging Face hub cannot be reached")
    for marker, device in HARDWARE.items():
        if item.get_closest_marker(marker) and not is_present(*device):
            is_asked_for = item.config.option.markexpr == marker
            (pytest.fail if is_asked_for else pytest.skip)(f"this machine has no {' '.join(device)} device")


@pytest.fixture(autouse=True)
def _seeded():
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Set TEST_CACHE_DIR to keep the tiny models' bundles between runs, while the converter is not what changes."""
    return Path(os.environ.get("TEST_CACHE_DIR") or tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    zoo_models.fill(folder)
    return folder


@pytest.fixture(scope="session")
def server(zoo, cache):
    fill_cache(zoo, cache=cache)
    with serving(zoo, "--grpc-port", 0, cache=cache) as running:
        yield running


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def own_cache(cache, monkeypatch):
    """For `ortserve.load` in the test's own process, where it also builds and tunes."""
    monkeypatch.setenv("ORTSERVE_CACHE_DIR", str(cache))
    monkeypatch.setattr("ortserve.loading.loader.Children", NoChildren)


@pytest.fixture
def logged_warnings(monkeypatch):
    """Returns all that ortserve has logged in this process at the level WARNING or above."""
    handler = logging.StreamHandler(text := io.StringIO())
    handler.setLevel(logging.WARNING)
    monkeypatch.setattr(logging.getLogger("ortserve"), "handlers", [handler])
    return text.getvalue
