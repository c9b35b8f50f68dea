"""Whose fault a failed run is. The device's faults are injected."""

import asyncio

import pytest

from ortserve.errors import DeviceFailedError, RunError, TooLargeError
from ortserve.runtime.providers import CPU
from ortserve.runtime.session import Session
from tests.support import faulty_device, tiny
from tests.support.devices import failure
from tests.support.fakes import fake_model, until
from tests.support.faulty_device import DEAD, OUT_OF_MEMORY
from tests.support.in_process import fill_cache
from tests.support.server import error_of, running, wait_until
from tests.support.service import factor, service_for

pytestmark = pytest.mark.anyio


async def test_a_run_that_fails_on_one_input_alone_is_the_callers_fault():
    with fake_model() as model:
        model.runner.fail = lambda rows: 13 in rows and failure("index out of bounds")
        with pytest.raises(RunError, match=r"inputs\[1\]: .*out of bounds"):
            await model.predict([2, 13])
        assert (model.pipeline.fault, await model.predict([2])) == (None, [4])


async def test_a_failure_that_passes_costs_no_request():
    with fake_model() as model:
        model.runner.fail = lambda rows: len(model.runner.batches) == 1 and failure(DEAD)
        assert (await model.predict([2]), model.pipeline.fault) == ([4], None)


async def test_a_batch_that_runs_out_of_memory_is_split_and_a_row_that_does_is_too_large():
    with fake_model() as model:
        model.runner.fail = lambda rows: (len(rows) > 1 or 13 in rows) and failure(OUT_OF_MEMORY)
        assert await model.predict([2, 3, 4, 5]) == [4, 6, 8, 10]
        assert model.runner.batches[0] == [2, 3, 4, 5]
        with pytest.raises(TooLargeError, match="runs out of memory"):
            await model.predict([13])
        assert model.pipeline.fault is None


@pytest.mark.parametrize("message", [DEAD, OUT_OF_MEMORY])
async def test_when_the_known_input_fails_too_no_caller_is_blamed(message):
    with fake_model() as model:
        model.runner.fail = lambda rows: failure(message)
        errors = await asyncio.gather(*(model.predict([2, 3]) for _ in range(5)), return_exceptions=True)
        assert {type(error) for error in errors} == {DeviceFailedError}
        assert message in model.pipeline.fault


@pytest.mark.openvino
async def test_a_model_whose_device_stays_dead_moves_to_its_fallback(tmp_path, cache, monkeypatch):
    config = "source: m.onnx\nprovider: openvino\nfallbacks: [{provider: cpu}]"
    folder, real_run = tiny.write_model(tiny.save_scaler(tmp_path / "m/m.onnx").parent, config), Session.run

    def run(session, inputs):
        if session.target != CPU:
            raise failure(DEAD)
        return real_run(session, inputs)

    async with service_for(folder, cache, provider=None) as service:
        assert service.model.main.executor.main.plan.setup.target.provider == "openvino"
        monkeypatch.setattr(Session, "run", run)
        with pytest.raises(DeviceFailedError):
            await factor(service)
        await until(lambda: not service.routes.why_not_ready)
        assert (await factor(service), service.model.main.executor.main.plan.setup.target) == (2, CPU)


def test_a_dead_device_gives_503_fails_health_is_logged_and_is_reopened(tmp_path, cache):
    file, switch = tiny.save_scaler(tmp_path / "m.onnx"), tmp_path / "switch"
    fill_cache(file, cache=cache, provider="cpu")
    with running(faulty_device.command(switch, file, "--provider", "cpu"), cache=cache) as server:
        switch.write_text("dead")
        refused = server.post("m", [[1, 2, 3]])
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "device_failed")
        for route in ("/health/live", "/health/ready"):
            assert DEAD in error_of(server.http.get(route), 503)
        assert DEAD in server.log
        assert server.metric("ortserve_device_failures_total", model="m") == 1
        switch.write_text("")
        wait_until(lambda: server.http.get("/health/ready").status_code == 200)
        assert (server.predict("m", [[1, 2, 3]]), server.status("m")["error"]) == ([[2, 4, 6]], None)
