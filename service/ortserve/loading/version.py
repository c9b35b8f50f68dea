"""One config of a model, ready to answer."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from ortserve.bundle.identity import FileStamps
from ortserve.bundle.manifest import Manifest
from ortserve.config.discovery import ModelEntry
from ortserve.executor.executor import Executor
from ortserve.loading.bundles import Built
from ortserve.loading.meter import Meter, Sizes, weight_sizes
from ortserve.loading.prepared import Prepared
from ortserve.pipeline.call import VersionId
from ortserve.pipeline.chain import ChainPipeline
from ortserve.pipeline.pipeline import Pipeline
from ortserve.runtime.session import Execution
from ortserve.tasks.common.base import Task

_serials = count()
_SOFTWARE = "it runs on a software adapter and not on a GPU, which is much slower than `provider: cpu`"


@dataclass(frozen=True, eq=False)
class Version:
    """After its device has failed, or it has been timed again, a new one takes its place."""

    id: VersionId
    entry: ModelEntry
    built: Built
    pipeline: Pipeline | ChainPipeline
    stamps: FileStamps | None = None  # of the files that its config names, from before they were read
    skipped: tuple[str, ...] = ()  # why each preferred device was not used
    meter: Meter = field(default_factory=Meter)  # of its load
    serial: int = field(default_factory=partial(next, _serials))  # refers to it without keeping it in memory

    @property
    def task(self) -> Task[Any]:
        return self.pipeline.task

    @property
    def executor(self) -> Executor:
        return self.pipeline.executor

    @property
    def manifest(self) -> Manifest:
        return self.built.bundle.manifest

    @property
    def execution(self) -> Execution:
        return self.executor.execution

    @property
    def sizes(self) -> Sizes:
        return self.meter.sizes | self._weight_sizes()

    def prepared(self) -> Prepared:
        return Prepared.of(self.entry, self.built, self.task, self._weight_sizes(), self.sizes)

    @property
    def is_on_fallback(self) -> bool:
        return bool(self.skipped or self.executor.devices.dropped)

    @property
    def warnings(self) -> list[str]:
        fallback = [f"it runs on a fallback, because {reason}" for reason in self.skipped]
        dropped = [f"not using {backend}: {reason}" for backend, reason in self.executor.devices.dropped.items()]
        software = [_SOFTWARE] if self.execution.software else []
        return [*self.manifest.warnings, *fallback, *dropped, *software]

    @property
    def notes(self) -> list[str]:
        """What the user should know about it, for the log."""
        notes = list(self.manifest.notes)
        for checked in self.executor.plans.values():
            setup = checked.plan.setup
            second = setup.second_pass
            unused = [each for each in checked.plan.candidates if not (second and each.target == setup.target)]
            notes += [f"not using {each}: {each.verdict}" for each in unused if each.rejected]
            if second:
                notes.append(f"about {second.expected_share:.0%} of rows are close calls, and run again in FP32")
            if checked.plan.is_provisional:
                notes.append("its speed was measured while the machine was busy, and will be again once that is idle")
            notes += filter(None, [checked.verification.note])
        return notes

    def example(self) -> Any:
        """An `inputs` value that it answers: the config's, or else its task's. None if none is known."""
        if (value := self.entry.config.example) is None:
            return self.task.example()
        with suppress(ValueError):
            value = json.loads(value) if value.lstrip().startswith(("[", "{")) else value
        return [value] if self.task.signature.takes in ("numbers", "json") else value

    def _weight_sizes(self) -> Counter[str]:
        return weight_sizes(self.manifest, self.execution.precision, self.execution.backend)


def version_id(entry: ModelEntry, built: Built) -> VersionId:
    return VersionId(entry.name, entry.version or built.bundle.manifest.version)
