"""Loading and unloading by request, with Triton's client."""

import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from ortserve.config.server import load_settings
from ortserve.errors import ConfigError
from tests.support import tiny
from tests.support.in_process import fill_cache
from tests.support.server import serving, wait_until

KEY = {"Authorization": "Bearer sesame"}


def test_control_needs_a_key(monkeypatch):
    monkeypatch.delenv("ORTSERVE_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="--allow-control needs --api-key"):
        load_settings(allow_control=True)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_load_and_unload(tmp_path, cache, workers):
    models = tmp_path / "models"
    for name, factor in (("models/a", 2), ("models/b", 3), ("outside", 2)):
        tiny.save_scaler(tmp_path / f"{name}.onnx", factor)
    fill_cache(models, cache=cache, provider="cpu")
    flags = ("--provider", "cpu", "--model", "a", "--allow-control", "--api-key", "sesame", "--workers", workers)
    with serving(models, *flags, "--watch", cache=cache, env={"ORTSERVE_WATCH_SECONDS": "0.05"}) as server:
        client = triton.InferenceServerClient(server.url.removeprefix("http://"))

        def states():
            return {row["name"]: row["state"] for row in client.get_model_repository_index(KEY)}

        assert server.http.post("/v2/repository/models/a/unload").status_code == 401
        server.http.headers.update(KEY)
        assert states() == {"a": "READY", "b": "UNAVAILABLE"}
        client.load_model("b", KEY)
        assert server.predict("b", [[1, 1, 1]]) == [[3, 3, 3]]

        client.unload_model("a", KEY)
        tiny.save_scaler(models / "a.onnx", 3)  # --watch must not bring it back
        tiny.save_scaler(models / "b.onnx", 2)
        wait_until(lambda: server.predict("b", [[1, 1, 1]]) == [[2, 2, 2]])
        assert (server.post("a", [[1, 1, 1]]).status_code, states()["a"]) == (404, "UNAVAILABLE")
        client.unload_model("b", KEY)
        assert client.is_server_ready()
        client.load_model("a", KEY)
        assert server.predict("a", [[1, 1, 1]]) == [[3, 3, 3]]

        for name in ("../outside", str(tmp_path / "outside.onnx"), "outside", "org/model", ".."):
            with pytest.raises(InferenceServerException, match="404"):
                client.load_model(name.replace("/", "%2F"), KEY)
        for extra in ({"config": "{}"}, {"files": {"file:1/model.onnx": b"graph"}}):
            with pytest.raises(InferenceServerException, match="comes only from its folder"):
                client.load_model("a", KEY, **extra)
        tiny.write_model(models / "broken", "source: missing.onnx")
        with pytest.raises(InferenceServerException, match=r"failed to load: source: missing\.onnx does not exist"):
            client.load_model("broken", KEY)
