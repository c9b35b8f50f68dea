"""`--allow-control`: loads and unloads by request. A name is only ever looked up among the served folders' models."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ortserve.config.discovery import Location, Selection
from ortserve.errors import NotReadyError, OrtserveError, UnknownModelError, quoted
from ortserve.serving.lifecycle import Lifecycle

log = logging.getLogger(__name__)

_POLL_S = 0.02


class Control:
    def __init__(self, selection: Selection, lifecycle: Lifecycle) -> None:
        """`--model` says what is loaded at the start, and a request may add the others."""
        self._asked = selection if selection.name or selection.task else replace(selection, only=())
        self._lifecycle, self._repository = lifecycle, lifecycle.repository
        self._downloads = lifecycle.loader.downloads
        self._selection = self._downloads.local_selection(self._asked)

    def not_loaded(self) -> list[str]:
        names = self._downloads.listed_models(self._asked)
        with suppress(OrtserveError, OSError):
            names += self._selection.locations()
        return [name for name in dict.fromkeys(names) if name not in self._repository.models]

    async def load(self, name: str) -> str | None:
        """Returns why it failed, if it did."""
        lifecycle, repository = self._lifecycle, self._repository
        if problems := await asyncio.to_thread(self._fetch, name):
            return problems[0]
        location = await asyncio.to_thread(self._locate, name)
        log.info("%s: a request asks to load it", name)
        with lifecycle.lock:
            lifecycle.requested = lifecycle.requested | {name: True}
            lifecycle.start_reload(name, partial(self._selection.read, name, location))
            model = repository.models[name]
        while model.job and not model.rollout:
            if repository.draining:
                raise NotReadyError("the server is shutting down")
            if repository.models.get(name) is not model:
                return "it was unloaded meanwhile"
            await asyncio.sleep(_POLL_S)
        return None if model.job else model.load_error

    async def unload(self, name: str) -> None:
        lifecycle, repository = self._lifecycle, self._repository
        if name not in repository.models and name not in self._downloads.listed_models(self._asked):
            await asyncio.to_thread(self._locate, name)
        log.info("%s: a request asks to unload it", name)
        with lifecycle.lock:
            lifecycle.requested = lifecycle.requested | {name: False}
            lifecycle.remove(name)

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
            raise UnknownModelError(
                f"the served folders have no model {quoted(name)}; they have {', '.join(found) or 'none'}"
            )
        return found[name]
