import shutil
from pathlib import Path

import pytest

from tests.support.in_process import fill_cache
from tests.support.server import serving

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """Each text model's evaluation.npz is kept packed, since together they are 3 MB."""
    folder = shutil.copytree(FIXTURES / "bundles", tmp_path_factory.mktemp("released") / "bundles")
    shutil.unpack_archive(FIXTURES / "evaluations.zip", folder)
    return folder


@pytest.fixture(scope="session")
def released(bundles, cache):
    """One server for all the bundles. Its client sends the key."""
    fill_cache(bundles, cache=cache)
    with serving(bundles, "--watch", "--api-key", "key", cache=cache, env={"ORTSERVE_WATCH_SECONDS": "0.2"}) as server:
        server.http.headers["Authorization"] = "Bearer key"
        yield server
