"""Loads a model in four steps: resolve its source, build a bundle, plan for this machine, and open a deployment."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import FileStamps, named_files, stamp_files
from ortserve.child import Children
from ortserve.config.device import DeviceChoice
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import BundleError, ConversionError, DeviceError, OrtserveError
from ortserve.runtime.providers import AUTO, provider_of, targets_for
from ortserve.runtime.providers.base import Target
from ortserve.serving.accepted import Accepted
from ortserve.serving.bundles import Built, BundleBuilder
from ortserve.serving.deployment import Deployment, open_deployment
from ortserve.serving.graph_queue import CheckedEngine
from ortserve.serving.load_job import LoadJob, Turns
from ortserve.serving.metrics import Metrics
from ortserve.serving.planning import Planner
from ortserve.storage.downloads import Downloads
from ortserve.tuning.tuner import Tuner

log = logging.getLogger(__name__)

_CLOSE_S = 5

Value = TypeVar("Value")


class _UnconvertibleError(ConversionError):
    """No other device would help, unless it runs the original model."""


class Loader:
    """Loads any number of models at once, each from its own thread."""

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics | None = None,
        children: Callable[[], Children] | None = None,
        downloads: Downloads | None = None,
    ) -> None:
        self._settings, self._metrics, self._cache = settings, metrics or Metrics(), Cache(settings.cache_dir)
        self._new_children = children or partial(Children, log_output=settings.log_format == "json")
        self._turns, self._jobs, self._closed = Turns(), WeakSet[LoadJob](), False
        self.downloads, self._lock = downloads or Downloads(settings), threading.Lock()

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

    def let_go_first(self, job: LoadJob) -> None:
        """Before any load has started: others convert only after this one, even if it has to download first."""
        self._turns.take(job)

    def load(self, job: LoadJob) -> Deployment:
        """On the first of the config's devices that works."""
        return self._run(job, self._load, discard=lambda deployment: deployment.pipeline.close(0))

    def bundle(self, job: LoadJob) -> Bundle:
        """The bundle alone. Unlike `load`, this asks the hub for a newer commit, and trusts no cached bundle."""

        def build(job: LoadJob) -> Bundle:
            self.downloads.fetch_entry(job.entry)
            return (
                self._builder(job, True).bundle_for(self.downloads.local_entry(job.entry).source(), refresh=True).bundle
            )

        return self._run(job, build)

    def is_current(self, deployment: Deployment, entry: ModelEntry) -> bool:
        """Whether loading `entry` would read the same config and files again. It contacts nobody."""
        others = deployment.built.other_files
        return (deployment.entry, deployment.stamps, others) == (
            entry,
            self._stamps(entry),
            stamp_files(stamp[0] for stamp in others),
        )

    def accepted(self, entry: ModelEntry) -> Accepted:
        return Accepted(self._cache, entry)

    def _stamps(self, entry: ModelEntry) -> FileStamps | None:
        with suppress(OrtserveError, OSError):  # its load will report that
            return stamp_files(named_files(self.downloads.local_entry(entry).source()))
        return None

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
        if job.must_be:
            stamps = job.replaces.stamps if job.replaces else None
        else:
            self.downloads.fetch_entry(job.entry)
            stamps = self._stamps(job.entry)
        deployment = self._load_on_any(job)
        deployment.stamps = stamps
        return deployment

    def _load_on_any(self, job: LoadJob) -> Deployment:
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
                log.warning("%s: trying the next fallback, because %s", job.entry.title, job.skipped[-1])
        raise ConversionError("; and the fallback: ".join(job.skipped))

    def _load_on(self, choice: DeviceChoice, job: LoadJob) -> Deployment:
        """Of several devices, the first that works is tuned, and the others follow its plan."""
        dropped: dict[str, str] = {}
        # First, so that a missing device fails before a long conversion.
        usable = _usable_devices(choice, dropped, may_drop=job.while_serving)
        while True:
            targets = usable.pop(backend := next(iter(usable)))
            planner = Planner(
                job, partial(self._turns.take, job), [each[0].backend for each in usable.values()], dropped
            )
            try:
                return self._load_with(planner, choice, targets)
            except ConversionError as error:
                job.require_wanted()
                if not usable or isinstance(error, _UnconvertibleError):
                    raise
                dropped[backend] = str(error)

    def _load_with(self, planner: Planner, choice: DeviceChoice, targets: list[Target]) -> Deployment:
        job = planner.job
        built = self._build(choice, job)
        try:
            engines = self._plan(built, choice, targets, planner)
        except (ConversionError, BundleError):
            if not self._discard_if_damaged(built):
                raise
            built = self._build(choice, job)
            engines = self._plan(built, choice, targets, planner)
        self._turns.give_up(job)  # a user's hooks.py is imported next
        deployment = open_deployment(job.entry, built, engines, self._settings, self._metrics)
        deployment.skipped, deployment.pipeline.device.dropped = list(job.skipped), planner.dropped
        return deployment

    def _build(self, choice: DeviceChoice, job: LoadJob) -> Built:
        kept, convert = job.must_be, not choice.runs_original
        if kept and convert and kept.source.convert and kept.is_on_disk:
            return kept
        source = self.downloads.local_entry(job.entry).source(convert)
        choices = job.entry.config.device_choices(self._settings.device)
        evaluate = convert and any(each.implied_precision != "fp32" for each in choices)
        try:
            built = self._builder(job, evaluate).bundle_for(source)
        except ConversionError as error:
            raise _UnconvertibleError(str(error)) from error
        if kept and not built.is_same_model(source, kept):
            raise DeviceError(
                f"provider {choice.implied_provider} needs the files of version {kept.bundle.manifest.version}, and "
                "they have been edited since"
            )
        return built

    def _plan(
        self, built: Built, choice: DeviceChoice, targets: list[Target], planner: Planner
    ) -> dict[str, CheckedEngine]:
        """The first graph picks the target, and any others follow it."""
        if choice.implied_provider == AUTO:
            targets = _able_to_take_any_input(targets, built.bundle)
        if choice.runs_original:  # loading user code changes sys.path, so that takes turns too
            planner.take_turn()
        config, engines = planner.job.entry.config, {}
        for name, graph in built.bundle.graphs.items():
            tuner = Tuner(graph, targets, choice.precision == AUTO, config, self._cache, built.source)
            engines[name] = planner.engine(tuner)
            targets = [engines[name].plan.setup.target]
        return engines

    def _discard_if_damaged(self, built: Built) -> bool:
        """Reading every byte is too slow for each start, so it waits for a failure."""
        if not (damage := built.bundle.damage()):
            return False
        if built.source.kind == "bundle":
            raise damage from None
        log.warning("%s", damage)
        self._cache.drop(built.bundle.manifest.version)
        return True

    def _builder(self, job: LoadJob, evaluate: bool) -> BundleBuilder:
        take_turn = partial(self._turns.take, job)
        return BundleBuilder(self._cache, job.children, job.progress, take_turn, evaluate, job.while_serving)


def _usable_devices(choice: DeviceChoice, dropped: dict[str, str], may_drop: bool) -> dict[str, list[Target]]:
    """The targets of each backend. At the start a missing one is a mistake in the config, and later it has failed."""
    backends, usable = (choice.backend or "").split(","), {}
    for backend in backends:
        try:
            usable[backend] = targets_for(choice.implied_provider, backend or None, choice.implied_precision)
        except DeviceError as error:
            dropped[backend] = str(error)
            if not may_drop or len(dropped) == len(backends):
                raise
    return usable


def _able_to_take_any_input(targets: list[Target], bundle: Bundle) -> list[Target]:
    """Which requests get an answer must not depend on which provider happened to be faster."""
    raw = [spec for spec in bundle.manifest.graphs.values() if spec.raw_inputs]
    if any(
        ("float" not in tensor.dtype and tensor.dtype != "bool") or getattr(tensor, "takes_missing", False)
        for spec in raw
        for tensor in (*spec.inputs, *spec.outputs)
    ):
        return [target for target in targets if not provider_of(target).narrows_numbers]
    return targets
