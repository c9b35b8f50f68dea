"""The models of one server, and the state that each is in."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from ortserve.child import Children
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import ConfigError, InvalidInputError, OrtserveError, UnknownModelError, first_line, quoted
from ortserve.runtime.memory import release_unused_memory
from ortserve.serving.deployment import Deployment
from ortserve.serving.loader import Loader, LoadJob
from ortserve.serving.metrics import Metrics
from ortserve.serving.served_model import ServedModel

log = logging.getLogger(__name__)

_CLOSE_S = 5  # by then no request is left, so only a stuck stream takes longer


class Repository:
    def __init__(self, entries: Sequence[ModelEntry], settings: Settings, children: Children | None = None) -> None:
        self.models = {
            entry.name: ServedModel(entry) for entry in entries
        }  # replaced, never edited: readers need no lock
        self.settings = settings
        self.metrics = Metrics()
        self.draining = False
        self._first_loads = set(self.models)
        self.broken = False  # a model that is not optional failed to load at the start
        self._loader = Loader(settings, self.metrics, children)
        self._loading: list[threading.Thread] = []
        self._closing = False

    @property
    def settled(self) -> bool:
        """Whether the models that were there at the start have had their first load."""
        return not self._first_loads

    @property
    def why_not_ready(self) -> str | None:
        """A model that is added or changed later never takes the others out of service."""
        if self.draining or self.broken:
            return "the server is shutting down"
        if not self.settled:
            return "models are loading"
        return self.fault if self.deployments() else "no model is served"

    @property
    def fault(self) -> str | None:
        """What only a restart will fix."""
        return next(filter(None, (each.pipeline.fault for each in self.deployments())), None)

    @property
    def default_name(self) -> str | None:
        return next((name for name, model in self.models.items() if model.entry.config.default), None)

    def deployments(self) -> list[Deployment]:
        """Those that answer now, the default model's first."""
        models = sorted(self.models.values(), key=lambda model: not model.entry.config.default)
        return [deployment for model in models if (deployment := model.deployment)]

    def start_loading(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called, from a loading thread, each time a model becomes ready or fails."""

        def load(model: ServedModel) -> None:
            self._load(model, model.entry, at_start=True)
            if model.error and not model.entry.config.optional:
                self.broken = True
            self._first_loads.remove(model.entry.name)
            on_change()

        self._loading = [threading.Thread(target=load, args=(model,), daemon=True) for model in self.models.values()]
        for thread in self._loading:
            thread.start()

    def start_draining(self) -> None:
        self.draining = True

    def find(self, name: str | None) -> ServedModel:
        models = self.models
        if name is None:
            for model in models.values():
                if model.entry.config.default or len(models) == 1:
                    return model
            if models:
                raise InvalidInputError(f"model: name one of {', '.join(models)}, as in /predict/<model>")
        elif name in models:
            return models[name]
        raise UnknownModelError(f"there is no model {quoted(name)}; this server has {', '.join(models) or 'none'}")

    def reload(self, name: str, read: Callable[[], ModelEntry]) -> bool:
        """Adds or replaces a model, and returns whether that worked. One thread at a time may reload and remove."""
        model = self.models.get(name) or ServedModel(ModelEntry.unread(name))
        self.models = self.models | {name: model}
        try:
            entry = read()
            if entry.config.default and self.default_name not in (None, name):
                raise ConfigError(f"only one model can have `default: true`, and {self.default_name} has")
        except OrtserveError as error:
            self._note_failure(model, error, at_start=False)
        else:
            self._load(model, entry, at_start=False)
        release_unused_memory()
        self.metrics.count_reload(name, succeeded=not model.error)
        return not model.error

    def remove(self, name: str) -> None:
        model = self.models[name]
        self.models = {other: each for other, each in self.models.items() if other != name}
        self._retire(model.swap(None))
        self.metrics.forget(name)
        release_unused_memory()
        log.info("%s: removed", name)

    def close(self) -> bool:
        """Returns whether every thread that runs a model has ended."""
        self._closing = True
        self._loader.close()
        for thread in self._loading:
            thread.join()
        ended = [each.pipeline.close(_CLOSE_S) for each in self.deployments()]
        return all(ended)

    def _load(self, model: ServedModel, entry: ModelEntry, at_start: bool) -> None:
        name, started = entry.name, time.monotonic()
        self.metrics.ready.labels(name).set(bool(model.deployment))

        def progress(stage: str) -> None:
            model.stage = stage
            log.info("%s: %s", name, stage)

        model.stage = "waiting"
        try:
            deployment = self._loader.load(
                LoadJob(entry, progress, while_serving=not at_start, replaces=model.deployment)
            )
        except Exception as error:
            if not self._closing:
                self._note_failure(model, error, at_start)
            return
        self.metrics.announce(deployment)
        old = model.swap(deployment)
        model.entry, model.error, model.stage = entry, None, None
        for warning in deployment.manifest.warnings:
            log.warning("%s: %s", name, warning)
        for note in deployment.notes:
            log.info("%s: %s", name, note)
        log.info("%s: version %s is ready after %.1f s", name, deployment.id.version, time.monotonic() - started)
        self._retire(old)

    def _note_failure(self, model: ServedModel, error: Exception, at_start: bool) -> None:
        name = model.entry.name
        log.debug("%s failed to load", name, exc_info=error)
        model.error, model.stage = str(error) if isinstance(error, OrtserveError) else first_line(error), None
        self.metrics.ready.labels(name).set(bool(model.deployment))
        self.metrics.load_failed.labels(name).set(1)
        if model.deployment:
            log.error(
                "%s: version %s stays, because the new one failed: %s", name, model.deployment.id.version, model.error
            )
        elif at_start and model.entry.config.optional:
            log.warning("%s is optional, and is not served: %s", name, model.error)
        else:
            log.error("%s failed to load: %s", name, model.error)

    def _retire(self, deployment: Deployment | None) -> None:
        while deployment and deployment.users:  # each has a deadline
            time.sleep(0.02)
        if deployment and not deployment.pipeline.close(_CLOSE_S):
            log.warning("%s: version %s is still running a batch, and is freed when that ends", *deployment.id)
