"""All the shadows of one server: those that the configs ask for, and those of guarded reloads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ortserve.serving.comparison import Comparison
from ortserve.serving.deployment import Deployment
from ortserve.serving.metrics import Metrics
from ortserve.serving.served_model import ServedModel
from ortserve.serving.shadow import Shadow
from ortserve.serving.spare_capacity import SpareCapacity

Pairing = tuple[Deployment, list[Deployment]]  # a version, and those whose requests it also runs


class Shadows:
    """Thread-safe."""

    def __init__(self, serving: Callable[[], Sequence[Deployment]], metrics: Metrics) -> None:
        self._spare, self._metrics = SpareCapacity(lambda: [each.pipeline for each in serving()]), metrics
        self.by_number: dict[int, Shadow] = {}  # until its thread has ended
        self._of_guards, self._lock = set[int](), threading.Lock()

    def follow_config(self, model: ServedModel) -> None:
        """A comparison starts afresh when either side of it changes."""
        routing, versions = model.routing, model.entry.config.versions
        with self._lock:
            unwanted = [each for each in self.of(model) if each.number not in self._of_guards]
            served = {(each.id, each.manifest.version) for each in routing.deployments.values()}
            model.comparisons = {name: x for name, x in model.comparisons.items() if (x.id, x.bundle) in served}
            for name, deployment in routing.deployments.items():
                against = [routing.deployments[other] for other in routing.traffic if other != name]
                if not (against and name in versions and versions[name].shadow):
                    continue
                if shadow := next(
                    (x for x in unwanted if (x.deployment, {*x.against}) == (deployment, {*against})), None
                ):
                    unwanted.remove(shadow)
                shadow = shadow or self._start(model, (deployment, against))
                shadow.share, model.comparisons = versions[name].shadow, model.comparisons | {name: shadow.comparison}
            self._stop(model, unwanted)
            self._announce(model)

    @contextmanager
    def guarding(self, model: ServedModel, pairings: Sequence[Pairing]) -> Iterator[list[Comparison]]:
        with self._lock:
            shadows = [self._start(model, pairing) for pairing in pairings]
            self._announce(model)
            (waiting := self._metrics.rollout_waiting.labels(model.entry.name)).inc()
            self._of_guards |= (numbers := {each.number for each in shadows})
        try:
            yield [each.comparison for each in shadows]
        finally:
            with self._lock:
                self._of_guards -= numbers
                waiting.dec()
                self._stop(model, shadows)

    def of(self, model: ServedModel) -> list[Shadow]:
        return [shadow for each in model.shadows if (shadow := self.by_number.get(each.number))]

    def wait_for_stopped(self, timeout_s: float) -> None:
        for shadow in list(self.by_number.values()):
            if shadow.is_closed:
                shadow.close(timeout_s)

    def close(self, timeout_s: float) -> bool:
        """Returns whether their threads ended in time."""
        ended = [each.close(timeout_s) for each in list(self.by_number.values())]
        return all(ended)

    def _start(self, model: ServedModel, pairing: Pairing) -> Shadow:
        deployment, against = pairing
        # An edit may have the name of the version that it is to replace.
        is_edit = model.routing.by_version.get(name := deployment.id.version, deployment) is not deployment
        comparison = Comparison(f"{name}-edited" if is_edit else name, deployment, against, self._metrics)
        shadow = Shadow(deployment, against, comparison, self._spare)
        self.by_number[shadow.number] = shadow
        shadow.start(on_end=lambda: self.by_number.pop(shadow.number))
        model.shadows = (*model.shadows, shadow)
        model.comparisons = model.comparisons | {shadow.comparison.id.version: shadow.comparison}
        return shadow

    def _announce(self, model: ServedModel) -> None:
        self._metrics.shadow_agreement.remove_by_labels({"model": model.entry.name})
        for comparison in model.comparisons.values():
            self._metrics.shadow_agreement.labels(*comparison.id).set_function(comparison.agreement)

    def _stop(self, model: ServedModel, shadows: Sequence[Shadow]) -> None:
        model.shadows = tuple(each for each in model.shadows if each not in shadows)
        for shadow in shadows:
            shadow.close()
