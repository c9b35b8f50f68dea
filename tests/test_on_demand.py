"""Models that are loaded by a request, and unloaded to make room."""

import asyncio
import os
import shutil
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ortserve.config.server import load_settings
from ortserve.errors import ConfigError, DeadlineError, DeviceFailedError, NotReadyError, UnknownModelError
from ortserve.loading.load import Purpose
from ortserve.models import watcher
from ortserve.models.eviction import Resident, to_unload
from tests.support import networks, tiny
from tests.support import simulation as simulating
from tests.support.fakes import until
from tests.support.in_process import NoChildren
from tests.support.server import error_of, serving, wait_until
from tests.support.service import factor, service_for
from tests.support.simulation import MODEL_BYTES, simulation

ROOM_FOR_TWO = {"load": "on-demand", "max_model_memory": int(2.5 * MODEL_BYTES)}


def test_the_least_recently_used_idle_models_go_and_none_in_vain():
    busy, small, large, recent = (
        Resident("busy", {"CPU": 3}, 0, False),
        Resident("small", {"CPU": 1}, 1, True),
        Resident("large", {"CPU": 4}, 2, True),
        Resident("recent", {"CPU": 2, "GPU.0": 5}, 3, True),
    )

    def chosen(**needed):
        return to_unload([recent, large, small, busy], needed, {"CPU": 10, "GPU.0": 6})

    assert [chosen(CPU=size) for size in (0, 1, 4, 5, 8)] == [[], ["small"], ["large"], ["small", "large"], None]
    assert (chosen(**{"GPU.0": 2}), chosen(**{"GPU.1": 99})) == (["recent"], [])


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9), st.booleans())), st.integers(0, 30))
def test_what_is_chosen_is_enough_and_all_needed(models, needed):
    residents = {str(n): Resident(str(n), {"CPU": size}, *rest) for n, (size, *rest) in enumerate(models)}
    chosen = to_unload(residents.values(), {"CPU": needed}, {"CPU": 30})
    assert (chosen is None) == (sum(size for size, _, idle in models if not idle) + needed > 30)
    left = needed + sum(each.sizes["CPU"] for each in residents.values() if each.name not in (chosen or ()))
    assert chosen is None or left <= 30
    assert all(residents[name].can_unload and left + residents[name].sizes["CPU"] > 30 for name in chosen or ())


@pytest.mark.parametrize(("written", "size"), [("2GB", 2 * 10**9), ("512Mi", 2**29), ("1.5 gib", 3 * 2**29)])
def test_sizes_as_people_write_them(written, size):
    assert load_settings(max_model_memory=written).max_model_memory == size
    with pytest.raises(ConfigError, match="needs a unit"):
        load_settings(max_model_memory="512")


@pytest.fixture
def server():
    with simulation(**ROOM_FOR_TWO, idle_seconds=100) as running:
        for name, source in zip("abc", "234", strict=True):
            running.apply(name, source=source)
        running.settle()
        yield running


def loaded(server):
    return "".join(name for name, model in server.registry.routes.models.items() if model.state == "ready")


def answered(server, name):
    server.wait(1)
    asking = server.start_asking(name)
    server.settle()
    return asking.result()


def test_requests_share_a_load_and_the_least_recently_used_model_makes_room(server):
    assert (loaded(server), server.registry.routes.why_not_ready) == ("", None)
    asking = [server.start_asking("a") for _ in range(3)]
    assert [each.purpose for each in server.loads] == [Purpose.DEMAND]
    server.settle()
    assert [each.result() for each in asking] == [2, 2, 2]
    assert ([answered(server, name) for name in "bac"], loaded(server)) == ([3, 2, 4], "ac")
    answered(server, "b")
    assert b'ortserve_model_thrashes_total{model="b"} 1.0' in server.service.metrics.render()


def test_a_request_that_arrives_during_an_unload_is_answered(server):
    answered(server, "a")
    server.wait(100)
    server.do(server.registry.memory.look)
    assert (loaded(server), bool(server.pending)) == ("", True)
    assert answered(server, "a") == 2


def test_a_model_that_is_held_or_loaded_at_the_start_stays_and_a_waiting_request_has_its_deadline(server):
    server.apply("a", source="2", load="at-start")
    answered(server, "b")
    server.registry.hold("b")
    asking = server.start_asking("c")
    server.settle()
    server.wait(1000)
    server.do(server.registry.memory.look)
    assert loaded(server) == "ab"
    with pytest.raises(DeadlineError, match="waits for memory"):
        asking.result()
    asking = server.start_asking("c")
    server.do(server.registry.release, "b")
    server.settle()
    assert (asking.result(), loaded(server)) == (4, "ac")


def test_a_model_that_is_unloaded_as_its_device_reopens_can_be_loaded_again(server):
    server.apply("b", source="3", load="at-start")
    answered(server, "a")
    server.fail_device(server.registry.routes.find("a").main)
    server.settle()
    assert answered(server, "a") == 2


def load_together(server, names):
    async def load():
        async with server.registry.loaded(list(names), "chain"):
            return loaded(server)

    task = server.loop.create_task(load())
    server.loop.run_until_idle()
    return task


def test_a_chains_members_go_ahead_of_a_load_that_waits_for_one_of_them(server, monkeypatch):
    monkeypatch.setattr(simulating, "MODEL_BYTES", 2 * MODEL_BYTES)
    server.apply("large", source="5")
    server.settle()
    monkeypatch.undo()
    answered(server, "c")
    chain = load_together(server, "ab")
    large = server.start_asking("large")
    server.settle()
    assert (chain.result(), large.result()) == ("ab", 5)


def test_a_chains_member_does_not_wait_for_the_memory_of_another_that_has_grown(server):
    answered(server, "a")
    server.process_bytes = 2 * MODEL_BYTES
    chain = load_together(server, "ab")
    server.settle()
    assert chain.result() == "ab"


def test_models_that_have_grown_are_unloaded(server):
    answered(server, "a")
    answered(server, "b")
    server.process_bytes = 3 * MODEL_BYTES
    server.do(server.registry.memory.look)
    assert loaded(server) == "b"


def test_the_only_loaded_model_stays_although_the_process_has_grown():
    with simulation(load="on-demand", max_model_memory=int(1.5 * MODEL_BYTES)) as server:
        server.apply("a", source="2")
        server.settle()
        answered(server, "a")
        server.process_bytes = 2 * MODEL_BYTES
        server.do(server.registry.memory.look)
        assert loaded(server) == "a"
        server.apply("b", source="3", load="at-start")
        server.settle()
        assert loaded(server) == "b"


def test_models_are_converted_one_at_a_time_and_a_wanted_one_at_once():
    def converting():
        return [work.args[0].entry.name for work, _ in server.pending]

    with simulation(load="on-demand") as server:
        for name in "abc":
            server.apply(name, source="2")
            server.step(-1)
        assert converting() == ["a"]
        server.start_asking("c")
        assert converting() == ["a", "c"]
        server.settle()


class Events(RuleBasedStateMachine):
    names = st.sampled_from("abc")

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.server = self.stack.enter_context(simulation(**ROOM_FOR_TWO, idle_seconds=10, timeout_ms=1e12))
        self.requests, self.troubled = [], set()
        for name in "abc":
            self.edit(name, "2", "on-demand")

    @rule(name=names, source=st.sampled_from("23"), load=st.sampled_from(["on-demand"] * 3 + ["at-start"]))
    def edit(self, name, source, load):
        if load == "at-start":
            self.troubled |= {*"abc"}  # there may be no room left
        self.server.apply(name, source=source, load=load)

    @rule(name=names)
    def remove(self, name):
        self.troubled.add(name)
        self.server.do(self.server.registry.remove, name)

    @rule(name=names)
    def ask(self, name):
        if (model := self.server.registry.routes.models.get(name)) and (model.main or model.is_on_demand):
            self.requests.append((name, self.server.start_asking(name)))

    @precondition(lambda self: self.requests)
    @rule()
    def hang_up(self):
        self.server.do(self.requests.pop()[1].cancel)

    @precondition(lambda self: self.server.pending)
    @rule(which=st.integers(0, 5), outcome=st.sampled_from([{}] * 4 + [{"fails": True}, {"is_gone": True}]))
    def end_some_work(self, which, outcome):
        which %= len(self.server.pending)
        if (
            outcome.get("fails")
            and (arguments := self.server.pending[which][0].args)
            and hasattr(arguments[0], "entry")
        ):
            self.troubled.add(arguments[0].entry.name)
        self.server.step(which, **outcome)

    @rule()
    def end_all_work(self):
        self.server.settle()

    @precondition(lambda self: self.server.loader.made)
    @rule()
    def fail_a_device(self):
        self.troubled.add((version := list(self.server.loader.made)[-1]).entry.name)
        self.server.fail_device(version)

    @rule()
    def be_idle(self):
        self.server.wait(20)
        self.server.do(self.server.registry.memory.look)

    @invariant()
    def no_request_waits_for_nothing_or_fails_without_cause(self):
        for name, request in self.requests:
            assert request.done() or self.server.pending
            if request.done() and (error := request.exception()):
                assert isinstance(error, NotReadyError | UnknownModelError | DeviceFailedError), error
                assert name in self.troubled, error

    @invariant()
    def what_is_routed_is_open_and_loads_on_demand_stay_within_the_limit(self):
        assert not any(each.pipeline.closed for each in self.server.registry.routes.all_versions())
        made = self.server.loader.made.items()
        is_open = [load for version, load in made if not version.pipeline.closed] + self.server.loads
        assert sum(load.purpose is Purpose.DEMAND for load in is_open) <= 2

    def teardown(self):
        self.stack.close()
        for _, request in self.requests:
            request.exception()


TestEvents = Events.TestCase
TestEvents.settings = settings(max_examples=int(os.environ.get("STATE_MACHINE_EXAMPLES", 60)), stateful_step_count=40)


def scalers(folder, *factors):
    for each in factors:
        tiny.write_model(tiny.save_scaler(folder / f"by{each}/m.onnx", each).parent, "source: m.onnx")
    return folder


async def prepared(service):
    await until(lambda: all(each.prepared or each.main for each in service.routes.models.values()))


@pytest.mark.anyio
async def test_loading_again_starts_no_child_and_keeps_its_version_and_every_protocol_waits_for_it(tmp_path):
    code = "async def predict(value, models): return await models['by2'].predict(await models['by3'].predict([value]))"
    tiny.write_model(scalers(tmp_path / "models", 2, 3) / "both", "source: c.py\nuses: [by2, by3]", c=code)
    async with service_for(tmp_path / "models", tmp_path / "cache", load="on-demand", idle_seconds=0.02) as service:
        await prepared(service)
        listed = {each["name"]: each for each in (await service.http.get("/models")).json()["models"]}
        assert [(each["state"], each["task"]) for each in listed.values()][1:] == [("unloaded", "tensor")] * 2
        tiny.save_scaler(tmp_path / "models/by2/m.onnx", 71)
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 1, 1]}
        requests = [
            ("/predict", {"model": "by2", "inputs": [[1, 1, 1]]}, f'"{listed["by2"]["version"]}","predictions":[[2.0'),
            ("/v2/models/by2/infer", {"inputs": [tensor]}, '"data":[2.0'),
            ("/predictions/by2", [1, 1, 1], "[2.0"),
            ("/predict/both", {"inputs": [[1, 1, 1]]}, "[[[6.0"),
            ("/v2/models/by2", None, '"shape":[-1,3]'),
        ]
        with mock.patch.object(NoChildren, "call", side_effect=AssertionError):
            for path, body, expected in requests:
                await until(lambda: service.routes.find("by2").state == "unloaded")
                assert (await service.http.get("/v2/models/by2/ready")).is_success
                assert service.routes.find("by2").state == "unloaded"
                assert expected in (await service.http.request("POST" if body else "GET", path, json=body)).text
        await until(lambda: service.routes.find("by2").state == "unloaded")
        shutil.rmtree(tmp_path / "cache/bundles")
        assert await factor(service, "by2") == 71


@pytest.mark.anyio
async def test_an_edit_of_an_unloaded_model_is_seen_without_reading_every_config(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(watcher, "_SETTLED_NS", 0)
    flags = {"load": "on-demand", "watch": True, "watch_seconds": 0.01}
    async with service_for(scalers(tmp_path, 2, 3), cache, **flags) as service:
        await prepared(service)
        with mock.patch("ortserve.config.discovery.read_model_config", side_effect=AssertionError) as read:
            await asyncio.sleep(0.1)
        before = service.routes.find("by2").summary
        tiny.save_scaler(tmp_path / "by2/m.onnx", 71)
        await until(lambda: service.routes.find("by2").summary != before)
        assert (read.called, await factor(service, "by2")) == (False, 71)


@pytest.mark.slow
def test_memory_is_bounded_and_really_returns_and_a_model_that_cannot_fit_says_so(tmp_path, cache):
    for name, megabytes in (dict.fromkeys("abcde", 30) | {"huge": 210}).items():
        networks.write_heavy(tmp_path / name, megabytes, value=ord(name[0]))
    flags = "--load", "on-demand", "--max-model-memory", "120MB", "--idle-seconds", 8
    with serving(tmp_path, *flags, prepared=True, cache=cache) as server:
        row = [[1] + [0] * 749]
        assert "needs 210 MB of CPU memory, and --max-model-memory allows 120 MB" in error_of(
            server.post("huge", row), 503
        )
        before = psutil.Process(server.process.pid).memory_info().rss
        for name in "abcdeab":
            assert server.predict(name, row) == [[ord(name) * 10_000]]
            assert psutil.Process(server.process.pid).memory_info().rss - before < 165e6
            # A first load may turn out larger than its estimate, and another model then leaves.
            wait_until(lambda: server.http.get("/models").json()["memory"]["CPU"]["used_bytes"] <= 120e6)
            assert server.status(name)["state"] == "ready"  # so that was not for being idle
        assert server.metric("ortserve_model_unloads_total", reason="memory")
        wait_until(lambda: not server.metric("ortserve_model_memory_bytes"))
        assert psutil.Process(server.process.pid).memory_info().rss - before < 55e6
