"""`--keys-file`: what each caller may use and see, and its share of a busy model."""

import asyncio
import re
from dataclasses import dataclass

import httpx
import pytest
import tritonclient.grpc

from ortserve.batching.queue import Limits, RowQueue
from ortserve.config.keys import parse_keys
from ortserve.errors import ConfigError, OverloadedError
from ortserve.pipeline.memory import MemoryBudget, Reservation
from tests.support import tiny
from tests.support.fakes import fake_model, until
from tests.support.server import error_of, serving, wait_until
from tests.support.service import service_for

KEYS = """
search: {key: s-key, models: [mine, chained]}
Slow-Team: {KEY: "007", models: mine, inputs_per_second: 0.01}
operations: {key: o-key, control: true}
"""
ROW = {"inputs": [[1, 1, 1]]}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def folder(tmp_path):
    for name in ("mine", "secret"):
        tiny.write_model(tiny.save_scaler(tmp_path / "models" / name / "m.onnx").parent, "source: m.onnx")
    code = "async def predict(value, models): return await models['secret'].predict([value])"
    tiny.write_model(tmp_path / "models/chained", "source: c.py\nuses: secret", c=code)
    (tmp_path / "keys.yaml").write_text(KEYS, "utf-8-sig")
    return tmp_path


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected a line for each caller"),
        ("a: hunter2", "caller 1: expected"),
        ("a: {key: hunter2", "is not valid YAML"),
        ("a: {key hunter2}", "expected only the fields"),
        ("a: {key: [hunter2]}", "a.key"),
        ("a: {key: hunter2, models: }", "write .. for none"),
        ("a: {key: hunter2}\nb: {key: hunter2}", "a and b have the same key"),
        ("a: {models: [x]}", "a.key: Field required"),
    ],
)
def test_a_broken_file_is_explained_without_quoting_a_key(text, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        parse_keys(text.encode())
    assert "hunter2" not in str(error.value)


@pytest.mark.anyio
async def test_no_route_tells_a_caller_of_other_models(folder, cache):
    async with service_for(folder / "models", cache, keys_file=folder / "keys.yaml", allow_control=True) as service:
        http = service.http
        assert (await http.post("/predict/chained", json=ROW, headers=bearer("o-key"))).is_success
        paths = (await http.get("/openapi.json", headers=bearer("o-key"))).json()["paths"]
        assert "/predict/secret" in paths
        for path, methods in (paths | {"/openapi.json": ["get"]}).items():
            for method in methods if not re.search("mine|secret|chained", path) else ():
                answers = []
                for name in ("secret", "absent", *["chained"] * ("repository" not in path)):
                    body = {"model": name, "inputs": [[1, 1, 1]]} if path == "/predict" else {}
                    response = await http.request(method, path.format(model=name), json=body, headers=bearer("s-key"))
                    answers.append((response.status_code, response.text.replace(repr(name), "'?'")))
                    assert not re.search("secret|chained|operations", answers[-1][1]), path
                assert path == "/metrics" or len(set(answers)) == 1, path
        assert (await http.post("/predict", json=ROW, headers=bearer("s-key"))).json()["model"] == "mine"
        assert (
            "control: true"
            in error_of(await http.post("/predict", json=ROW), 401)
            + (await http.post("/v2/repository/models/mine/unload", headers=bearer("s-key"))).text
        )
        assert (await http.post("/v2/repository/models/mine/unload", headers=bearer("o-key"))).is_success
        assert (await http.get("/metrics")).status_code == 401
        usage = (await http.get("/metrics", headers=bearer("o-key"))).text
        for caller, model in (("operations", "chained"), ("operations", "secret"), ("search", "mine")):
            assert f'ortserve_caller_inputs_total{{caller="{caller}",model="{model}"}} 1.0' in usage


@pytest.mark.anyio
async def test_a_model_that_a_caller_cannot_reach_is_logged(folder, cache, logged_warnings):
    (folder / "keys.yaml").write_text("search: {key: s-key, models: [mien, chained]}")
    async with service_for(folder / "models", cache, keys_file=folder / "keys.yaml"):
        assert "search may use the model 'mien', which is not served now" in logged_warnings()
        assert "cannot use the chain chained unless it may use all of secret" in logged_warnings()


@pytest.mark.parametrize("workers", [pytest.param(2, marks=pytest.mark.slow), 1])
def test_keys_rates_and_loads_on_demand_hold_on_a_real_server(folder, cache, workers):
    def status(key, model="mine"):
        return httpx.post(f"{server.url}/predict/{model}", json=ROW, headers=bearer(key)).status_code

    flags = "--keys-file", folder / "keys.yaml", "--workers", workers, "--metrics-port", 0, "--grpc-port", 0
    more = "--provider", "cpu", "--load", "on-demand", "--idle-seconds", 0.1, "--log-format", "json"
    with serving(folder / "models", *flags, *more, prepared=True, cache=cache) as server:
        assert [status("007") for _ in range(6)] == [200] + [429] * 5
        assert [status(*each) for each in (("s-key",), ("s-key", "secret"), ("wrong",))] == [200, 404, 401]
        with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
            assert [each.name for each in client.get_model_repository_index(bearer("s-key")).models] == ["mine"]
            assert [client.is_model_ready("secret", headers=bearer(key)) for key in ("s-key", "o-key")] == [0, 1]
            tensor = tritonclient.grpc.InferInput("x", [1, 3], "FP32")
            tensor.set_data_from_numpy(tiny.np.ones((1, 3), "float32"))
            assert client.infer("secret", [tensor], headers=bearer("o-key")).as_numpy("y").sum() == 6
            with pytest.raises(tritonclient.grpc.InferenceServerException, match="NOT_FOUND"):
                client.infer("secret", [tensor], headers=bearer("s-key"))

        metrics = f"http://127.0.0.1:{server.wait_for_log(r'metrics are on port ([0-9]+)')[1]}/metrics"
        wait_until(
            lambda: 'ortserve_caller_tokens_total{caller="Slow-Team",model="mine"} 1.0' in httpx.get(metrics).text
        )
        wait_until(lambda: 'ortserve_model_loaded{model="mine"} 0.0' in httpx.get(metrics).text)
        assert re.search(r'"caller": ?"search", ?"inputs": ?1, ?"tokens": ?1', server.log)
        (folder / "keys.yaml").write_text("search: {key: new-key")
        wait_until(lambda: "ortserve_keys_file_broken 1.0" in httpx.get(metrics).text)
        assert status("s-key") == 200
        (folder / "keys.yaml").write_text("search: {key: new-key}")
        wait_until(lambda: {status("s-key") for _ in range(6)} == {401})
        assert status("new-key", "chained") == 200
        assert "new-key" not in server.log


@dataclass(eq=False)
class Row:
    name: str
    length: int = 1
    group: None = None
    most_rows: int = 99
    taken: bool = False


def test_callers_take_turns_at_batches_which_the_others_fill_up():
    queue = RowQueue(lambda row: True)
    for caller in "f" * 20 + "aaab":
        queue.add([Row(caller)], caller)
    assert ["".join(row.name for row in queue.take(Limits(4, 4), 4)) for _ in range(3)] == ["ffff", "aaab", "ffff"]


@pytest.mark.anyio
async def test_beside_a_flood_a_light_caller_is_neither_refused_nor_kept_waiting():
    with fake_model(max_queue_seconds=0.1) as model:
        holding = await model.hold()
        flood = [asyncio.create_task(model.predict([1], caller="flood")) for _ in range(500)]
        await until(lambda: model.queue.depth + sum(each.done() for each in flood) == 500)
        light = [asyncio.create_task(model.predict([2], caller="light")) for _ in range(8)]
        await asyncio.sleep(0)
        model.runner.go.set()
        assert await asyncio.gather(*light) == [[4]] * 8
        outcomes = await asyncio.gather(holding, *flood, return_exceptions=True)
        assert sum(isinstance(each, OverloadedError) for each in outcomes) > 350
        assert sum(batch.count(2) for batch in model.runner.batches[:6]) == 8


def test_floods_leave_memory_for_other_callers():
    def reserved(caller):
        memory = Reservation(budget)
        memory.caller = caller
        try:
            memory.grow(2**20)
        except OverloadedError:
            return False
        return True

    budget = MemoryBudget(2**27)
    assert [0 < sum(reserved(caller) for _ in range(200)) < 70 for caller in ("one", "other")] == [True, True]
    assert reserved("light")
