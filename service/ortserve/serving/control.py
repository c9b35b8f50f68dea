"""`--allow-control`: loads and unloads by request. A name is only ever looked up among the served folders' models."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

from ortserve.config.discovery import Location, ModelEntry, Selection
from ortserve.errors import NotReadyError, OrtserveError, UnknownModelError, quoted
from ortserve.serving.repository import Repository

log = logging.getLogger(__name__)

_POLL_S = 0.02


class Control:
    def __init__(self, selection: Selection, repository: Repository) -> None:
        """`--model` says what is loaded at the start, and a request may add the others."""
        self._asked = selection if selection.name or selection.task else replace(selection, only=())
        self._repository, self._downloads = repository, repository.loader.downloads
        self._selection = self._downloads.selection(self._asked, fetch=False)

    def not_loaded(self) -> list[str]:
        with suppress(OrtserveError, OSError):
            return [name for name in self._selection.locations() if name not in self._repository.models]
        return []

    async def load(self, name: str) -> str | None:
        """Returns why it failed, if it did."""
        location, repository = await asyncio.to_thread(self._locate, name), self._repository

        def read() -> ModelEntry:
            entry = self._selection.read(name, location)
            for version in entry.versions().values():
                self._downloads.entry(version)  # so that a change in a store counts as one
            return entry

        log.info("%s: a request asks to load it", name)
        with repository.lock:
            repository.requested = repository.requested | {name: True}
            repository.start_reload(name, read)
            model = repository.models[name]
        while model.job and not model.rollout:
            if repository.draining:
                raise NotReadyError("the server is shutting down")
            if repository.models.get(name) is not model:
                return "it was unloaded meanwhile"
            await asyncio.sleep(_POLL_S)
        return None if model.job else model.load_error

    async def unload(self, name: str) -> None:
        repository = self._repository
        if name not in repository.models:
            await asyncio.to_thread(self._locate, name)
        log.info("%s: a request asks to unload it", name)
        with repository.lock:
            repository.requested = repository.requested | {name: False}
            repository.remove(name)

    def _locate(self, name: str) -> Location:
        try:
            found = self._downloads.selection(self._asked).locations()
        except (OrtserveError, OSError) as error:
            log.error("cannot read the served folders: %s", error)
            raise NotReadyError("the served folders cannot be read; the log has the cause") from error
        if name not in found:
            raise UnknownModelError(
                f"the served folders have no model {quoted(name)}; they have {', '.join(found) or 'none'}"
            )
        return found[name]
