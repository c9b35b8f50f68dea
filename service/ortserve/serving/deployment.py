"""One bundle on one target, with its queue."""

from collections.abc import Mapping, Sequence

from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import FileStamps
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.serving.calls import DeploymentId
from ortserve.serving.graph_queue import CheckedEngine, GraphQueue
from ortserve.serving.metrics import Metrics
from ortserve.serving.pipeline import Pipeline
from ortserve.tasks import load_task


class Deployment:
    def __init__(
        self,
        entry: ModelEntry,
        bundle: Bundle,
        engines: Mapping[str, CheckedEngine],
        settings: Settings,
        metrics: Metrics,
        skipped: Sequence[str] = (),
        other_files: FileStamps = frozenset(),
    ) -> None:
        self.id = DeploymentId(entry.name, bundle.manifest.version)
        self.manifest, self.engines = bundle.manifest, engines
        self.skipped = list(skipped)  # why each preferred device was not used
        self.other_files = other_files  # that the source does not name but its conversion read, as they were then
        self.users = 0  # requests that have it in hand; see `ServedModel.use`
        self.task = load_task(bundle.manifest, bundle.folder, settings)
        max_wait_s, observe = entry.config.batching.max_wait_ms / 1000, metrics.batch_observer(entry.name)
        queues = {graph: GraphQueue(checked, max_wait_s, observe) for graph, checked in engines.items()}
        self.pipeline = Pipeline(
            self.id, self.task, queues, settings, metrics.encode_seconds.labels(entry.name).observe
        )

    @property
    def main(self) -> CheckedEngine:
        """Of the bundle's first graph. Any others run on the same target."""
        return next(iter(self.engines.values()))

    @property
    def notes(self) -> list[str]:
        """What the user should know about it, for the log."""
        notes = list(self.manifest.notes)
        for checked in self.engines.values():
            notes += [f"not using {each.target}: {each.verdict}" for each in checked.plan.candidates if each.rejected]
            notes += filter(None, [checked.verification.note])
        return notes
