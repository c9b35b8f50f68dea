"""Loading and reloading, in process, on real ONNX Runtime."""

import asyncio
import threading

import psutil
import pytest

from ortserve.bundle.upkeep import prune
from ortserve.child import Children
from ortserve.config.discovery import Selection
from ortserve.errors import ConfigError, NotReadyError, RuntimeFailedError, UnauthorizedError, UnknownModelError
from ortserve.models import supervisor
from ortserve.pipeline.call import Call
from ortserve.pipeline.memory import unlimited
from ortserve.runtime import contention
from tests.support import tiny
from tests.support.fakes import until
from tests.support.in_process import NoChildren, built_here, fill_cache
from tests.support.server import wait_until
from tests.support.service import factor, reload, service_for

pytestmark = pytest.mark.anyio


@pytest.fixture
def folder(tmp_path):
    return tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx")


async def test_the_default_model_is_converted_first(tmp_path):
    class Noting(NoChildren):
        def call(self, function, arguments, *rest):
            converted.extend([arguments["name"]] if "name" in arguments else [])
            return super().call(function, arguments, *rest)

    converted = []
    for number, name in enumerate("abcd"):
        tiny.save_scaler(tmp_path / f"models/{name}/{name}.onnx", number + 2)
        tiny.write_model(tmp_path / "models" / name, f"source: {name}.onnx\ndefault: {name == 'd'}")
    async with service_for(tmp_path / "models", tmp_path / "cache", children=Noting):
        assert len(converted) == 4
        assert converted[0].endswith("d.onnx")


async def test_a_model_answers_only_once_it_is_loaded(folder, tmp_path):
    class Held(NoChildren):
        def call(self, *arguments, **options):
            assert go.wait(30)
            return super().call(*arguments, **options)

    go = threading.Event()
    async with service_for(folder, tmp_path / "cache", wait=False, children=Held) as service:
        assert service.routes.why_not_ready == "models are loading"
        with pytest.raises(NotReadyError, match="still loading"):
            await factor(service)
        go.set()
        await until(lambda: not service.routes.why_not_ready)
        assert await factor(service) == 2


async def test_a_reload_takes_over_and_a_broken_one_leaves_the_old_version(folder, cache):
    async with service_for(folder, cache) as service:
        first = service.model.main.id.version
        tiny.save_scaler(folder / "m.onnx", 3)
        assert await reload(service, folder)
        assert await factor(service, version=service.model.main.id.version) == 3
        with pytest.raises(UnknownModelError, match="no version"):
            await factor(service, version=first)
        (folder / "m.onnx").write_text("junk")
        assert not await reload(service, folder)
        assert (service.model.state, await factor(service), "not an ONNX model" in service.model.error) == (
            "ready",
            3,
            True,
        )


async def test_a_waiting_call_is_answered_by_the_version_that_accepted_it(folder, cache):
    tiny.write_model(folder, "source: m.onnx\nbatching: {max_size: 2, max_wait_ms: 60000}")
    async with service_for(folder, cache) as service:
        old = service.model.main
        waiting = asyncio.create_task(factor(service))
        await until(lambda: old.executor.queued_rows)
        tiny.save_scaler(tiny.write_model(folder, "source: m.onnx") / "m.onnx", 3)
        assert await reload(service, folder)
        assert (await factor(service), waiting.done()) == (3, False)
        await old.pipeline.predict(Call([[0, 0, 0]]), unlimited())  # fills the old batch
        assert await waiting == 2


async def test_the_key_is_checked_below_every_protocol(folder, cache):
    async with service_for(folder, cache, api_key="sesame") as service:
        assert service.core.request({b"authorization": b"bearer sesame"}).admit("m") is service.model
        with pytest.raises(UnauthorizedError):
            service.core.request({b"authorization": b"Bearer other"}).admit("m")


def test_name_and_task_are_for_one_model(folder):
    (entry,) = Selection([str(folder)], name="other", task="Embedding").entries()
    assert (entry.name, entry.config.task) == ("other", "embedding")
    with pytest.raises(ConfigError, match="--name is for one model"):
        Selection([str(folder), "org/second"], name="other").entries()
    with pytest.raises(ConfigError, match=r"task: Input should be .*'tensor'"):
        Selection([str(folder)], task="translation").entries()


async def test_a_load_that_hangs_is_stopped_at_load_seconds(folder, tmp_path):
    tiny.write_model(folder, "source: m.onnx", hooks="import time\ntime.sleep(10_000)")
    others = set(psutil.Process().children())
    async with service_for(folder, tmp_path / "cache", children=Children, load_seconds=1) as service:
        assert "load_seconds (1)" in service.model.error
    wait_until(lambda: others.issuperset(psutil.Process().children()))


async def test_pruning_the_cache_spares_a_load_in_progress(folder, tmp_path):
    class Pruning(NoChildren):
        def call(self, *arguments, **options):
            removed.extend(prune(cache, days=0))
            return super().call(*arguments, **options)

    cache, removed = tmp_path / "cache", []
    async with service_for(folder, cache, children=Pruning) as service:
        assert (await factor(service), removed) == (2, [])


@pytest.mark.openvino
@pytest.mark.parametrize(("failing_starts", "trials", "rejected"), [(1, 2, False), (9, 3, True)])
async def test_a_candidate_that_crashed_is_tried_again_at_a_few_starts(
    folder, tmp_path, failing_starts, trials, rejected
):
    class Crashing(NoChildren):
        def call(self, function, arguments, *others, **options):
            if arguments.get("request", {}).get("target", {}).get("provider") == "openvino":
                tried.append(start)
                if start < failing_starts:
                    raise RuntimeFailedError("the device is busy")
            return super().call(function, arguments, *others, **options)

    tried = []
    for start in range(5):  # noqa: B007
        async with service_for(folder, tmp_path / "cache", children=Crashing, provider="auto") as service:
            candidates = service.model.main.executor.main.plan.candidates
    assert (tried, any(each.rejected for each in candidates)) == (list(range(trials)), rejected)


async def test_hooks_that_exit_at_import_fail_the_load_of_a_cached_model(folder, cache, monkeypatch):
    hooks = "import os, sys\nif os.environ.get('MUST_EXIT'): sys.exit('no database')\ndef decode(row): return row"
    fill_cache(tiny.write_model(folder, "source: m.onnx", hooks=hooks), cache=cache, provider="cpu")
    monkeypatch.setenv("MUST_EXIT", "1")
    async with service_for(folder, cache) as service:
        assert service.model.state == "failed"
        assert "importing hooks.py failed: SystemExit: no database" in service.model.error


async def test_a_model_that_is_loaded_after_the_start_is_timed_only_once(folder, tmp_path):
    class Noting(NoChildren):
        def call(self, function, *rest):
            trials.extend([function] if function.endswith(":trial") else [])
            return super().call(function, *rest)

    trials = []
    (tmp_path / "none").mkdir()
    async with service_for(tmp_path / "none", tmp_path / "cache", children=Noting, allow_control=True) as service:
        for _ in range(3):
            assert await reload(service, folder)
            service.registry.remove("m")
    assert len(trials) == 1


async def test_a_converted_model_does_not_wait_for_anothers_conversion(folder, tmp_path):
    class Held(NoChildren):
        def call(self, function, arguments, *rest):
            if arguments.get("name") == "slow.onnx":
                converting.set()
                assert go.wait(30)
            return super().call(function, arguments, *rest)

    converting, go = threading.Event(), threading.Event()
    built_here(folder, tmp_path / "cache")  # converted, but not timed
    async with service_for(tiny.save_scaler(tmp_path / "slow.onnx", 3), tmp_path / "cache", False, Held) as service:
        await until(converting.is_set)
        assert await reload(service, folder)
        assert (await factor(service), service.routes.find("slow").state) == (2, "loading")
        go.set()


async def test_a_plan_from_a_busy_machine_is_replaced_once_the_server_is_idle(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(NoChildren, "machine_is_busy", True)
    monkeypatch.setattr(supervisor, "_RETIME_AFTER_S", (0.05,))
    monkeypatch.setattr(contention, "becomes_idle", lambda seconds: not NoChildren.machine_is_busy)
    async with service_for(folder, tmp_path / "cache") as service:
        first = service.model.main
        assert first.executor.is_provisional
        monkeypatch.setattr(NoChildren, "machine_is_busy", False)
        await until(lambda: service.model.main is not first)
        second = service.model.main
        assert (second.executor.is_provisional, second.id, second.task) == (False, first.id, first.task)
        assert await factor(service) == 2
    async with service_for(folder, tmp_path / "cache") as service:
        assert not service.model.main.executor.is_provisional
