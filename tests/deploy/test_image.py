"""The Dockerfile's checks of drivers, run by the real dpkg on a made-up list of installed packages."""

import os
import shutil
import subprocess

import pytest

from tests.support.zoo import ROOT

NPU = {"intel-level-zero-npu": "1.33.0"}


pytestmark = pytest.mark.skipif(not shutil.which("dpkg-query"), reason="needs dpkg")


def checked(folder, installed, mention):
    steps = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "").splitlines()
    (check,) = [step.removeprefix("RUN ") for step in steps if "--compare-versions" in step and mention in step]
    fields = "Status: install ok installed\nArchitecture: all\nMaintainer: none\nDescription: none\n\n"
    (folder / "status").write_text(
        "".join(f"Package: {name}\nVersion: {version}\n{fields}" for name, version in installed.items())
    )
    env = os.environ | {"DPKG_ADMINDIR": str(folder)}
    return subprocess.run(["sh", "-c", check], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(("version", "refused"), [("22.3.6-1+deb12u2", True), ("25.0.7-2", False), (None, False)])
def test_the_build_refuses_a_mesa_that_is_too_old_for_webgpu(tmp_path, version, refused):
    result = checked(tmp_path, {"mesa-vulkan-drivers": version} if version else {}, "Mesa")
    assert (result.returncode, "BASE_IMAGE" in result.stderr) == (refused, refused)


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
    result = checked(tmp_path, installed, "NPU")
    assert result.returncode == bool(refused), result.stderr
    assert not refused or f"1.17.17 or later, and this image has {refused}." in result.stderr
