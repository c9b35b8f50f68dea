"""A whole server in the test's own process, on the test's event loop."""

from contextlib import asynccontextmanager
from functools import cached_property

import httpx

from ortserve.assembly import Assembly
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.errors import DeviceError
from ortserve.loading.load import Purpose
from ortserve.loading.loader import Loader
from ortserve.models.routes import Phase
from ortserve.pipeline.call import Call
from ortserve.protocols import all_protocols
from ortserve.web.app import App
from tests.support.fakes import until
from tests.support.in_process import NoChildren


class InProcess:
    def __init__(self, assembly):
        self.core, self.registry, self.memory = assembly.service, assembly.registry, assembly.service.memory

    @property
    def routes(self):
        return self.registry.routes

    @property
    def model(self):
        """The present state of the model `m`."""
        return self.routes.find("m")

    @property
    def metrics(self):
        return self.core.metrics.render()

    @cached_property
    def http(self):
        app = App(self.core, all_protocols(self.core))
        return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


@asynccontextmanager
async def service_for(folder, cache, wait=True, children=None, **flags):
    settings = Settings(cache_dir=cache, **{"provider": "cpu", "workers": 1} | flags)
    assembly = Assembly(settings.selection([str(folder)]), settings, children or NoChildren)
    async with assembly.running():
        if wait:
            await assembly.registry.until(lambda routes: routes.has_started)
        yield InProcess(assembly)


async def answer(service, inputs, model="m", key=b"", **fields):
    """As a transport asks for it."""
    with service.core.request({b"x-routing-key": key}) as request:
        result = await request.predict(Call(inputs, model, **fields))
        request.status = 200
    return result


async def factor(service, model="m", **fields):
    """Of a model from `tiny.save_scaler`."""
    return (await answer(service, [[1, 1, 1]], model, **fields)).predictions[0][0]


def start_reload(service, folder):
    service.registry.apply(folder.name, lambda: Selection([str(folder)]).entries()[0])


def fail_for_good(service, version, monkeypatch):
    """The version's device fails, and cannot be reopened."""

    def load(loader, asked):
        if asked.purpose is Purpose.REOPEN:
            raise DeviceError("it is dead")
        return real_load(loader, asked)

    real_load = Loader.load
    monkeypatch.setattr(Loader, "load", load)
    version.executor.devices.failure = "it is dead"
    service.registry._supervisors["m"]._on_device_fault("it is dead")


async def settled(service, name="m"):
    await until(lambda: service.routes.find(name).phase is Phase.SETTLED, timeout_s=60)


async def guarded(service, folder, *requests):
    """Reloads, and sends these while the guard compares. Returns the model's error."""
    start_reload(service, folder)
    await service.registry.until(lambda routes: service.model.phase is not Phase.LOADING)
    before = service.model.main
    for inputs in requests:
        assert (await answer(service, inputs)).answered_by == before.id
    await settled(service)
    return service.model.error


async def reload(service, folder):
    start_reload(service, folder)
    await settled(service, folder.name)
    return not service.routes.find(folder.name).error
