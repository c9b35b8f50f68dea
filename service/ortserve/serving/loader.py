"""Loads a model in four steps: resolve its source, build a bundle, plan for this machine, and open a deployment."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.child import Children
from ortserve.config.device import DeviceChoice
from ortserve.config.server import Settings
from ortserve.config.source import Source
from ortserve.errors import BundleError, ConversionError
from ortserve.runtime.providers import AUTO, provider_of, targets_for
from ortserve.runtime.providers.base import Target
from ortserve.serving.bundles import Built, BundleBuilder
from ortserve.serving.deployment import Deployment, open_deployment
from ortserve.serving.graph_queue import CheckedEngine
from ortserve.serving.load_job import LoadJob, Turns
from ortserve.serving.metrics import Metrics
from ortserve.tuning.opening import open_engine
from ortserve.tuning.plan import Plan
from ortserve.tuning.tuner import Tuner
from ortserve.tuning.verification import verify

log = logging.getLogger(__name__)

_CLOSE_S = 5

Value = TypeVar("Value")


class _UnconvertibleError(ConversionError):
    """No other device would help, unless it runs the original model."""


class Loader:
    """Loads any number of models at once, each from its own thread."""

    def __init__(
        self, settings: Settings, metrics: Metrics | None = None, children: Callable[[], Children] | None = None
    ) -> None:
        self._settings, self._metrics, self._cache = settings, metrics or Metrics(), Cache(settings.cache_dir)
        self._new_children = children or partial(Children, log_output=settings.log_format == "json")
        self._turns, self._jobs, self._closed = Turns(), WeakSet[LoadJob](), False
        self._lock = threading.Lock()

    def close(self) -> bool:
        """Cancels every load. Returns whether their threads have ended."""
        with self._lock:
            self._closed, jobs = True, list(self._jobs)
        for job in jobs:
            job.cancel()
        threads = [job.thread for job in jobs if job.thread and job.thread.is_alive()]
        for thread in threads:
            thread.join(_CLOSE_S / len(threads))
        return not any(thread.is_alive() for thread in threads)

    def load(self, job: LoadJob) -> Deployment:
        """On the first of the config's devices that works."""
        return self._run(job, self._load, discard=lambda deployment: deployment.pipeline.close(0))

    def bundle(self, job: LoadJob) -> Bundle:
        """The bundle alone. Unlike `load`, this asks the hub whether a hub source has a newer commit."""
        return self._run(job, lambda job: self._builder(job).bundle_for(job.entry.source(), ask_hub=True).bundle)

    def _run(self, job: LoadJob, work: Callable[[LoadJob], Value], discard: Callable[[Value], object] = id) -> Value:
        with self._lock:
            job.children, job.cancelled = self._new_children(), job.cancelled or self._closed
            self._jobs.add(job)
        job.require_wanted()
        try:
            with self._cache.in_use():
                return job.run(partial(work, job), self._settings.load_seconds, discard)
        finally:
            self._turns.give_up(job)

    def _load(self, job: LoadJob) -> Deployment:
        choices, convertible = job.entry.config.device_choices(self._settings.device), True
        for choice in choices:
            if not (convertible or choice.runs_original):
                continue
            try:
                return self._load_on(choice, job)
            except ConversionError as error:
                job.require_wanted()
                convertible &= not isinstance(error, _UnconvertibleError)
                job.skipped.append(str(error))
            if choice is not choices[-1]:
                log.warning("%s: trying the next fallback, because %s", job.entry.name, job.skipped[-1])
        raise ConversionError("; and the fallback: ".join(job.skipped))

    def _load_on(self, choice: DeviceChoice, job: LoadJob) -> Deployment:
        # First, so that a missing device fails before a long conversion.
        targets = targets_for(choice.implied_provider, choice.backend, choice.implied_precision)
        source = job.entry.source(convert=not choice.runs_original)
        built = self._build(source, job)
        try:
            engines = self._plan(built, choice, targets, job)
        except (ConversionError, BundleError):
            if not self._discard_if_damaged(built):
                raise
            built = self._build(source, job)
            engines = self._plan(built, choice, targets, job)
        self._turns.give_up(job)  # a user's hooks.py is imported next
        deployment = open_deployment(job.entry, built, engines, self._settings, self._metrics)
        deployment.skipped = list(job.skipped)
        return deployment

    def _build(self, source: Source, job: LoadJob) -> Built:
        # A reopened model must stay the same one, even if its files have changed since.
        old = job.replaces.built if job.replaces and job.reopens else None
        if old and old.source.convert == source.convert and old.bundle.folder.exists():
            return old
        with _offering_torch(source):
            return self._builder(job).bundle_for(source, ask_hub=not source.convert)

    def _plan(
        self, built: Built, choice: DeviceChoice, targets: list[Target], job: LoadJob
    ) -> dict[str, CheckedEngine]:
        """The first graph picks the target, and any others follow it."""
        if choice.implied_provider == AUTO:
            targets = _able_to_take_any_input(targets, built.bundle)
        if choice.runs_original:  # loading user code changes sys.path, so that takes turns too
            self._turns.take(job)
        engines = {}
        for name, graph in built.bundle.graphs.items():
            tuner = Tuner(graph, targets, choice.precision == AUTO, job.entry.config, self._cache, built.source)
            engines[name] = self._engine(tuner, job)
            targets = [engines[name].plan.setup.target]
        return engines

    def _engine(self, tuner: Tuner, job: LoadJob) -> CheckedEngine:
        old = job.replaces.engines.get(tuner.graph.name) if job.replaces else None
        if old and job.reopens and old.architecture_key == tuner.architecture_key:
            return self._checked(tuner, old.plan, job)
        remembered = None if job.retune else tuner.remembered()
        if remembered and (tuner.is_settled(remembered) or job.while_serving):
            try:
                return self._checked(tuner, remembered, job)
            except ConversionError as error:
                log.warning("what the cache holds no longer works, and is made again: %s", error)
                self._cache.drop_derived(tuner.graph.manifest.version)
                remembered = None
        self._turns.take(job)
        inherits = old and old.architecture_key == tuner.architecture_key
        plan = tuner.inherit(old.plan, job.children, job.progress) if old and inherits else None
        plan = plan or tuner.tune(job.children, job.progress, job.retune, not job.while_serving, earlier=remembered)
        return self._checked(tuner, plan, job)

    def _checked(self, tuner: Tuner, plan: Plan, job: LoadJob) -> CheckedEngine:
        job.progress(f"checking on {plan.setup.target}")
        engine, probes = open_engine(tuner.graph, plan.setup, self._cache, tuner.source), tuner.graph.probes
        verification = verify(engine, probes, plan.setup, skip_long=True)
        verification.compared_with = tuner.graph.manifest.compared_with
        return CheckedEngine(engine, plan, verification, probes[0].inputs, tuner.architecture_key)

    def _discard_if_damaged(self, built: Built) -> bool:
        """Reading every byte is too slow for each start, so it waits for a failure."""
        if not (damage := built.bundle.damage()):
            return False
        if built.source.kind == "bundle":
            raise damage from None
        log.warning("%s", damage)
        self._cache.drop(built.bundle.manifest.version)
        return True

    def _builder(self, job: LoadJob) -> BundleBuilder:
        return BundleBuilder(self._cache, job.children, job.progress, lambda: self._turns.take(job), job.while_serving)


@contextmanager
def _offering_torch(source: Source) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        hint = (
            ". `provider: torch` serves a model without converting it"
            if source.convert and source.kind != "onnx"
            else ""
        )
        raise _UnconvertibleError(f"{error}{hint}") from error


def _able_to_take_any_input(targets: list[Target], bundle: Bundle) -> list[Target]:
    """Which requests get an answer must not depend on which provider happened to be faster."""
    raw = [spec for spec in bundle.manifest.graphs.values() if spec.raw_inputs]
    if any(
        "float" not in tensor.dtype and tensor.dtype != "bool"
        for spec in raw
        for tensor in (*spec.inputs, *spec.outputs)
    ):
        return [target for target in targets if not provider_of(target).narrows_numbers]
    return targets
