"""The models of one server, and the state that each is in."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain

from ortserve.child import Children
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import (
    ConfigError,
    InvalidInputError,
    StoppedError,
    UnknownModelError,
    message_of,
    quoted,
)
from ortserve.runtime.memory import release_unused_memory
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob
from ortserve.serving.loader import Loader
from ortserve.serving.memory import MemoryBudget
from ortserve.serving.metrics import Metrics
from ortserve.serving.reopening import reopen
from ortserve.serving.rollout import RolloutStoppedError
from ortserve.serving.routing import Routing
from ortserve.serving.served_model import ServedModel
from ortserve.serving.shadows import Shadows
from ortserve.serving.shares import Share
from ortserve.serving.tracing import open_tracer
from ortserve.serving.update import Update
from ortserve.storage.downloads import Downloads

log = logging.getLogger(__name__)

_CLOSE_S = 5  # by then no request is left, so only a stuck stream takes longer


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
        downloads: Downloads | None = None,
    ) -> None:
        # Replaced, never edited, so that readers need no lock.
        self.models = {entry.name: ServedModel(entry) for entry in entries}
        self.settings, self.memory = settings, MemoryBudget(settings.max_queue_bytes, used_memory)
        self.metrics, self.tracer = Metrics(self.memory), open_tracer()
        self.draining = False
        self.broken = False  # a model that is not optional failed to load at the start
        self.first_loads = set(self.models)  # the models of the start that have yet to be ready or to fail
        self.followers = Followers()
        self._on_change: Callable[[], None] = lambda: None
        self.requested: dict[str, bool] = {}  # whether the latest request about a model was to load it
        self.loader = Loader(settings, self.metrics, children, downloads)
        self.shadows = Shadows(self.all_deployments, self.metrics)
        self.metrics.store_failures.set_function(lambda: len(self.loader.downloads.failing) * settings.watch)
        self.lock = threading.RLock()  # for changing `models` and any of them
        self.closing, self._left_threads_behind = threading.Event(), False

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
        # An empty server that takes requests to load must stay where those can reach it.
        return self.fault if self.deployments() or self.settings.allow_control else "no model is served"

    @property
    def fault(self) -> str | None:
        """A failed device, or a thread that is stuck or dead."""
        essential = (each for model in self.models.values() for each in model.essential)
        faults = chain((each.pipeline.fault for each in essential), self.followers.faults())
        return next(filter(None, faults), None)

    @property
    def default_name(self) -> str | None:
        return next((name for name, model in self.models.items() if model.entry.config.default), None)

    def deployments(self) -> list[Deployment]:
        """Of each model that answers now, the version with the most traffic. The default model's is first."""
        return [deployment for model in self._default_first() if (deployment := model.deployment)]

    def all_deployments(self) -> list[Deployment]:
        return [each for model in self.models.values() for each in model.routing.deployments.values()]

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
            job = self._new_job(model, while_serving=False)
            if model.entry.config.default:
                self.loader.let_go_first(job)
            _in_background(self._load, model, job)

    def start_reload(self, name: str, read: Callable[[], ModelEntry]) -> threading.Thread:
        """Adds or replaces a model, and cancels any load of it that is in progress."""
        with self.lock:
            model = self.models.get(name) or ServedModel(ModelEntry.unread(name))
            self.models = self.models | {name: model}
            return _in_background(self._reload, model, self._new_job(model), read)

    def remove(self, name: str) -> None:
        """Its requests in progress are still answered."""
        with self.lock:
            if not (model := self.models.get(name)):
                return
            self.models = {other: each for other, each in self.models.items() if other != name}
            if model.job:
                model.job.cancel()
            gone = model.swap(Routing())
            self.shadows.follow_config(model)
            self._note_settled(name)
        _in_background(self._forget, name, gone)

    def start_draining(self) -> None:
        self.draining = True

    def close(self) -> bool:
        """Returns whether every thread that runs a model or a user's code has ended."""
        self.closing.set()
        ended = [self.loader.close(), self.shadows.close(_CLOSE_S)]
        ended += [each.pipeline.close(_CLOSE_S) for each in self.all_deployments()]
        return all(ended) and not self._left_threads_behind

    def require_one_default(self, entry: ModelEntry) -> None:
        if entry.config.default and self.default_name not in (None, entry.name):
            raise ConfigError(f"only one model can have `default: true`, and {self.default_name} has")

    def route(self, model: ServedModel, entry: ModelEntry, routing: Routing) -> list[Deployment]:
        """With the lock held. Returns the deployments that are no longer used, for `retire`."""
        for deployment in routing.deployments.values():
            deployment.pipeline.device.on_failure = partial(self._start_reopening, model)
            deployment.pipeline.device.on_drop = partial(self._note_drop, model)
        self.metrics.announce(entry.name, routing)
        gone, model.entry = model.swap(routing), entry
        if not any(each.pipeline.device.failure for each in routing.deployments.values()):
            model.device_error = None
        self.metrics.ready.labels(entry.name).set(model.is_working)
        self.shadows.follow_config(model)
        self.followers.note_change()
        return gone

    def retire(self, deployments: Sequence[Deployment]) -> None:
        """Waits for their requests to end, and for the shadows that held them."""
        self.shadows.wait_for_stopped(_CLOSE_S)
        for deployment in deployments:
            while deployment.users:  # each has a deadline
                time.sleep(0.02)
            if not deployment.pipeline.close(_CLOSE_S):
                self._left_threads_behind = True
                log.warning("%s: version %s still has a thread at work, and is freed when that ends", *deployment.id)

    def _default_first(self) -> list[ServedModel]:
        return sorted(self.models.values(), key=lambda model: not model.entry.config.default)

    def _new_job(self, model: ServedModel, while_serving: bool = True) -> LoadJob:
        def progress(stage: str) -> None:
            model.stage = stage
            log.info("%s: %s", job.entry.title, stage)

        if model.job:
            model.job.cancel()
        model.stage, model.rollout = "waiting", None
        self.followers.note_change()
        job = model.job = LoadJob(model.entry, progress, while_serving=while_serving)
        self.metrics.ready.labels(model.entry.name).set(model.is_working)
        return job

    def _reload(self, model: ServedModel, job: LoadJob, read: Callable[[], ModelEntry]) -> None:
        self._load(model, job, read)
        release_unused_memory()
        if model.job is None:  # else another load has taken its place, or the model is gone
            self.metrics.count_reload(job.entry.name, succeeded=not model.load_error)

    def _load(self, model: ServedModel, job: LoadJob, read: Callable[[], ModelEntry] | None = None) -> None:
        name = job.entry.name
        try:
            entry = job.entry = read() if read else job.entry
            self.require_one_default(entry)
            replaced = Update(self, model, job, entry).run()
        except Exception as error:
            is_stopping = self.closing.is_set() or (self.draining and isinstance(error, StoppedError))
            with self.lock:
                if model.job is job and self.models.get(name) is model and not is_stopping:
                    self._note_failure(model, job, error)
        else:
            self._note_settled(name)
            self.retire(replaced)

    def _note_settled(self, name: str) -> None:
        self.first_loads.discard(name)
        self.followers.note_change()
        self._on_change()

    def _note_failure(self, model: ServedModel, job: LoadJob, error: Exception) -> None:
        name, at_start = model.entry.name, not job.while_serving
        log.debug("%s failed to load", name, exc_info=error)
        model.load_error = (f"version {job.entry.version}: " if job.entry.version else "") + message_of(error)
        model.stage, model.job = None, None
        self.metrics.note_load(name, True, error.reason if isinstance(error, RolloutStoppedError) else None)
        if model.deployment:
            log.error(
                "%s: version %s still serves, because the new one failed to load: %s",
                *model.deployment.id,
                model.load_error,
            )
        elif at_start and model.entry.config.optional:
            log.warning("%s is optional, and is not served: %s", name, model.load_error)
        else:
            log.error("%s failed to load: %s", name, model.load_error)
            self.broken |= at_start
        self._note_settled(name)

    def _note_drop(self, model: ServedModel, reason: str) -> None:
        with self.lock:
            log.error("%s: one device has failed, and the others keep serving: %s", model.entry.name, reason)
            if model.deployment:
                self.metrics.device_failures.labels(model.entry.name).inc()
                self.metrics.announce(model.entry.name, model.routing)

    def _start_reopening(self, model: ServedModel) -> None:
        with self.lock:
            for name, deployment in model.routing.deployments.items():
                if (failure := deployment.pipeline.device.failure) and not deployment.is_reopening:
                    deployment.is_reopening, model.device_error = True, failure
                    log.error("%s: %s", deployment.entry.title, failure)
                    self.metrics.device_failures.labels(model.entry.name).inc()
                    self.metrics.ready.labels(model.entry.name).set(model.is_working)
                    self.followers.note_change()
                    _in_background(self._reopen, model, name)

    def _reopen(self, model: ServedModel, version: str) -> None:
        reopen(self, model, version)
        release_unused_memory()

    def _forget(self, name: str, gone: list[Deployment]) -> None:
        self.retire(gone)
        gone.clear()
        with self.lock:
            if name not in self.models:
                self.metrics.forget(name)
        release_unused_memory()
        log.info("%s: removed", name)


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
