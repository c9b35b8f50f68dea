"""The shadows that run for one model: those that its config asks for, and those of the rollout guard."""

from collections.abc import Callable, Mapping

from ortserve.config.discovery import ModelEntry
from ortserve.models.comparison import Comparison
from ortserve.models.edit import Versions
from ortserve.models.routes import ModelState
from ortserve.models.shadow import Shadow
from ortserve.models.spare_capacity import SpareCapacity
from ortserve.telemetry.metrics import Metrics


class ShadowSet:
    def __init__(self, metrics: Metrics, spare: SpareCapacity) -> None:
        self._metrics = metrics
        self._spare = spare
        self._of_config: list[Shadow] = []
        self._of_guard: list[Shadow] = []

    @property
    def running(self) -> tuple[Shadow, ...]:
        return (*self._of_config, *self._of_guard)

    @property
    def comparisons(self) -> dict[str, Comparison]:
        return {each.comparison.id.version: each.comparison for each in self.running}

    def follow_config(self, entry: ModelEntry, versions: Versions, traffic: Mapping[str, float]) -> None:
        """A shadow goes on, with its comparison so far, unless a version on either side has been replaced."""
        unwanted = self._of_config
        self._of_config = []
        for name, version in versions.items():
            against = [versions[other] for other in traffic if other != name]
            share = entry.config.versions[name].shadow if name in entry.config.versions else 0
            if not (against and share):
                continue
            sides = version.serial, frozenset(each.serial for each in against)
            if shadow := next((each for each in unwanted if each.comparison.sides == sides), None):
                unwanted.remove(shadow)
                shadow.share = share
            else:
                shadow = Shadow(version, against, share, Comparison(name, version, against, self._metrics), self._spare)
            self._of_config.append(shadow)
        for shadow in unwanted:
            shadow.stop()

    def start_guard(self, serving: ModelState, new: Versions, on_compared: Callable[[], None]) -> list[Comparison]:
        for name, version in new.items():
            against = [serving.versions[name]] if name in serving.traffic else serving.essential
            label = version.id.version + ("-edited" if version.id.version in serving.by_pin else "")
            comparison = Comparison(label, version, against, self._metrics)
            self._of_guard.append(Shadow(version, against, 1, comparison, self._spare, on_compared))
        return [each.comparison for each in self._of_guard]

    def stop_guard(self) -> bool:
        """Returns whether the guard had any."""
        stopped = self._of_guard
        self._of_guard = []
        for shadow in stopped:
            shadow.stop()
        return bool(stopped)
