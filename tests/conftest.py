import os

import pytest
from hypothesis import settings

from tests.support import zoo as zoo_models
from tests.support.server import serving

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("openvino") and not zoo_models.has_openvino():
        pytest.skip("onnxruntime-openvino is not installed")


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Set TEST_CACHE_DIR to keep the tiny models' bundles between runs, while the converter is not what changes."""
    return os.environ.get("TEST_CACHE_DIR") or tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    zoo_models.fill(folder)
    return folder


@pytest.fixture(scope="session")
def server(zoo, cache):
    with serving(zoo, cache=cache) as running:
        yield running
