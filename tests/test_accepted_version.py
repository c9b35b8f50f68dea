"""An edit that the guard has not accepted is never served, however the model comes to be loaded again."""

import shutil

import pytest

from ortserve.bundle.upkeep import prune
from ortserve.cli.export import export_model
from ortserve.config.discovery import Selection
from ortserve.protocols.native.status import describe
from tests.support import tiny
from tests.support.in_process import built_here
from tests.support.server import serving, wait_until
from tests.support.service import answer, factor, fail_for_good, guarded, reload, service_for, settled

pytestmark = pytest.mark.anyio

GUARDED = "source: m.onnx\nrollout: {inputs: 3}"
ROWS = [[1, 2, 3]] * 3
STOPPED = b'ortserve_rollout_stopped{model="m",reason="disagreement"} 1'


@pytest.fixture
def folder(tmp_path):
    tiny.save_scaler(tmp_path / "m/m.onnx", 2)
    return tiny.write_model(tmp_path / "m", GUARDED)


@pytest.fixture
async def refused(folder, cache):
    """The folder, which multiplied by 2, after its edit to 5 was refused."""
    async with service_for(folder, cache) as service:
        tiny.save_scaler(folder / "m.onnx", 5)
        assert "the rollout was stopped" in await guarded(service, folder, ROWS)
    return folder


async def assert_still_refused(service):
    status = describe(service.model)
    assert await factor(service) == 2
    assert (status.state, status.rollout.state, status.warnings) == ("ready", "stopped", [])
    assert "the rollout was stopped" in status.error
    assert STOPPED in service.metrics


async def test_a_refused_edit_stays_refused_after_a_restart(refused, cache):
    async with service_for(refused, cache) as service:
        await assert_still_refused(service)


async def test_a_refused_edit_stays_refused_after_its_model_is_removed_and_added(refused, cache):
    async with service_for(refused, cache) as service:
        service.registry.remove("m")
        assert not await reload(service, refused)
        await assert_still_refused(service)


async def test_pruning_spares_the_accepted_version_until_its_model_is_gone(folder, tmp_path):
    async with service_for(folder, cache := tmp_path / "cache") as service:
        tiny.save_scaler(folder / "m.onnx", 5)
        await guarded(service, folder, ROWS)
    assert "bundle" in {entry.kind for entry in prune(cache, days=0)}
    async with service_for(folder, cache) as service:
        await assert_still_refused(service)
    shutil.rmtree(folder)
    assert "accepted" in {entry.kind for entry in prune(cache, days=0)}


async def test_undoing_the_edit_clears_the_verdict(refused, cache):
    tiny.save_scaler(refused / "m.onnx", 2)
    async with service_for(refused, cache) as service:
        assert (await factor(service), service.model.error) == (2, None)
        assert STOPPED not in service.metrics


async def test_removing_rollout_lets_the_edit_through(refused, cache):
    for config in ("source: m.onnx", GUARDED):
        async with service_for(tiny.write_model(refused, config), cache) as service:
            assert await factor(service) == 5


async def test_an_edit_made_while_the_server_was_down_is_compared_first(folder, cache):
    async with service_for(folder, cache):
        tiny.save_scaler(folder / "m.onnx", 2.001)
    async with service_for(folder, cache) as service:
        assert (service.routes.why_not_ready, service.model.rollout().state) == (None, "shadowing")
        assert (await answer(service, ROWS)).predictions[0][0] == 2
        await settled(service)
        assert await factor(service) == pytest.approx(2.001)
    async with service_for(folder, cache) as service:
        assert await factor(service) == pytest.approx(2.001)


async def test_an_edit_that_does_not_load_leaves_the_accepted_version_serving(folder, cache):
    async with service_for(folder, cache):
        (folder / "m.onnx").write_bytes(b"cut")
    async with service_for(folder, cache) as service:
        assert (await factor(service), service.routes.fatal_error) == (2, None)
        assert "is not an ONNX model" in service.model.error


async def test_a_rollback_is_what_a_restart_goes_back_to(folder, cache):
    config = GUARDED + "\nversions: {v1: {}, v2: {source: v2.onnx, traffic: %s}}"
    tiny.save_scaler(folder / "v2.onnx", 3)
    async with service_for(tiny.write_model(folder, config % 1), cache) as service:
        tiny.save_scaler(folder / "m.onnx", 5)
        assert "the rollout was stopped" in await guarded(service, tiny.write_model(folder, config % 0), ROWS)
    async with service_for(folder, cache) as service:
        await assert_still_refused(service)
        assert await factor(service, version="v2") == 3


async def test_a_built_bundle_that_was_overwritten_is_served_from_its_copy(folder, tmp_path, cache):
    def publish(times):
        tiny.save_scaler(folder / "m.onnx", times)
        export_model(Selection([str(folder)]).entries()[0], {"": built_here(folder, cache)[0]}, tmp_path / "new")
        return shutil.copytree(tmp_path / "new/m", tmp_path / "out/m", dirs_exist_ok=True)

    async with service_for(publish(2), cache) as service:
        await guarded(service, publish(5), ROWS)
    async with service_for(tmp_path / "out/m", cache) as service:
        await assert_still_refused(service)


async def test_a_model_on_pytorch_is_served_from_a_copy_of_its_files(tmp_path, cache):
    config = "source: model.py:build\ninputs: {x: {shape: [3]}}\nrollout: {inputs: 3}"
    async with service_for(
        folder := tiny.write_scaling_module(tmp_path / "m", config, 2), cache, provider="torch"
    ) as service:
        await guarded(service, tiny.write_scaling_module(folder, config, 5), ROWS)
    async with service_for(folder, cache, provider="torch") as service:
        await assert_still_refused(service)


async def test_an_edit_is_not_let_through_by_a_failed_device(folder, cache, monkeypatch):
    async with service_for(folder, cache) as service:
        fail_for_good(service, service.model.main, monkeypatch)
        tiny.save_scaler(folder / "m.onnx", 5)
        await guarded(service, folder)
        assert "cannot be compared with the accepted version" in service.model.load_error


@pytest.mark.slow
def test_a_server_without_the_record_says_so_and_one_with_it_keeps_the_alert(folder, tmp_path):
    options = {"cache": tmp_path / "cache", "env": {"ORTSERVE_WATCH_SECONDS": "0.05"}, "prepared": True}
    with serving(folder, "--watch", "--provider", "cpu", **options) as server:
        assert "no record of a version that `rollout` accepted" in server.status("m")["warnings"][0]
        assert server.metric("ortserve_rollout_unchecked", model="m") == 1
        tiny.save_scaler(folder / "m.onnx", 5)
        wait_until(lambda: server.predict("m", ROWS) and server.status("m")["error"])
    with serving(folder, "--provider", "cpu", **options) as server:
        assert server.predict("m", [[1, 2, 3]]) == [[2, 4, 6]]
        assert server.metric("ortserve_rollout_stopped", model="m", reason="disagreement") == 1
        assert server.metric("ortserve_rollout_unchecked", model="m") == 0
