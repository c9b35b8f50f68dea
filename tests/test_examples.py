"""Each example trains, and its result is served."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from sklearn.datasets import load_digits

from tests.support import tiny
from tests.support.in_process import fill_cache
from tests.support.server import environment, serving
from tests.support.zoo import ROOT

DIGITS = load_digits()


def accuracy(*command):
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return float(re.search(r"([\d.]+)%", result.stdout)[1])


@pytest.mark.slow
def test_fine_tuning(tmp_path, cache, capsys):
    start = tiny.save_text_model(tmp_path / "start", transformers.BertModel, num_hidden_layers=1)
    (tmp_path / "data").write_text("label\ttext\n" + "yes\tit was good\nno\tit was bad\n" * 8)
    arguments = ["train.py", tmp_path / "data", tmp_path / "tuned", "--model", start, "--epochs", 40, "--lr", 0.01]
    with (
        mock.patch("sys.argv", list(map(str, arguments))),
        mock.patch.dict(os.environ, ORTMODULE_FALLBACK_POLICY="FALLBACK_DISABLE"),
    ):
        runpy.run_path(str(ROOT / "examples/finetune/train.py"))
    assert "stage='backward', provider='cpu', reason=None, calls=40" in capsys.readouterr().out
    with serving(tmp_path / "tuned", "--provider", "cpu", prepared=True, cache=cache) as server:
        predictions = server.predict("tuned", ["it was good", "it was bad"], top_k=1)
    assert predictions == [[{"label": label, "score": pytest.approx(1, abs=0.1)}] for label in ("yes", "no")]


@pytest.mark.slow
def test_rollout_under_locust(tmp_path, cache):
    current = tiny.save_text_model(tmp_path / "v1", transformers.BertForSequenceClassification, num_hidden_layers=1)
    model = transformers.BertForSequenceClassification.from_pretrained(current)
    model.classifier.weight.data *= 1.01
    model.save_pretrained(tuned := shutil.copytree(current, tmp_path / "tuned"))
    fill_cache(current, tuned, cache=cache, provider="cpu")
    command = [sys.executable, ROOT / "examples/rollout/run.py", current, tuned, "--rate", "50", "--inputs", "50"]
    env = environment(cache, {"ORTSERVE_PROVIDER": "cpu"})
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    for line in (
        r"traffic: 0.1. Of 100 users: {'v1': \d\d, 'v2': 1?\d}",
        r"traffic: 1. Of 100 users: {'v2': 100}\ntraffic: 0. Of 100 users: {'v1': 100}",
        r"shuffled labels: the rollout was stopped: .* the labels changed",
        r"locust: \d{3,} answers, 0.0% failed",
    ):
        assert re.search(line, result.stdout), result.stdout


@pytest.mark.slow
def test_digits_without_torch(tmp_path, cache):
    without_torch = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0]); assert 'torch' not in sys.modules"
    assert accuracy("-c", without_torch, ROOT / "examples/digits_without_torch/train.py", tmp_path / "out") >= 97
    with serving(tmp_path / "out/digits.onnx", "--provider", "cpu", prepared=True, cache=cache) as server:
        assert np.mean(np.argmax(server.predict("digits", DIGITS.data.tolist()), 1) == DIGITS.target) > 0.99


@pytest.mark.slow
def test_mixture_of_experts(tmp_path, cache):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    assert accuracy(*launcher, ROOT / "examples/moe/train.py", tmp_path / "moe") > 90
    model = runpy.run_path(tmp_path / "moe/model.py")["build"]().eval()
    model.load_state_dict(torch.load(tmp_path / "moe/weights.pt"))
    images = [image[: 1 + index % 8] for index, image in enumerate(DIGITS.images[:100].astype("f"))]
    with serving(tmp_path / "moe", prepared=True, cache=cache) as server:
        served, status = server.predict("moe", [image.tolist() for image in images]), server.status("moe")
    np.testing.assert_allclose(served, [model(torch.tensor(image[None]))[0].detach() for image in images], atol=1e-4)
    assert status["verification"]["batching"]
    assert status["execution"]["provider"] in ("cpu", "openvino")


@pytest.mark.slow
def test_scoring_on_a_local_ray_with_two_workers(tmp_path, cache):
    hooks = "import os, time\n\ndef decode(row):\n    time.sleep(0.0005)\n    return [row[0], os.getpid()]"
    model = tiny.write_model(
        tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx\nprovider: cpu", hooks=hooks
    )
    (tmp_path / "in").mkdir()
    for start in range(0, 32_768, 2048):
        pq.write_table(
            pa.table({"x": [[n, 0, 0] for n in range(start, start + 2048)]}), tmp_path / f"in/{start}.parquet"
        )
    command = [
        sys.executable,
        ROOT / "examples/ray/score.py",
        model,
        tmp_path / "in",
        tmp_path / "out",
        "--column",
        "x",
    ]
    # These keep Ray on loopback. Without that file in HOME, it asks the clouds' metadata addresses where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    env["HOME"] = str(tmp_path)
    result = subprocess.run(command, env=environment(cache, env), capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr[-3000:]
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert sorted((row["x"][0], row["prediction"][0]) for row in rows) == [(n, 2 * n) for n in range(32_768)]
    assert len({row["prediction"][1] for row in rows}) == 2
