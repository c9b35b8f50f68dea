"""Loads, replaces, reopens and removes the models of a repository. A worker process has none of this."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from ortserve.child import Children
from ortserve.config.discovery import ModelEntry
from ortserve.errors import ConfigError, StoppedError, message_of
from ortserve.runtime.memory import release_unused_memory
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob
from ortserve.serving.loader import Loader
from ortserve.serving.reopening import reopen
from ortserve.serving.repository import Repository
from ortserve.serving.rollout import RolloutStoppedError
from ortserve.serving.routing import Routing
from ortserve.serving.served_model import ServedModel
from ortserve.serving.update import Update
from ortserve.storage.downloads import Downloads

log = logging.getLogger(__name__)

_CLOSE_S = 5  # by then no request is left, so only a stuck stream takes longer


class Lifecycle:
    def __init__(
        self, repository: Repository, children: Callable[[], Children] | None = None, downloads: Downloads | None = None
    ) -> None:
        self.repository, self._metrics, settings = repository, repository.metrics, repository.settings
        self.loader = Loader(settings, self._metrics, children, downloads)
        self.requested: dict[str, bool] = {}  # whether the latest request about a model was to load it
        self.lock = threading.RLock()  # for changing the repository's `models`, and any of them
        self.closing, self._left_threads_behind = threading.Event(), False
        self._on_change: Callable[[], None] = lambda: None
        self._metrics.store_failures.set_function(lambda: len(self.loader.downloads.failing) * settings.watch)

    def start_loading(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called, from a loading thread, each time a model becomes ready or fails."""
        self._on_change = on_change
        for model in self.repository.default_first():
            job = self._new_job(model, while_serving=False)
            if model.entry.config.default:
                self.loader.let_go_first(job)
            _in_background(self._load, model, job)

    def start_reload(self, name: str, read: Callable[[], ModelEntry]) -> threading.Thread:
        """Adds or replaces a model, and cancels any load of it that is in progress."""
        with self.lock:
            model = self.repository.models.get(name) or ServedModel(ModelEntry.unread(name))
            self.repository.models = self.repository.models | {name: model}
            log.info("%s: %s", name, "reloading" if model.deployment else "loading")
            return _in_background(self._reload, model, self._new_job(model), read)

    def remove(self, name: str) -> None:
        """Its requests in progress are still answered."""
        with self.lock:
            if not (model := self.repository.models.get(name)):
                return
            self.repository.models = {other: each for other, each in self.repository.models.items() if other != name}
            if model.job:
                model.job.cancel()
            gone = model.swap(Routing())
            self.repository.shadows.follow_config(model)
            self.note_settled(name)
        _in_background(self._forget, name, gone)

    def close(self) -> bool:
        """Returns whether every thread that runs a model or a user's code has ended."""
        self.closing.set()
        ended = [self.loader.close(), self.repository.shadows.close(_CLOSE_S)]
        ended += [each.pipeline.close(_CLOSE_S) for each in self.repository.all_deployments()]
        return all(ended) and not self._left_threads_behind

    def require_one_default(self, entry: ModelEntry) -> None:
        if entry.config.default and self.repository.default_name not in (None, entry.name):
            raise ConfigError(f"only one model can have `default: true`, and {self.repository.default_name} has")

    def route(self, model: ServedModel, entry: ModelEntry, routing: Routing) -> list[Deployment]:
        """With the lock held. Returns the deployments that are no longer used, for `retire`."""
        for deployment in routing.deployments.values():
            deployment.pipeline.device.on_failure = partial(self._start_reopening, model)
            deployment.pipeline.device.on_drop = partial(self._note_drop, model)
        self._metrics.announce(entry.name, routing)
        gone, model.entry = model.swap(routing), entry
        if not any(each.pipeline.device.failure for each in routing.deployments.values()):
            model.device_error = None
        self._metrics.ready.labels(entry.name).set(model.is_working)
        self.repository.shadows.follow_config(model)
        self.repository.followers.note_change()
        return gone

    def retire(self, deployments: Sequence[Deployment]) -> None:
        """Waits for their requests to end, and for the shadows that held them."""
        self.repository.shadows.wait_for_stopped(_CLOSE_S)
        for deployment in deployments:
            while deployment.users:  # each has a deadline
                time.sleep(0.02)
            if not deployment.pipeline.close(_CLOSE_S):
                self._left_threads_behind = True
                log.warning("%s: version %s still has a thread at work, and is freed when that ends", *deployment.id)

    def _new_job(self, model: ServedModel, while_serving: bool = True) -> LoadJob:
        def progress(stage: str) -> None:
            model.stage = stage

        if model.job:
            model.job.cancel()
        model.stage, model.rollout = "waiting", None
        self.repository.followers.note_change()
        job = model.job = LoadJob(model.entry, progress, while_serving=while_serving)
        self._metrics.ready.labels(model.entry.name).set(model.is_working)
        return job

    def _reload(self, model: ServedModel, job: LoadJob, read: Callable[[], ModelEntry]) -> None:
        self._load(model, job, read)
        release_unused_memory()
        if model.job is None:  # else another load has taken its place, or the model is gone
            self._metrics.count_reload(job.entry.name, succeeded=not model.load_error)

    def _load(self, model: ServedModel, job: LoadJob, read: Callable[[], ModelEntry] | None = None) -> None:
        name = job.entry.name
        try:
            entry = job.entry = read() if read else job.entry
            self.require_one_default(entry)
            replaced = Update(self, model, job, entry).run()
        except Exception as error:
            is_stopping = self.closing.is_set() or (self.repository.draining and isinstance(error, StoppedError))
            with self.lock:
                if model.job is job and self.repository.models.get(name) is model and not is_stopping:
                    self._note_failure(model, job, error)
        else:
            self.note_settled(name)
            self.retire(replaced)
            for version in sorted({each.id.version for each in replaced} - model.routing.by_version.keys()):
                log.info("%s: version %s is unloaded", name, version)

    def note_settled(self, name: str) -> None:
        self.repository.first_loads.discard(name)
        self.repository.followers.note_change()
        self._on_change()

    def _note_failure(self, model: ServedModel, job: LoadJob, error: Exception) -> None:
        name, at_start = model.entry.name, not job.while_serving
        log.debug("%s failed to load", name, exc_info=error)
        model.load_error = (f"version {job.entry.version}: " if job.entry.version else "") + message_of(error)
        model.stage, model.job = None, None
        if isinstance(error, RolloutStoppedError):
            model.rollout = error.comparison
        self._metrics.note_load(name, True, error.reason if isinstance(error, RolloutStoppedError) else None)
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
            self.repository.broken |= at_start
        self.note_settled(name)

    def _note_drop(self, model: ServedModel, reason: str) -> None:
        with self.lock:
            log.error("%s: one device has failed, and the others keep serving: %s", model.entry.name, reason)
            if model.deployment:
                self._metrics.device_failures.labels(model.entry.name).inc()
                self._metrics.announce(model.entry.name, model.routing)

    def _start_reopening(self, model: ServedModel) -> None:
        with self.lock:
            for name, deployment in model.routing.deployments.items():
                if (failure := deployment.pipeline.device.failure) and not deployment.is_reopening:
                    deployment.is_reopening, model.device_error = True, failure
                    log.error("%s: %s", deployment.entry.title, failure)
                    self._metrics.device_failures.labels(model.entry.name).inc()
                    self._metrics.ready.labels(model.entry.name).set(model.is_working)
                    self.repository.followers.note_change()
                    _in_background(self._reopen, model, name)

    def _reopen(self, model: ServedModel, version: str) -> None:
        reopen(self, model, version)
        release_unused_memory()

    def _forget(self, name: str, gone: list[Deployment]) -> None:
        self.retire(gone)
        gone.clear()
        with self.lock:
            if name not in self.repository.models:
                self._metrics.forget(name)
        release_unused_memory()
        log.info("%s: removed", name)


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
