"""`--allow-control`: loads and unloads by request. A name is only ever looked up among the served folders' models."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ortserve.config.discovery import Location, Selection
from ortserve.errors import NotReadyError, OrtserveError, UnknownModelError, quoted
from ortserve.models.registry import Registry
from ortserve.models.routes import Phase, Routes
from ortserve.storage.downloads import Downloads

log = logging.getLogger(__name__)


class Control:
    def __init__(self, selection: Selection, registry: Registry, downloads: Downloads) -> None:
        """`--model` says what is loaded at the start, and a request may add the others."""
        self._asked = selection if selection.name or selection.task else replace(selection, only=())
        self._registry = registry
        self._downloads = downloads
        self._selection = downloads.local_selection(self._asked)

    def not_loaded(self) -> list[str]:
        names = self._downloads.listed_models(self._asked)
        with suppress(OrtserveError, OSError):
            names += self._selection.locations()
        return [name for name in dict.fromkeys(names) if name not in self._registry.routes.models]

    async def load(self, name: str) -> str | None:
        """Returns why it failed, if it did."""
        registry = self._registry

        def has_outcome(routes: Routes) -> bool:
            return name not in routes.models or not (
                (model := routes.models[name]).phase is Phase.LOADING or model.is_waking
            )

        if problems := await asyncio.to_thread(self._fetch, name):
            return problems[0]
        location = await asyncio.to_thread(self._locate, name)
        log.info("%s: a request asks to load it", name)
        registry.requested[name] = True
        registry.hold(name)  # so that an on-demand model is loaded too
        try:
            registry.apply(name, partial(self._selection.read, name, location))
            await registry.until(lambda routes: routes.is_draining or has_outcome(routes))
        finally:
            registry.release(name)
        if not has_outcome(registry.routes):
            raise NotReadyError("the server is shutting down")
        if not (model := registry.routes.models.get(name)):
            return "it was unloaded meanwhile"
        return model.load_error if model.phase is Phase.SETTLED else None

    async def unload(self, name: str) -> None:
        registry = self._registry
        if name not in registry.routes.models and name not in self._downloads.listed_models(self._asked):
            await asyncio.to_thread(self._locate, name)
        log.info("%s: a request asks to unload it", name)
        registry.requested[name] = False
        registry.remove(name)

    def _fetch(self, name: str) -> list[str]:
        """A store that is down is no problem: the load takes the cached copy, or says that there is none."""
        with suppress(OrtserveError, OSError):
            return self._downloads.refresh(self._asked if self._asked.name else replace(self._asked, only=(name,)))
        return []

    def _locate(self, name: str) -> Location:
        try:
            found = self._selection.locations()
        except (OrtserveError, OSError) as error:
            log.error("cannot read the served folders: %s", error)
            raise NotReadyError("the served folders cannot be read; the log has the cause") from error
        if name not in found:
            raise not_in_folders(name)
        return found[name]


def not_in_folders(name: str) -> UnknownModelError:
    """It names no other, since a key may be limited to some."""
    return UnknownModelError(f"the served folders have no model {quoted(name)}; POST /v2/repository/index lists them")
