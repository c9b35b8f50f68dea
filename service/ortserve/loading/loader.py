"""Loads a model in four steps: resolve its source, build a bundle, plan for this machine, and open an executor."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import FileStamps, named_files, stamp_files
from ortserve.child import Children
from ortserve.config.device import DeviceChoice
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import BundleError, ConfigError, ConversionError, DeviceError, OrtserveError
from ortserve.executor.checked import CheckedEngine
from ortserve.executor.devices import DeviceWatch
from ortserve.loading.bundles import Built, BundleBuilder
from ortserve.loading.load import Load, Purpose
from ortserve.loading.lock import LoadLock
from ortserve.loading.meter import weight_sizes
from ortserve.loading.opening import open_executor
from ortserve.loading.planning import Planner
from ortserve.loading.prepared import Prepared
from ortserve.loading.version import Version, version_id
from ortserve.pipeline.call import VersionId
from ortserve.pipeline.chain import ChainPipeline
from ortserve.pipeline.pipeline import Pipeline
from ortserve.runtime.providers import AUTO, provider_of, targets_for
from ortserve.runtime.providers.base import Target
from ortserve.storage.downloads import Downloads
from ortserve.tasks import load_task
from ortserve.tasks.chain import Chain
from ortserve.telemetry.metrics import Metrics
from ortserve.tuning.plan import Plan
from ortserve.tuning.tuner import PLANS, Tuner

log = logging.getLogger(__name__)

_CLOSE_S = 5
_USUAL_OVERHEAD = 1.3  # a loaded model's memory over its weights', until that has been measured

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
        self.cache = Cache(settings.cache_dir)
        self.downloads = downloads or Downloads(settings)
        self._settings = settings
        self._metrics = metrics or Metrics()
        self._new_children = children or partial(Children, log_output=settings.log_format == "json")
        # Conversions would add up their memory, and timings would spoil each other. A load that converts keeps that
        # lock while it is timed, so that it is not left unserved behind other conversions. One that only has to be
        # timed does not wait for it; if that spoils its timings, it is timed again later.
        self._converting = LoadLock("conversion")
        self._timing = LoadLock("timing")
        self._loads = WeakSet[Load]()
        self._plans_by_architecture: dict[str, Plan] = {}

    def prepare(self, entry: ModelEntry, purpose: Purpose = Purpose.ALONE, **options: Any) -> Load:
        """Call it and `close` from one thread. The `options` are fields of `Load`."""
        load = Load(entry, self._new_children(), purpose, **options)
        self._loads.add(load)
        return load

    def let_go_first(self, load: Load) -> None:
        """Before any load has started: others convert only after this one, even if it has to download first."""
        self._converting.acquire(load)

    def load(self, load: Load) -> Version:
        """On the first of the config's devices that works."""
        return self._run(load, self._load, discard=lambda version: version.pipeline.close(0))

    def convert(self, load: Load) -> Prepared:
        """All that is slow about a load, so that one with the result takes no hashing, timing or child process."""
        return self._run(load, self._convert)

    def bundle(self, load: Load) -> Bundle:
        """The bundle alone. Unlike `load`, this asks the hub for a newer commit, and trusts no cached bundle."""

        def build(load: Load) -> Bundle:
            self.downloads.fetch_entry(load.entry)
            source = self.downloads.local_entry(load.entry).source()
            return self._builder(load, True).bundle_for(source, refresh=True).bundle

        return self._run(load, build)

    def is_current(self, version: Version, entry: ModelEntry) -> bool:
        """Whether loading `entry` would read the same config and files again. It contacts nobody."""
        others = version.built.other_files
        are_others_same = others == stamp_files(stamp[0] for stamp in others)
        return version.entry == entry and version.stamps == self._stamps(entry) and are_others_same

    def remember_plans(self, version: Version) -> None:
        for checked in version.executor.plans.values():
            self.cache.write(PLANS, checked.cache_key, checked.plan)

    def close(self) -> bool:
        """Cancels every load. Returns whether their threads have ended."""
        loads = list(self._loads)
        for load in loads:
            load.cancel()
        give_up = time.monotonic() + _CLOSE_S
        return all(load.has_ended(max(give_up - time.monotonic(), 0)) for load in loads)

    def _stamps(self, entry: ModelEntry) -> FileStamps | None:
        with suppress(OrtserveError, OSError):  # its load will report that
            return stamp_files(named_files(self.downloads.local_entry(entry).source()))
        return None

    def _run(self, load: Load, work: Callable[[Load], Value], discard: Callable[[Value], object] = id) -> Value:
        try:
            load.require_wanted()
            with self.cache.in_use():
                return load.run(partial(work, load), self._settings.load_seconds, discard)
        finally:
            self._timing.release(load)
            self._converting.release(load)

    def _load(self, load: Load) -> Version:
        if load.prepared:
            load.must_be = load.prepared.built()
        if load.must_be:
            stamps = load.replaces.stamps if load.replaces else None
        else:
            self.downloads.fetch_entry(load.entry)
            stamps = self._stamps(load.entry)
        if load.entry.config.uses:
            return self._load_chain(load, stamps)
        (built, engines, dropped), skipped = self._with_first_choice(load, self._engines_on)
        self._converting.release(load)  # a user's hooks.py is imported next
        identity = version_id(load.entry, built)
        with load.meter.measuring():
            pipeline = self._pipeline(identity, load, built, engines, dropped)
        return Version(identity, load.entry, built, pipeline, stamps, skipped, load.meter)

    def _convert(self, load: Load) -> Prepared:
        self.downloads.fetch_entry(load.entry)
        return self._with_first_choice(load, self._prepared_for)[0]

    def _prepared_for(self, choice: DeviceChoice, load: Load) -> Prepared:
        usable = list(_usable_devices(choice, {}, may_drop=True).values())
        built = self._build(choice, load)
        planner = Planner(load, partial(self._timing.acquire, load), [])
        targets = _suited(usable[0], choice, built.bundle)
        for graph in built.bundle.graphs.values():
            tuner = Tuner(graph, targets, choice.precision == AUTO, load.entry.config, self.cache, built.source)
            targets = [planner.plan(tuner, self._plans_by_architecture).setup.target]
        self._timing.release(load)
        self._converting.release(load)
        manifest = built.bundle.manifest
        least = weight_sizes(manifest, targets[0].precision, ",".join(each[0].backend for each in usable))
        guess = {device: int(size * _USUAL_OVERHEAD) for device, size in least.items()}
        task = load_task(manifest, built.bundle.folder, self._settings, own_folder=built.bundle.folder)
        return Prepared.of(load.entry, built, task, least, guess)

    def _with_first_choice(
        self, load: Load, attempt: Callable[[DeviceChoice, Load], Value]
    ) -> tuple[Value, tuple[str, ...]]:
        """Of the config's devices. It also returns why each earlier one did not work."""
        choices = self._choices(load)
        skipped: list[str] = []
        is_convertible = True
        for choice in choices:
            if not (is_convertible or choice.runs_original):
                continue
            try:
                return attempt(choice, load), tuple(skipped)
            except ConversionError as error:
                load.require_wanted()
                is_convertible &= not isinstance(error, _UnconvertibleError)
                skipped.append(str(error))
                if choice is not choices[-1]:
                    log.warning("%s: trying the next fallback, because %s", load.entry.title, error)
        raise ConversionError("; and the fallback: ".join(skipped))

    def _choices(self, load: Load) -> list[DeviceChoice]:
        choices = load.entry.config.device_choices(self._settings.device)
        if choices[-1].implied_provider == AUTO and not any(each.runs_original for each in choices):
            with suppress(OrtserveError):  # the load reports that
                if self.downloads.local_entry(load.entry).source().may_need_torch:
                    return [*choices, DeviceChoice.on_torch()]
        return choices

    def _load_chain(self, load: Load, stamps: FileStamps | None) -> Version:
        built = self._builder(load, False).bundle_for(self.downloads.local_entry(load.entry).source())
        self._converting.release(load)
        task = load_task(built.bundle.manifest, built.bundle.folder, self._settings)
        if not isinstance(task, Chain):
            raise ConfigError(f"`uses` is for a chain, and this bundle's task is {built.bundle.manifest.task}")
        identity = version_id(load.entry, built)
        return Version(identity, load.entry, built, ChainPipeline(identity, task, self._settings), stamps)

    def _pipeline(
        self, identity: VersionId, load: Load, built: Built, engines: dict[str, CheckedEngine], dropped: dict[str, str]
    ) -> Pipeline:
        settings = self._settings
        devices = DeviceWatch(dropped, load.on_device_fault)
        executor = open_executor(identity, load.entry, engines, devices, settings, self._metrics)
        old = load.replaces
        try:
            if old and old.built is built and old.task.sends_bytes == executor.takes_bytes:
                task = old.task  # so that its hooks keep their state
            else:
                task = load_task(built.bundle.manifest, built.bundle.folder, settings, executor.takes_bytes)
        except BaseException:
            executor.close(0)
            raise
        return Pipeline(identity, task, executor, settings, self._metrics.encoding_observer(identity))

    def _engines_on(self, choice: DeviceChoice, load: Load) -> tuple[Built, dict[str, CheckedEngine], dict[str, str]]:
        """Of several devices, the first that works is tuned, and the others follow its plan.

        It also returns why each of the rest was dropped.
        """
        dropped: dict[str, str] = {}
        # First, so that a missing device fails before a long conversion.
        usable = _usable_devices(choice, dropped, may_drop=load.is_while_serving)
        while True:
            backend = next(iter(usable))
            targets = usable.pop(backend)
            more_backends = [each[0].backend for each in usable.values()]
            planner = Planner(load, partial(self._timing.acquire, load), more_backends, dropped)
            try:
                return *self._engines_with(planner, choice, targets), dropped
            except ConversionError as error:
                load.require_wanted()
                if not usable or isinstance(error, _UnconvertibleError):
                    raise
                dropped[backend] = str(error)

    def _engines_with(
        self, planner: Planner, choice: DeviceChoice, targets: list[Target]
    ) -> tuple[Built, dict[str, CheckedEngine]]:
        built = self._build(choice, planner.load)
        try:
            return built, self._plan(built, choice, targets, planner)
        except (ConversionError, BundleError):
            if not self._discard_if_damaged(built):
                raise
        built = self._build(choice, planner.load)
        return built, self._plan(built, choice, targets, planner)

    def _build(self, choice: DeviceChoice, load: Load) -> Built:
        kept = load.must_be
        convert = not choice.runs_original
        if kept and convert and kept.source.convert and kept.is_on_disk:
            return kept
        source = self.downloads.local_entry(load.entry).source(convert)
        choices = load.entry.config.device_choices(self._settings.device)
        evaluate = convert and any(each.implied_precision != "fp32" for each in choices)
        try:
            built = self._builder(load, evaluate).bundle_for(source)
        except ConversionError as error:
            raise _UnconvertibleError(str(error)) from error
        if not built.bundle.graphs:
            raise ConfigError("this bundle is a chain; list the models that it calls under `uses` in model.yaml")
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
        targets = _suited(targets, choice, built.bundle)
        config = planner.load.entry.config
        engines = {}
        try:
            if choice.runs_original:  # loading a user's code changes sys.path, so that takes turns too
                planner.before_timing()
            for name, graph in built.bundle.graphs.items():
                tuner = Tuner(graph, targets, choice.precision == AUTO, config, self.cache, built.source)
                engines[name] = planner.engine(tuner)
                targets = [engines[name].checked.plan.setup.target]
        finally:
            self._timing.release(planner.load)
        return engines

    def _discard_if_damaged(self, built: Built) -> bool:
        """Reading every byte is too slow for each start, so it waits for a failure."""
        if not (damage := built.bundle.damage()):
            return False
        if built.source.kind == "bundle":
            raise damage from None
        log.warning("%s", damage)
        self.cache.drop(built.bundle.manifest.version)
        return True

    def _builder(self, load: Load, evaluate: bool) -> BundleBuilder:
        before_converting = partial(self._converting.acquire, load)
        return BundleBuilder(
            self.cache, load.children, load.progress, before_converting, evaluate, load.is_while_serving
        )


def _usable_devices(choice: DeviceChoice, dropped: dict[str, str], may_drop: bool) -> dict[str, list[Target]]:
    """The targets of each backend. At the start a missing one is a mistake in the config, and later it has failed."""
    backends = (choice.backend or "").split(",")
    usable = {}
    for backend in backends:
        try:
            usable[backend] = targets_for(choice.implied_provider, backend or None, choice.implied_precision)
        except DeviceError as error:
            dropped[backend] = str(error)
            if not may_drop or len(dropped) == len(backends):
                raise
    return usable


def _suited(targets: list[Target], choice: DeviceChoice, bundle: Bundle) -> list[Target]:
    """Which requests get an answer must not depend on which provider happened to be faster."""
    raw = [spec for spec in bundle.manifest.graphs.values() if spec.raw_inputs]
    if choice.implied_provider == AUTO and any(
        ("float" not in tensor.dtype and tensor.dtype != "bool") or getattr(tensor, "takes_missing", False)
        for spec in raw
        for tensor in (*spec.inputs, *spec.outputs)
    ):
        return [target for target in targets if not provider_of(target).narrows_numbers]
    return targets
