"""One load of a model's config: keeps the versions that did not change, loads the rest, and moves the traffic."""

import logging
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ortserve.config.discovery import ModelEntry
from ortserve.serving.deployment import Deployment
from ortserve.serving.differences import differences, require_same_vectors
from ortserve.serving.load_job import LoadJob
from ortserve.serving.rollout import Rollout
from ortserve.serving.routing import Routing
from ortserve.serving.served_model import ServedModel

if TYPE_CHECKING:
    from ortserve.serving.lifecycle import Lifecycle

log = logging.getLogger(__name__)

_POLL_S = 0.1


class Update:
    def __init__(self, lifecycle: "Lifecycle", model: ServedModel, job: LoadJob, entry: ModelEntry) -> None:
        self._lifecycle, self._model, self._job, self._entry = lifecycle, model, job, entry
        self._loaded: dict[str, Deployment] = {}

    def run(self) -> list[Deployment]:
        """Returns the deployments that it replaced. If it raises, those serve on, and what it loaded is closed."""
        lifecycle, started, wanted = self._lifecycle, time.monotonic(), self._entry.versions()
        changed = [name for name, version in wanted.items() if not self._is_served(name, version)]
        if changed and self._can_move_traffic_before_loading(changed):
            self._require_safe_split()
            self._apply(is_final=False)
        try:
            for name in changed:
                old = self._model.routing
                self._job.turn_to(wanted[name], replaces=old.deployments.get(name, old.main))
                self._loaded[name] = lifecycle.loader.load(self._job)
            self._job.turn_to(self._entry, replaces=None)  # what fails from here on is not one version's fault
            self._require_safe_split()
            self._guard()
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

    def _guard(self) -> None:
        """Waits until each new version that is to take traffic has shadowed the serving ones well enough."""
        model, config, routing = self._model, self._entry.config, self._model.routing
        serving = {name: routing.deployments[name] for name in routing.traffic}
        new = {
            name: deployment
            for name, deployment in self._loaded.items()
            if name in config.traffic and not any(map(deployment.answers_like, serving.values()))
        }
        if not (config.rollout and serving and new):
            return
        if not model.is_working:
            log.warning(
                "%s: the edit takes over without a comparison, because the serving version is not answering",
                self._entry.name,
            )
            return
        against = {name: [serving[name]] if name in serving else list(serving.values()) for name in new}
        with self._lifecycle.repository.shadows.guarding(
            model, [(new[name], against[name]) for name in new]
        ) as comparisons:
            self._lifecycle.repository.followers.note_change()
            with self._lifecycle.lock:
                self._job.require_wanted()
                model.rollout = rollout = Rollout(config.rollout, comparisons)
            self._job.progress(rollout.progress)
            while not rollout.has_passed():
                time.sleep(_POLL_S)
                self._job.require_wanted()
                model.stage = rollout.progress

    def _apply(self, is_final: bool) -> list[Deployment]:
        lifecycle, model = self._lifecycle, self._model
        with ExitStack() as introductions:
            for deployment in self._loaded.values():
                introductions.enter_context(lifecycle.repository.followers.introducing(deployment, self._job))
            with lifecycle.lock:
                self._job.require_wanted()
                lifecycle.require_one_default(self._entry)
                before, replaced = model.routing.traffic, lifecycle.route(model, self._entry, self._routing(is_final))
                if self._entry.config.versions and (shares := model.routing.traffic) != before:
                    split = ", ".join(f"{share * 100:g}% to {name}" for name, share in shares.items())
                    log.info("%s: the traffic goes %s", self._entry.name, split)
                if is_final:
                    model.load_error, model.stage, model.job = None, None, None
                    lifecycle.repository.metrics.note_load(self._entry.name, failed=False)
        return replaced


def _log_loaded(deployment: Deployment, before: Deployment | None, seconds: float) -> None:
    changes = [each.message for each in differences(before, deployment)] if before else []
    for level, notes in ((logging.WARNING, [*deployment.warnings, *changes]), (logging.INFO, deployment.notes)):
        for note in notes:
            log.log(level, "%s: %s", deployment.entry.title, note)
    log.info("%s: version %s is ready after %.1f s", *deployment.id, seconds)
