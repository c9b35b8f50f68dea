"""A server's repository and request path in the test's own process."""

import asyncio
from contextlib import closing, contextmanager

from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.serving.calls import Call
from ortserve.serving.lifecycle import Lifecycle
from ortserve.serving.repository import Repository
from ortserve.serving.service import Service
from tests.support.fakes import until
from tests.support.in_process import NoChildren
from tests.support.server import wait_until


@contextmanager
def service_for(folder, cache, wait=True, children=None, **flags):
    settings = Settings(cache_dir=cache, **{"provider": "cpu"} | flags)
    entries = settings.selection([str(folder)]).entries()
    service = Service(Repository(entries, settings))
    with closing(Lifecycle(service.repository, children or NoChildren)) as service.lifecycle:  # for `start_reload`
        service.lifecycle.start_loading(lambda: None)
        wait_until(lambda: service.repository.settled or not wait, 600)
        yield service


async def answer(service, inputs, model="m", key=b"", **fields):
    """As a transport asks for it."""
    context = service.begin(routing_key=key)
    try:
        result = await service.predict(context, Call(inputs, model, **fields))
    finally:
        context.memory.release()
    service.shadow(context)
    return result


async def factor(service, model="m", **fields):
    """Of a model from `tiny.save_scaler`."""
    return (await answer(service, [[1, 1, 1]], model, **fields)).predictions[0][0]


def start_reload(service, folder):
    return service.lifecycle.start_reload(folder.name, lambda: Selection([str(folder)]).entries()[0])


async def guarded(service, folder, *requests):
    """Reloads, and sends these while the guard compares. Returns the model's error."""
    loading = start_reload(service, folder)
    model = service.repository.find("m")
    await until(lambda: model.rollout or not loading.is_alive())
    before = model.deployment
    for inputs in requests:
        assert (await answer(service, inputs)).answered_by == before.id
    await asyncio.to_thread(loading.join, 30)
    assert not loading.is_alive()
    return model.error


def reload(service, folder):
    start_reload(service, folder).join()
    return not service.repository.find(folder.name).error
