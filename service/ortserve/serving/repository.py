"""The models of one server, and the state that each is in."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import ConfigError, InvalidInputError, OrtserveError, UnknownModelError, first_line, quoted
from ortserve.runtime.memory import release_unused_memory
from ortserve.serving.loader import Loader
from ortserve.serving.metrics import Metrics
from ortserve.serving.model import ServedModel
from ortserve.serving.slot import Slot

log = logging.getLogger(__name__)

_CLOSE_S = 5  # by then no request is left, so only a stuck stream takes longer


class Repository:
    def __init__(self, entries: Sequence[ModelEntry], settings: Settings) -> None:
        self.slots = {entry.name: Slot(entry) for entry in entries}  # replaced, never edited: readers need no lock
        self.settings = settings
        self.metrics = Metrics()
        self.draining = False
        self._first_loads = set(self.slots)
        self.broken = False  # a model that is not optional failed to load at the start
        self._loader = Loader(settings)
        self._loading: list[threading.Thread] = []
        self._closing = False

    @property
    def settled(self) -> bool:
        """Whether the models that were there at the start have had their first load."""
        return not self._first_loads

    @property
    def unreadiness(self) -> str | None:
        """A model that is added or changed later never takes the others out of service."""
        if self.draining or self.broken:
            return "the server is shutting down"
        if not self.settled:
            return "models are loading"
        return self.fault if any(slot.model for slot in self.slots.values()) else "no model is served"

    @property
    def fault(self) -> str | None:
        """What only a restart will mend."""
        return next(filter(None, (model.fault for slot in self.slots.values() if (model := slot.model))), None)

    @property
    def default_name(self) -> str | None:
        return next((name for name, slot in self.slots.items() if slot.entry.config.default), None)

    def start_loading(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called, from a loading thread, each time a model becomes ready or fails."""

        def load(slot: Slot) -> None:
            self._load(slot, slot.entry, at_start=True)
            if slot.error and not slot.entry.config.optional:
                self.broken = True
            self._first_loads.remove(slot.entry.name)
            on_change()

        self._loading = [threading.Thread(target=load, args=(slot,), daemon=True) for slot in self.slots.values()]
        for thread in self._loading:
            thread.start()

    def find(self, name: str | None) -> Slot:
        slots = self.slots
        if name is None:
            for slot in slots.values():
                if slot.entry.config.default or len(slots) == 1:
                    return slot
            if slots:
                raise InvalidInputError(f"model: name one of {', '.join(slots)}, as in /predict/<model>")
        elif name in slots:
            return slots[name]
        raise UnknownModelError(f"there is no model {quoted(name)}; this server has {', '.join(slots) or 'none'}")

    def reload(self, name: str, read: Callable[[], ModelEntry]) -> bool:
        """Adds or replaces a model, and returns whether that worked. One thread at a time may reload and remove."""
        slot = self.slots.get(name) or Slot(ModelEntry.unread(name))
        self.slots = self.slots | {name: slot}
        try:
            entry = read()
            if entry.config.default and self.default_name not in (None, name):
                raise ConfigError(f"only one model can have `default: true`, and {self.default_name} has")
        except OrtserveError as error:
            self._note_failure(slot, error, at_start=False)
        else:
            self._load(slot, entry, at_start=False)
        release_unused_memory()
        self.metrics.count_reload(name, succeeded=not slot.error)
        return not slot.error

    def remove(self, name: str) -> None:
        slot = self.slots[name]
        self.slots = {other: each for other, each in self.slots.items() if other != name}
        self._retire(slot.swap(None))
        self.metrics.forget(name)
        release_unused_memory()
        log.info("%s: removed", name)

    def close(self) -> bool:
        """Returns whether every thread that runs a model has ended."""
        self._closing = True
        self._loader.close()
        for thread in self._loading:
            thread.join()
        ended = [slot.model.close(_CLOSE_S) for slot in self.slots.values() if slot.model]
        return all(ended)

    def _load(self, slot: Slot, entry: ModelEntry, at_start: bool) -> None:
        name, started = entry.name, time.monotonic()
        self.metrics.ready.labels(name).set(bool(slot.model))

        def progress(stage: str) -> None:
            slot.stage = stage
            log.info("%s: %s", name, stage)

        slot.stage = "waiting"
        try:
            replaces = slot.model.loaded if slot.model else None
            loaded = self._loader.load(entry, progress, while_serving=not at_start, replaces=replaces)
            model = ServedModel(entry, loaded, self.settings, self.metrics)
        except Exception as error:
            if not self._closing:
                self._note_failure(slot, error, at_start)
            return
        self.metrics.announce(model)
        old = slot.swap(model)
        slot.entry, slot.error, slot.stage = entry, None, None
        for candidate in loaded.plan.candidates:
            if candidate.rejected:
                log.info("%s: not using %s: %s", name, candidate.target, candidate.verdict)
        if loaded.verification.note:
            log.info("%s: %s", name, loaded.verification.note)
        log.info("%s: version %s is ready after %.1f s", name, model.version, time.monotonic() - started)
        self._retire(old)

    def _note_failure(self, slot: Slot, error: Exception, at_start: bool) -> None:
        name = slot.entry.name
        log.debug("%s failed to load", name, exc_info=error)
        slot.error, slot.stage = str(error) if isinstance(error, OrtserveError) else first_line(error), None
        self.metrics.ready.labels(name).set(bool(slot.model))
        self.metrics.load_failed.labels(name).set(1)
        if slot.model:
            log.error("%s: version %s stays, because the new one failed: %s", name, slot.model.version, slot.error)
        elif at_start and slot.entry.config.optional:
            log.warning("%s is optional, and is not served: %s", name, slot.error)
        else:
            log.error("%s failed to load: %s", name, slot.error)

    def _retire(self, model: ServedModel | None) -> None:
        while model and model.users:  # each has a deadline
            time.sleep(0.02)
        if model and not model.close(_CLOSE_S):
            log.warning(
                "%s: version %s is still running a batch, and is freed when that ends", model.name, model.version
            )
