"""`ortserve.load`."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ortserve
from tests.support import tiny
from tests.support.in_process import fill_cache
from tests.support.pictures import picture, saved

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def scaler(tmp_path, cache):
    fill_cache(file := tiny.save_scaler(tmp_path / "m.onnx"), cache=cache, provider="cpu")
    return file


@pytest.mark.parametrize("name", ["bert", "embedder", "answerer", "tagger", "resnet", "sequence", "hooked"])
def test_it_gives_exactly_what_the_server_gives(server, zoo, name):
    status = server.status(name)
    with ortserve.load(zoo / name) as model:
        more = {"top_k": 2} if name in ("bert", "resnet") else {}
        assert model.predict(status["example"], **more) == server.predict(name, status["example"], **more)
        assert model.version == status["version"]


def test_an_image_may_be_bytes_or_a_path(server, zoo, tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved(picture()))
    expected = server.http.post("/predict/resnet", content=file.read_bytes()).json()["predictions"]
    with ortserve.load(zoo / "resnet") as model:
        assert model.predict(file) == model.predict([file.read_bytes()]) == expected


def test_it_waits_for_room_and_takes_any_number_of_inputs(scaler, monkeypatch):
    for name, value in {"MAX_QUEUE_BYTES": 2000, "MAX_QUEUE_SECONDS": 1e-9, "MAX_INPUTS": 2}.items():
        monkeypatch.setenv(f"ORTSERVE_{name}", str(value))
    rows = np.arange(9000, dtype=np.float32).reshape(-1, 3)
    with ortserve.load(scaler, provider="cpu") as model, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, [rows] * 4)) == [(rows * 2).tolist()] * 4
        assert model.predict([]) == []
        with pytest.raises(ortserve.OrtserveError, match=r"inputs\[2500\]: x has shape \[1\]"):
            model.predict([*rows[:2500], [1], *rows])
        assert model.predict(iter([(1, 2, 3)])) == [[2, 4, 6]]
    with pytest.raises(ortserve.OrtserveError, match="closed"):
        model.predict(rows)


def test_a_pickle_opens_in_another_process_and_its_forks_without_torch(server, zoo, tmp_path):
    code = """if True:
        import multiprocessing, pickle, sys
        model = pickle.load(sys.stdin.buffer)
        def best(text):
            return model.predict(text)[0][0]["label"]
        first = best("good")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(first, pool.apply(best, ["good"]), "torch" in sys.modules)
    """
    with ortserve.load(zoo / "bert") as model:
        label, pickled = model.predict("good")[0][0]["label"], pickle.dumps(model)
    result = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True, cwd=tmp_path, timeout=60)
    assert result.stdout.decode().split() == [label, label, "False"], result.stderr
    assert len(pickled) < 5000


def test_a_pickle_refuses_to_answer_with_another_model(scaler, cache):
    with ortserve.load(scaler, provider="cpu") as model:
        pickled = pickle.dumps(model)
    fill_cache(tiny.save_scaler(scaler, 3), cache=cache, provider="cpu")
    with pytest.raises(ortserve.OrtserveError, match=f"but was {model.version}"):
        pickle.loads(pickled).predict([[1, 1, 1]])


def test_keywords_are_model_yamls_keys(scaler):
    with pytest.raises(ortserve.OrtserveError, match="the nearest valid one is 'precision'"):
        ortserve.load(scaler, precison="auto")
    with pytest.raises(ortserve.OrtserveError, match="samples"):
        ortserve.load(scaler, provider="cpu", precision="int8")


def test_a_warning_is_logged_even_when_the_model_comes_from_the_cache(tmp_path, cache, logged_warnings):
    code = "import torch\nclass build(torch.nn.Module):\n    forward = lambda self, x: x * 2 if x.shape[1] > 4 else x"
    folder = tiny.write_model(
        tmp_path / "m", "source: model.py:build\ninputs: {x: {shape: [-1]}}\nprovider: cpu", model=code
    )
    fill_cache(folder, cache=cache)
    before = logged_warnings()
    ortserve.load(folder).close()
    assert "other shapes will be refused" in logged_warnings().removeprefix(before)
