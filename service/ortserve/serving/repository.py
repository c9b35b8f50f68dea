"""The models of one server, and the state that each is in."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, repeat

from ortserve.child import Children
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import (
    ConfigError,
    InvalidInputError,
    OrtserveError,
    StoppedError,
    UnknownModelError,
    first_line,
    quoted,
)
from ortserve.runtime.memory import release_unused_memory
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob
from ortserve.serving.loader import Loader
from ortserve.serving.memory import MemoryBudget
from ortserve.serving.metrics import Metrics
from ortserve.serving.served_model import ServedModel
from ortserve.serving.shares import Share

log = logging.getLogger(__name__)

_CLOSE_S = 5  # by then no request is left, so only a stuck stream takes longer
_REOPEN_AFTER_S = (1, 2, 4, 8, 15)


class Followers:
    """Other processes that answer for the same models. These are none; see ortserve.workers."""

    def introducing(self, deployment: Deployment, job: LoadJob) -> AbstractContextManager[None]:
        """Enters once they can all answer for the deployment, which then takes over."""
        return nullcontext()

    def note_change(self) -> None:
        """From any thread."""

    def faults(self) -> list[str | None]:
        return []


class Repository:
    def __init__(
        self,
        entries: Sequence[ModelEntry],
        settings: Settings,
        children: Callable[[], Children] | None = None,
        used_memory: Share | None = None,
    ) -> None:
        # Replaced, never edited, so that readers need no lock.
        self.models = {entry.name: ServedModel(entry) for entry in entries}
        self.settings, self.memory = settings, MemoryBudget(settings.max_queue_bytes, used_memory)
        self.metrics = Metrics(self.memory)
        self.draining = False
        self.broken = False  # a model that is not optional failed to load at the start
        self.first_loads = set(self.models)  # the models of the start that have yet to be ready or to fail
        self.followers = Followers()
        self._on_change: Callable[[], None] = lambda: None
        self._loader = Loader(settings, self.metrics, children)
        self._lock = threading.RLock()  # for changing `models` and any of them
        self._closing, self._left_threads_behind = threading.Event(), False

    @property
    def settled(self) -> bool:
        """Whether the models that were there at the start have had their first load."""
        return not self.first_loads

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
        """A failed device, or a thread that is stuck or dead."""
        faults = chain((each.pipeline.fault for each in self.deployments()), self.followers.faults())
        return next(filter(None, faults), None)

    @property
    def default_name(self) -> str | None:
        return next((name for name, model in self.models.items() if model.entry.config.default), None)

    def deployments(self) -> list[Deployment]:
        """Those that answer now, the default model's first."""
        return [deployment for model in self._default_first() if (deployment := model.deployment)]

    def find(self, name: str | None) -> ServedModel:
        models = self.models
        if name is None:
            for model in models.values():
                if len(models) == 1 or model.entry.config.default:
                    return model
            if models:
                raise InvalidInputError(f"model: name one of {', '.join(models)}, as in /predict/<model>")
        elif name in models:
            return models[name]
        raise UnknownModelError(f"there is no model {quoted(name)}; this server has {', '.join(models) or 'none'}")

    def start_loading(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called, from a loading thread, each time a model becomes ready or fails."""
        self._on_change = on_change
        for model in self._default_first():
            job = self._new_job(model, model.entry, while_serving=False)
            if model.entry.config.default:
                self._loader.let_go_first(job)
            _in_background(self._load, model, job)

    def start_reload(self, name: str, read: Callable[[], ModelEntry]) -> threading.Thread:
        """Adds or replaces a model, and cancels any load of it that is in progress."""
        with self._lock:
            model = self.models.get(name) or ServedModel(ModelEntry.unread(name))
            self.models = self.models | {name: model}
            return _in_background(self._reload, model, self._new_job(model, model.entry), read)

    def remove(self, name: str) -> None:
        with self._lock:
            model = self.models[name]
            self.models = {other: each for other, each in self.models.items() if other != name}
            if model.job:
                model.job.cancel()
            self._note_settled(name)
        _in_background(self._forget, name, model)

    def start_draining(self) -> None:
        self.draining = True

    def close(self) -> bool:
        """Returns whether every thread that runs a model or a user's code has ended."""
        self._closing.set()
        ended = [self._loader.close(), *(each.pipeline.close(_CLOSE_S) for each in self.deployments())]
        return all(ended) and not self._left_threads_behind

    def _default_first(self) -> list[ServedModel]:
        return sorted(self.models.values(), key=lambda model: not model.entry.config.default)

    def _new_job(
        self, model: ServedModel, entry: ModelEntry, while_serving: bool = True, reopens: bool = False
    ) -> LoadJob:
        def progress(stage: str) -> None:
            model.stage = stage
            log.info("%s: %s", entry.name, stage)

        if model.job:
            model.job.cancel()
        model.stage = "waiting"
        self.followers.note_change()
        model.job = LoadJob(entry, progress, while_serving=while_serving, replaces=model.deployment, reopens=reopens)
        self.metrics.ready.labels(entry.name).set(model.is_working)
        return model.job

    def _reload(self, model: ServedModel, job: LoadJob, read: Callable[[], ModelEntry]) -> None:
        self._load(model, job, read)
        release_unused_memory()
        if model.job is None:  # else another load has taken its place, or the model is gone
            self.metrics.count_reload(job.entry.name, succeeded=not model.error)

    def _load(self, model: ServedModel, job: LoadJob, read: Callable[[], ModelEntry] | None = None) -> None:
        name, started, unused = job.entry.name, time.monotonic(), None
        try:
            job.entry = read() if read else job.entry
            self._require_one_default(job.entry)
            unused = deployment = self._loader.load(job)
            with self.followers.introducing(deployment, job), self._lock:
                job.require_wanted()
                self._require_one_default(job.entry)
                deployment.pipeline.device.on_failure = partial(self._start_reopening, model)
                deployment.pipeline.device.on_drop = partial(self._note_drop, model)
                self.metrics.announce(deployment)
                self.metrics.load_failed.labels(name).set(0)
                unused = model.swap(deployment)
                model.entry, model.error, model.stage, model.job = job.entry, None, None, None
            for level, notes in ((logging.WARNING, deployment.warnings), (logging.INFO, deployment.notes)):
                for note in notes:
                    log.log(level, "%s: %s", name, note)
            log.info("%s: version %s is ready after %.1f s", name, deployment.id.version, time.monotonic() - started)
            self._note_settled(name)
        except Exception as error:
            is_stopping = self._closing.is_set() or (self.draining and isinstance(error, StoppedError))
            with self._lock:
                if model.job is job and self.models.get(name) is model and not is_stopping:
                    self._note_failure(model, job, error)
        job.replaces = None
        self._retire(unused)

    def _require_one_default(self, entry: ModelEntry) -> None:
        if entry.config.default and self.default_name not in (None, entry.name):
            raise ConfigError(f"only one model can have `default: true`, and {self.default_name} has")

    def _note_settled(self, name: str) -> None:
        self.first_loads.discard(name)
        self.followers.note_change()
        self._on_change()

    def _note_failure(self, model: ServedModel, job: LoadJob, error: Exception) -> None:
        name, at_start = model.entry.name, not job.while_serving
        log.debug("%s failed to load", name, exc_info=error)
        model.error = str(error) if isinstance(error, OrtserveError) else first_line(error)
        model.stage, model.job = None, None
        self.metrics.load_failed.labels(name).set(1)
        if job.reopens:
            log.error("%s could not be reopened, and will be tried again: %s", name, model.error)
        elif model.deployment:
            log.error("%s: version %s stays, because the new one failed: %s", *model.deployment.id, model.error)
        elif at_start and model.entry.config.optional:
            log.warning("%s is optional, and is not served: %s", name, model.error)
        else:
            log.error("%s failed to load: %s", name, model.error)
            self.broken |= at_start
        self._note_settled(name)

    def _note_drop(self, model: ServedModel, reason: str) -> None:
        with self._lock:
            log.error("%s: one device is dropped, and the others serve on: %s", model.entry.name, reason)
            if model.deployment:
                self.metrics.device_failures.labels(model.entry.name).inc()
                self.metrics.announce(model.deployment)

    def _start_reopening(self, model: ServedModel) -> None:
        with self._lock:
            if (failed := model.deployment) and (failure := failed.pipeline.device.failure) and not model.is_reopening:
                model.is_reopening, model.error = True, failure
                log.error("%s: %s", failed.id.model, failure)
                self.metrics.device_failures.labels(failed.id.model).inc()
                _in_background(self._reopen, model)

    def _reopen(self, model: ServedModel) -> None:
        """On the same device, or else on a fallback; until that works, or the model is replaced."""
        for wait_s in chain(_REOPEN_AFTER_S, repeat(_REOPEN_AFTER_S[-1])):
            with self._lock:
                if self._closing.is_set() or model.is_working or not model.deployment:
                    model.is_reopening = False
                    break
                job = None if model.job else self._new_job(model, model.entry, reopens=True)
            if job:
                self._load(model, job)
            if not model.is_working:
                self._closing.wait(wait_s)
        release_unused_memory()

    def _forget(self, name: str, model: ServedModel) -> None:
        self._retire(model.swap(None))
        with self._lock:
            if name not in self.models:
                self.metrics.forget(name)
        release_unused_memory()
        log.info("%s: removed", name)

    def _retire(self, deployment: Deployment | None) -> None:
        while deployment and deployment.users:  # each has a deadline
            time.sleep(0.02)
        if deployment and not deployment.pipeline.close(_CLOSE_S):
            self._left_threads_behind = True
            log.warning("%s: version %s still has a thread at work, and is freed when that ends", *deployment.id)


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
