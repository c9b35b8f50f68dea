"""One load of a model's config: keeps the versions that did not change, loads the rest, and moves the traffic."""

import logging
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ortserve.config.discovery import ModelEntry
from ortserve.serving.deployment import Deployment
from ortserve.serving.differences import differences, require_same_vectors
from ortserve.serving.guard import Guard
from ortserve.serving.load_job import LoadJob
from ortserve.serving.routing import Routing
from ortserve.serving.served_model import ServedModel

if TYPE_CHECKING:
    from ortserve.serving.lifecycle import Lifecycle

log = logging.getLogger(__name__)


class Update:
    def __init__(self, lifecycle: "Lifecycle", model: ServedModel, job: LoadJob, entry: ModelEntry) -> None:
        self._lifecycle, self._model, self._job, self._entry = lifecycle, model, job, entry
        self._loaded: dict[str, Deployment] = {}
        self._guard = Guard(lifecycle, model, job, entry, needs) if (needs := entry.config.rollout) else None

    def run(self) -> list[Deployment]:
        """Returns the deployments that it replaced. If it raises, those serve on, and what it loaded is closed."""
        lifecycle, started, wanted = self._lifecycle, time.monotonic(), self._entry.versions()
        changed = [name for name, version in wanted.items() if not self._is_served(name, version)]
        if changed and self._can_move_traffic_before_loading(changed):
            self._require_safe_split()
            self._apply(is_final=False)
        try:
            self._load({name: wanted[name] for name in changed})
            if self._guard:
                self._guard.admit(self._loaded)
            old_main = self._model.deployment
            replaced = self._apply(is_final=True)
        except BaseException:
            lifecycle.retire(list(self._loaded.values()))
            raise
        finally:
            self._job.replaces = None
        for deployment in self._loaded.values():
            _log_loaded(deployment, old_main, time.monotonic() - started)
        return replaced

    def _load(self, versions: dict[str, ModelEntry]) -> None:
        try:
            for name, version in versions.items():
                old = self._model.routing
                self._job.turn_to(version, replaces=old.deployments.get(name, old.main))
                self._loaded[name] = self._lifecycle.loader.load(self._job)
            self._job.turn_to(self._entry, replaces=None)  # what fails from here on is not one version's fault
            self._require_safe_split()
        except Exception:
            if self._guard:
                self._guard.restore()
            raise

    def _is_served(self, name: str, version: ModelEntry) -> bool:
        """A model without versions is loaded again whenever it is saved."""
        if not (name and (served := self._model.routing.deployments.get(name))) or served.pipeline.fault:
            return False
        # Saving a config unchanged is the way to bring a version back from its fallback.
        if served.is_on_fallback and self._entry == self._model.entry:
            return False
        return self._lifecycle.loader.is_current(served, version)

    def _can_move_traffic_before_loading(self, changed: list[str]) -> bool:
        """A rollback must not wait for a load, or fail with one.

        So the first version takes traffic back as it is loaded now. Any other gains it only in its new form.
        """
        config, routing = self._entry.config, self._model.routing
        firsts = {next(iter(names), None) for names in (config.versions, routing.deployments)}
        waiting = (config.traffic.keys() & changed) - (firsts if len(firsts) == 1 else set())
        return bool(config.versions) and all(config.traffic[name] <= routing.traffic.get(name, 0) for name in waiting)

    def _routing(self, is_final: bool = True) -> Routing:
        """A version that was removed stays until the whole edit has succeeded."""
        deployments, config = {**self._model.routing.deployments, **self._loaded}, self._entry.config
        names = [*config.all_versions, *(() if is_final else deployments)]
        return Routing({name: deployments[name] for name in names if name in deployments}, config.traffic)

    def _require_safe_split(self) -> None:
        routing = self._routing()
        if not self._entry.config.allow_mixed_vectors:
            require_same_vectors([routing.deployments[name] for name in routing.traffic])

    def _apply(self, is_final: bool) -> list[Deployment]:
        lifecycle, model = self._lifecycle, self._model
        accepted = lifecycle.loader.accepted(self._entry)
        with ExitStack() as introductions:
            for deployment in self._loaded.values():
                introductions.enter_context(lifecycle.repository.followers.introducing(deployment, self._job))
            self._job.require_wanted()
            if self._guard:  # first, so that whoever has seen the new version serve can count on a restart
                accepted.keep(self._entry.config, self._routing(is_final))
            elif is_final:
                accepted.forget()
            with lifecycle.lock:
                self._job.require_wanted()
                lifecycle.require_one_default(self._entry)
                before, replaced = model.routing.traffic, lifecycle.route(model, self._entry, self._routing(is_final))
                if self._entry.config.versions and (shares := model.routing.traffic) != before:
                    split = ", ".join(f"{share * 100:g}% to {name}" for name, share in shares.items())
                    log.info("%s: the traffic goes %s", self._entry.name, split)
                if is_final:
                    model.load_error, model.stage, model.job = None, None, None
                    model.is_unchecked &= bool(self._guard)
                    lifecycle.repository.metrics.note_load(self._entry.name, failed=False)
                    lifecycle.repository.metrics.rollout_unchecked.labels(self._entry.name).set(model.is_unchecked)
        return replaced


def _log_loaded(deployment: Deployment, before: Deployment | None, seconds: float) -> None:
    changes = [each.message for each in differences(before, deployment)] if before else []
    for level, notes in ((logging.WARNING, [*deployment.warnings, *changes]), (logging.INFO, deployment.notes)):
        for note in notes:
            log.log(level, "%s: %s", deployment.entry.title, note)
    log.info("%s: version %s is ready after %.1f s", *deployment.id, seconds)
