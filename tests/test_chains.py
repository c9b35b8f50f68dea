"""Models that are a function of other served models."""

import asyncio
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from PIL import Image

from ortserve.loading.version import Version
from tests.support import networks, tiny
from tests.support.fakes import until
from tests.support.pictures import saved
from tests.support.saved import refusal
from tests.support.server import error_of, serving
from tests.support.service import reload, service_for
from tests.support.yolo import save_yolo
from tests.support.zoo import ROOT

pytestmark = pytest.mark.anyio

TWICE = """
import asyncio, threading, pydantic
GO = threading.Event()
GO.set()

class Parameters(pydantic.BaseModel):
    copies: int = 1

async def predict(value, models, *, parameters):
    if value == "refused":
        raise ValueError("not that one")
    rows = await models[value if value == "other" else "m"].predict([value] * parameters.copies)
    while not GO.is_set():
        await asyncio.sleep(0.001)
    return await models["m"].predict(rows)
"""


def chain(folder, uses="m", code=TWICE):
    return tiny.write_model(folder, f"source: chain.py:predict\nuses: [{uses}]\noptional: true", chain=code)


@pytest.fixture
def folder(tmp_path):
    tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx")
    chain(tmp_path / "twice")
    return tmp_path


def gate(service):
    return service.routes.find("twice").main.task.own_code._modules["chain"].GO


def counted(service, metric, labels):
    return sum(float(x) for x in re.findall(rf"^ortserve_{metric}{{{labels}.*}} (.+)", service.metrics.decode(), re.M))


async def test_its_calls_share_batches_and_are_counted(folder, cache):
    chain(folder / "outer", "twice", "async def predict(value, models): return await models['twice'].predict([value])")
    async with service_for(folder, cache) as service:
        answer = (await service.http.post("/predict/twice", json={"inputs": [[n, 0, 1] for n in range(40)]})).json()
        assert answer["predictions"] == [[[4 * n, 0, 4]] for n in range(40)]
        (step,) = answer["steps"]
        assert (step["model"], step["version"], step["inputs"]) == (*service.model.main.id, 80)
        assert counted(service, "requests_total", 'model="m",status="200"') == 80
        assert counted(service, "batch_size_count", 'model="m"') < 80
        nested = await service.http.post("/predict/outer", json={"inputs": [[1, 1, 1]]})
        assert nested.json()["predictions"] == [[[[4, 4, 4]]]]
        assert (await service.http.post("/predict/twice?copies=0", json={"inputs": [1]})).json()["predictions"] == [[]]
        assert (await service.http.get("/models/twice")).json()["uses"] == ["m"]


async def test_a_failure_is_its_causes(folder, cache, logged_warnings):
    async def failure(value, status, **parameters):
        body = {"inputs": [[1, 1, 1], value], "parameters": parameters}
        return error_of(await service.http.post("/predict/twice", json=body), status)

    async with service_for(folder, cache) as service:
        assert (await failure([1, 1], 422)).startswith("inputs[1]: m: ")
        assert "not that one" in await failure("refused", 422)
        await failure("other", 500)
        assert "that `uses` does not list" in logged_warnings()
        gate(service).clear()
        await failure([1, 1, 1], 504, timeout_ms=20)
        service.registry.remove("m")
        assert "'m', which is not served now" in await failure([1, 1, 1], 503)
        assert service.memory.used_bytes == 0


async def test_a_request_keeps_its_versions_and_is_never_refused_halfway(folder, cache, monkeypatch):
    async with service_for(folder, cache) as service:
        gate(service).clear()
        asking = asyncio.create_task(service.http.post("/predict/twice", json={"inputs": [[1, 1, 1]]}))
        await until(lambda: counted(service, "requests_total", 'model="m",status="200"'))
        old = service.model.main
        tiny.save_scaler(folder / "m/m.onnx", 10)
        assert await reload(service, folder / "m")
        for version in (old, service.model.main):
            monkeypatch.setattr(version.pipeline.admission, "_seconds_ahead", lambda: 1000)
        error_of(await service.http.post("/predict/twice", json={"inputs": [[1, 1, 1]]}), 429)
        monkeypatch.setattr(service.memory, "limit_bytes", service.memory.used_bytes)
        gate(service).set()
        assert (await asking).json()["predictions"] == [[[4, 4, 4]]]


async def test_a_task_group_fails_like_a_plain_call_and_a_members_bytes_stay_bytes(folder, cache):
    code = """
import asyncio
async def predict(value, models):
    async with asyncio.TaskGroup() as group:
        call = group.create_task(models["m"].predict([value]))
    return call.result()[0]
"""
    (folder / "m/hooks.py").write_text("decode = lambda row: b'%PDF'")
    chain(folder / "twice", code=code)
    async with service_for(folder, cache) as service:
        post = partial(service.http.post, "/predict/twice", headers={"accept": "application/pdf"})
        assert (await post(json={"inputs": [[1, 1, 1]]})).content == b"%PDF"
        error_of(await post(json={"inputs": [[1]]}), 422)


async def test_chains_whose_members_fit_only_in_turn_are_all_answered(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(Version, "sizes", property(lambda self: {"CPU": 10**8 * len(self.manifest.graphs)}))
    monkeypatch.setattr("ortserve.assembly.resident_memory", lambda: 0)
    for module in ("loader", "version"):
        monkeypatch.setattr(f"ortserve.loading.{module}.weight_sizes", lambda *_: {"CPU": 10**8})
    code = "async def predict(value, models): return [await each.predict([value]) for each in models.values()]"
    for name in "abcd":
        tiny.write_model(tiny.save_scaler(tmp_path / name / "m.onnx").parent, "source: m.onnx")
    for name in ("ab", "cd", "abc"):
        chain(tmp_path / name, ", ".join(name), code)
    async with service_for(tmp_path, cache, load="on-demand", max_model_memory="270MB", timeout_ms=20_000) as service:
        asking = (service.http.post(f"/predict/{name}", json={"inputs": [[1, 1, 1]]}) for name in ("ab", "cd", "abc"))
        *fitting, too_large = await asyncio.gather(*asking)
    assert [each.json()["predictions"] for each in fitting] == [[[[[2, 2, 2]]] * 2]] * 2
    assert "cannot have all its models loaded: it needs 300 MB" in error_of(too_large, 503)


async def test_a_missing_member_and_a_circle_fail_at_load(folder, cache):
    for name, uses in (("lacking", "m, absent"), ("a", "b"), ("b", "twice, a")):
        chain(folder / name, uses)
    chain(folder / "plain", code="def predict(value, models): ...")
    async with service_for(folder, cache) as service:
        errors = {name: model.error for name, model in service.routes.models.items() if model.state == "failed"}
    assert errors.keys() == {"lacking", "a", "b", "plain"}
    assert "no model 'absent'" in errors["lacking"]
    assert "a -> b -> a" in errors["a"]
    assert "async def predict(value, models)" in errors["plain"]
    assert "only `ortserve serve` runs" in refusal(folder / "twice")


def test_the_example_classifies_each_crop(tmp_path, cache):
    shutil.copytree(ROOT / "examples/detect_and_classify", folder := tmp_path / "models")
    save_yolo(folder / "detector/best.onnx")
    tiny.write_model(folder / "detector", "source: best.onnx")
    nodes = "means = GlobalAveragePool(pixels)  y = Flatten(means)"
    tiny.save_onnx(folder / "classifier/m.onnx", f"g (float[N, 3, 8, 8] pixels) => (float[N, 3] y) {{ {nodes} }}")
    image = "image: {resize: [8, 8], mean: [0, 0, 0], std: [1, 1, 1]}"
    tiny.write_model(folder / "classifier", f"source: m.onnx\nlabels: [red, green, blue]\n{image}")
    photo = Image.new("RGB", (640, 320), "red")
    photo.paste("blue", (400, 0, 640, 320))
    with serving(folder, "--provider", "cpu", prepared=True, cache=cache) as server:
        answer = server.http.post("/predict/objects?threshold=0.5", content=saved(photo)).json()
        kinds = [(each["label"], each["kind"]) for each in answer["predictions"][0]]
        assert kinds == [("cat", "red"), ("dog", "red"), ("cat", "blue")]
        assert [(each["model"], each["inputs"]) for each in answer["steps"]] == [("detector", 1), ("classifier", 3)]
        assert server.metric("ortserve_requests_total", model="classifier", status="200") == 1
        assert "not a readable image" in error_of(server.http.post("/predict/objects", content=b"\0text"), 422)


@pytest.mark.slow
def test_chains_in_different_workers_take_turns_at_loading_their_members(tmp_path, cache):
    code = "async def predict(value, models): return [await each.predict([value]) for each in models.values()]"
    for name in "abcdef":
        networks.write_heavy(tmp_path / name, megabytes=30, value=ord(name))
    for name in ("ab", "cd", "ef", "abcdef"):
        chain(tmp_path / name, ", ".join(name), code)
    flags = "--provider", "cpu", "--load", "on-demand", "--max-model-memory", "170MB", "--workers", 2
    with serving(tmp_path, *flags, prepared=True, cache=cache) as server, ThreadPoolExecutor(6) as pool:
        row = [[1] + [0] * 749]
        names = ["ab", "cd", "ef"] * 4
        for name, answer in zip(names, pool.map(lambda name: server.predict(name, row), names), strict=True):
            assert answer == [[[[ord(member) * 10_000]] for member in name]]
        assert "cannot have all its models loaded" in error_of(server.post("abcdef", row), 503)
