"""The models of one server, and the state that each is in."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, NotReadyError, OrtserveError, UnknownModelError, first_line, quoted
from ortserve.runtime.cpu import usable_cores
from ortserve.serving.loader import Loader
from ortserve.serving.metrics import Metrics
from ortserve.serving.model import ServedModel

log = logging.getLogger(__name__)


@dataclass
class Slot:
    entry: ModelEntry
    model: ServedModel | None = None
    error: str | None = None
    stage: str = "waiting"

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        return "ready" if self.model else "failed" if self.error else "loading"

    def ready_model(self) -> ServedModel:
        if self.model:
            return self.model
        name = self.entry.name
        if self.error:
            raise NotReadyError(f"the model {name!r} failed to load; GET /models/{name} says why")
        raise NotReadyError(f"the model {name!r} is still loading; try again shortly")


class Repository:
    def __init__(self, entries: Sequence[ModelEntry], settings: Settings) -> None:
        self.slots = {entry.name: Slot(entry) for entry in entries}
        self.settings = settings
        self.metrics = Metrics()
        self.pool = ThreadPoolExecutor(usable_cores(), thread_name_prefix="encode")
        self._default = next(
            (slot for slot in self.slots.values() if slot.entry.config.default or len(entries) == 1), None
        )
        self._loader = Loader(settings)
        self._loading: list[threading.Thread] = []
        self._closing = False

    @property
    def settled(self) -> bool:
        return all(slot.state != "loading" for slot in self.slots.values())

    @property
    def ready(self) -> bool:
        return self.settled and not self.broken and any(slot.model for slot in self.slots.values())

    @property
    def broken(self) -> bool:
        """Whether a model that is not optional has failed."""
        return any(slot.error and not slot.entry.config.optional for slot in self.slots.values())

    def start_loading(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called, from a loading thread, each time a model becomes ready or fails."""
        for slot in self.slots.values():
            self.metrics.ready.labels(slot.entry.name).set(0)
            self._loading.append(threading.Thread(target=self._load, args=(slot, on_change), daemon=True))
            self._loading[-1].start()

    def find(self, name: str | None) -> Slot:
        slot = self._default if name is None else self.slots.get(name)
        if slot:
            return slot
        served = ", ".join(self.slots)
        if name is None:
            raise InvalidInputError(f"model: name one of {served}, as in /predict/<model>")
        raise UnknownModelError(f"there is no model {quoted(name)}; this server has {served}")

    def close(self) -> None:
        self._closing = True
        self._loader.close()
        for thread in self._loading:
            thread.join()
        for slot in self.slots.values():
            if slot.model:
                slot.model.close()
        self.pool.shutdown()

    def _load(self, slot: Slot, on_change: Callable[[], None]) -> None:
        name, started = slot.entry.name, time.monotonic()

        def progress(stage: str) -> None:
            slot.stage = stage
            log.info("%s: %s", name, stage)

        try:
            loaded = self._loader.load(slot.entry, progress)
            slot.model = ServedModel(slot.entry, loaded, self.settings, self.metrics, self.pool)
        except Exception as error:
            if self._closing:
                return
            log.debug("%s failed to load", name, exc_info=True)
            slot.error = str(error) if isinstance(error, OrtserveError) else first_line(error)
            if slot.entry.config.optional:
                log.warning("%s is optional, and is not served: %s", name, slot.error)
            else:
                log.error("%s failed to load: %s", name, slot.error)
        else:
            self.metrics.ready.labels(name).set(1)
            for candidate in loaded.plan.candidates:
                if candidate.rejected:
                    log.info("%s: not using %s: %s", name, candidate.target, candidate.verdict)
            if loaded.verification.note:
                log.info("%s: %s", name, loaded.verification.note)
            log.info("%s: ready after %.1f s", name, time.monotonic() - started)
        on_change()
