"""`ortserve.load`."""

import asyncio
import pickle
import subprocess
import sys
import time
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


@pytest.mark.anyio
async def test_predict_async_gives_the_same_answers_and_leaves_the_event_loop_free(tmp_path):
    hooks = "import time\ndef decode(row):\n    time.sleep(0.2)\n    return row"
    folder = tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx", hooks=hooks)
    with ortserve.load(folder, provider="cpu") as model:
        calls = asyncio.gather(*(model.predict_async([[number] * 3]) for number in range(8)))
        await asyncio.sleep(0.01)
        assert not calls.done()
        assert await calls == [[[2 * number] * 3] for number in range(8)]
        with pytest.raises(ortserve.OrtserveError, match=r"inputs\[1\]"):
            await model.predict_async([[1, 2, 3], [1]])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.predict_async([[1, 2, 3]] * 5000), 0.05)


def test_a_call_that_meets_a_close_is_answered_or_told_that_the_model_is_closed(tmp_path):
    file = tiny.save_scaler(tmp_path / "m.onnx")

    def slowly():
        time.sleep(0.002)
        yield [1, 2, 3]

    def ask_until_closed(model):
        with pytest.raises(ortserve.OrtserveError, match="the model is closed"):  # noqa: PT012
            while True:
                assert model.predict(slowly()) == [[2, 4, 6]]

    for _ in range(5):
        with ThreadPoolExecutor(8) as pool, ortserve.load(file, provider="cpu") as model:
            asking = [pool.submit(ask_until_closed, model) for _ in range(8)]
            time.sleep(0.02)
        for each in asking:
            each.result()


@pytest.mark.slow
def test_a_fork_while_another_thread_opens_the_model_leaves_the_child_working(tmp_path, cache):
    script = """
import os, pickle, signal, sys, threading, time, ortserve
with ortserve.load(sys.argv[1], provider="cpu") as opened:
    model = pickle.loads(pickle.dumps(opened))
threading.Thread(target=model.predict, args=([[1, 2, 3]],)).start()
time.sleep(0.2)
if not os.fork():
    signal.alarm(30)
    print(model.predict([[1, 2, 3]]), flush=True)
    os._exit(0)
os.wait()
"""
    hooks = "import time\ntime.sleep(0.5)\ndef decode(row): return row"
    folder = tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx", hooks=hooks)
    fill_cache(folder, cache=cache, provider="cpu")
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, timeout=100)
    assert done.stdout == "[[2.0, 4.0, 6.0]]\n", done.stderr
