"""Decides whether an edit of a model with `rollout` may take over, also when nothing is serving to compare it with."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ortserve.bundle.identity import digest
from ortserve.config.discovery import ModelEntry
from ortserve.config.versions import RolloutConfig
from ortserve.errors import OrtserveError, StoppedError, message_of
from ortserve.serving.accepted import AcceptedVersion, Record
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob
from ortserve.serving.rollout import Rollout, RolloutStoppedError, Verdict
from ortserve.serving.routing import Routing
from ortserve.serving.served_model import UNCHECKED, ServedModel

if TYPE_CHECKING:
    from ortserve.serving.lifecycle import Lifecycle

log = logging.getLogger(__name__)

_POLL_S = 0.1


class Guard:
    def __init__(
        self, lifecycle: "Lifecycle", model: ServedModel, job: LoadJob, entry: ModelEntry, needs: RolloutConfig
    ) -> None:
        self._lifecycle = lifecycle
        self._model = model
        self._job = job
        self._entry = entry
        self._needs = needs
        self._accepted = lifecycle.loader.accepted(entry)

    def admit(self, loaded: Mapping[str, Deployment]) -> None:
        """Waits until each new version that is to take traffic has shadowed the accepted ones well enough."""
        model = self._model
        if model.deployment:
            self._accepted.keep(model.entry.config, model.routing)  # `rollout` may have come with this very edit
            routing = model.routing
            serving = {name: AcceptedVersion.of(routing.deployments[name]) for name in routing.traffic}
            known = list(serving.values())
        elif record := self._accepted.read():
            serving = {name: record.versions[name] for name in record.traffic}
            known = list(record.versions.values())
        else:
            model.is_unchecked = True
            log.warning("%s: %s", self._entry.name, UNCHECKED)
            return
        new = {
            name: each
            for name, each in loaded.items()
            if name in self._entry.config.traffic and AcceptedVersion.of(each) not in known
        }
        if not new:
            return
        edit = digest(self._needs, _described(serving), _described({k: AcceptedVersion.of(x) for k, x in new.items()}))
        obstacle = self.restore() or (None if model.is_working else "the serving version's device has failed")
        self._repeat_verdict(edit, obstacle)
        if not obstacle:
            self._compare(new, edit)
        elif {each.manifest.version for each in new.values()} - {each.bundle for each in serving.values()}:
            raise OrtserveError(
                f"the edit cannot be compared with the accepted version, because {obstacle}. Change only its device, "
                "or remove `rollout` to serve the edit without a comparison"
            )

    def restore(self) -> str | None:
        """If nothing is serving, serves what was last accepted. Returns why that could not be done."""
        lifecycle, model = self._lifecycle, self._model
        if model.deployment or model.job is not self._job or not (record := self._accepted.read()):
            return None
        restored: dict[str, Deployment] = {}
        try:
            for name in record.versions:
                restored[name] = self._load(record, name)
            self._serve(record, restored)
        except Exception as error:
            lifecycle.retire(list(restored.values()))
            return f"that no longer loads: {message_of(error)}"
        log.info("%s: its files were edited, so the version that was last accepted serves", self._entry.name)
        return None

    def _load(self, record: Record, name: str) -> Deployment:
        entry, built = self._accepted.version(record, name)
        job = LoadJob(entry, self._job.on_progress, while_serving=self._job.while_serving, must_be=built)
        return self._lifecycle.loader.load(job)

    def _serve(self, record: Record, restored: dict[str, Deployment]) -> None:
        lifecycle, model = self._lifecycle, self._model
        with ExitStack() as introductions:
            for deployment in restored.values():
                # Not our own job, which counts as cancelled if the edit has passed its time limit.
                introductions.enter_context(
                    lifecycle.repository.followers.introducing(deployment, LoadJob(self._entry))
                )
            with lifecycle.lock:
                if model.job is not self._job or lifecycle.repository.models.get(self._entry.name) is not model:
                    raise StoppedError("the load was cancelled")
                lifecycle.route(model, self._accepted.model(record), Routing(restored, record.traffic))

    def _repeat_verdict(self, edit: str, obstacle: str | None) -> None:
        record = self._accepted.read()
        if record and (verdict := record.verdict) and verdict.edit == edit:
            more = "" if self._model.deployment else f". Undo the edit; the accepted version is kept, but {obstacle}"
            raise RolloutStoppedError(verdict.message + more, verdict.reason, verdict.comparison)

    def _compare(self, new: Mapping[str, Deployment], edit: str) -> None:
        lifecycle, model, routing = self._lifecycle, self._model, self._model.routing
        serving = {name: routing.deployments[name] for name in routing.traffic}
        pairings = [
            (each, [serving[name]] if name in serving else list(serving.values())) for name, each in new.items()
        ]
        with lifecycle.repository.shadows.guarding(model, pairings) as comparisons:
            lifecycle.repository.followers.note_change()
            rollout = Rollout(self._needs, comparisons)
            with lifecycle.lock:
                self._job.require_wanted()
                model.rollout = rollout
            self._job.progress(rollout.progress)
            lifecycle.note_settled(self._entry.name)  # at a start, the accepted version serves meanwhile
            try:
                while not rollout.has_passed():
                    time.sleep(_POLL_S)
                    self._job.require_wanted()
                    model.stage = rollout.progress
            except RolloutStoppedError as error:
                self._accepted.refuse(
                    Verdict(edit=edit, message=str(error), reason=error.reason, comparison=error.comparison)
                )
                raise
        model.is_unchecked = False


def _described(versions: Mapping[str, AcceptedVersion]) -> dict[str, object]:
    return {name: versions[name].model_dump() for name in sorted(versions)}
