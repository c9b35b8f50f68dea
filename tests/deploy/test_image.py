"""The Dockerfile's check of the Level Zero loader, run by the real dpkg on a made-up list of installed packages."""

import os
import shutil
import subprocess

import pytest

from tests.support.zoo import ROOT

NPU = {"intel-level-zero-npu": "1.33.0"}


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="needs dpkg")
@pytest.mark.parametrize(
    ("installed", "refused"),
    [
        (NPU | {"libze1": "1.16.1-1build1"}, "1.16.1-1build1"),
        (NPU | {"libze1": "1.17.2"}, "1.17.2"),
        (NPU, "none"),
        (NPU | {"libze1": "1.27.0-1~24.04~ppa2"}, None),
        (NPU | {"level-zero": "1.17.17"}, None),
        ({"libze1": "1.8.12-1"}, None),
    ],
)
def test_the_build_refuses_an_npu_driver_with_an_old_loader(tmp_path, installed, refused):
    steps = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "").splitlines()
    (check,) = [step.removeprefix("RUN ") for step in steps if "--compare-versions" in step]
    fields = "Status: install ok installed\nArchitecture: all\nMaintainer: none\nDescription: none\n\n"
    (tmp_path / "status").write_text(
        "".join(f"Package: {name}\nVersion: {version}\n{fields}" for name, version in installed.items())
    )
    env = os.environ | {"DPKG_ADMINDIR": str(tmp_path)}
    result = subprocess.run(["sh", "-c", check], env=env, capture_output=True, text=True)
    assert result.returncode == bool(refused), result.stderr
    assert not refused or f"1.17.17 or later, and this image has {refused}." in result.stderr
