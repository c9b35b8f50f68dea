import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import zoo as zoo_models
from tests.support.devices import is_present
from tests.support.server import serving

HARDWARE = {"gpu": ("cuda", "GPU"), "intel_gpu": ("openvino", "GPU"), "npu": ("openvino", "NPU")}

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, one worker converts the shared models and takes every test that needs them."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("zoo" if "zoo" in item.fixturenames else item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("openvino") and not is_present("openvino", "CPU"):
        pytest.skip("onnxruntime-openvino is not installed")
    for marker, device in HARDWARE.items():
        if item.get_closest_marker(marker) and not is_present(*device):
            pytest.skip(f"this machine has no {' '.join(device)} device")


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
    with serving(zoo, cache=cache) as running:
        yield running
