"""Loads a model in four steps: resolve its source, build a bundle, plan for this machine, and open a deployment."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.child import Children, Progress
from ortserve.config.device import DeviceChoice
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.config.source import Source
from ortserve.errors import BundleError, ConversionError
from ortserve.runtime.providers import AUTO, provider_of, targets_for
from ortserve.runtime.providers.base import Target
from ortserve.serving.bundles import Built, BundleBuilder
from ortserve.serving.deployment import Deployment
from ortserve.serving.graph_queue import CheckedEngine
from ortserve.serving.metrics import Metrics
from ortserve.tuning.opening import open_engine
from ortserve.tuning.plan import Plan
from ortserve.tuning.tuner import Tuner
from ortserve.tuning.verification import verify

log = logging.getLogger(__name__)


@dataclass
class LoadJob:
    """One load of one model."""

    entry: ModelEntry
    progress: Progress
    retune: bool = False
    while_serving: bool = False  # so it runs at low priority, and its timings are not remembered
    replaces: Deployment | None = None
    skipped: list[str] = field(default_factory=list)  # why each device so far was not used
    held: ExitStack = field(default_factory=ExitStack)  # until the load ends


class _UnconvertibleError(ConversionError):
    """No other device would help, unless it runs the original model."""


class Loader:
    """Loads any number of models at once, each from its own thread."""

    def __init__(self, settings: Settings, metrics: Metrics | None = None, children: Children | None = None) -> None:
        self._settings, self._metrics, self._cache = settings, metrics or Metrics(), Cache(settings.cache_dir)
        self._children = children or Children(log_output=settings.log_format == "json")
        # One conversion or timing at a time: together they would spoil the timings and add up their memory.
        self._heavy_work = threading.RLock()

    def close(self) -> None:
        self._children.close()

    def load(self, job: LoadJob) -> Deployment:
        """On the first of the config's devices that works."""
        choices, convertible = job.entry.config.device_choices(self._settings.device), True
        with job.held:
            for choice in choices:
                if not (convertible or choice.runs_original):
                    continue
                try:
                    return self._load_on(choice, job)
                except ConversionError as error:
                    convertible &= not isinstance(error, _UnconvertibleError)
                    job.skipped.append(str(error))
                if choice is not choices[-1]:
                    log.warning("%s: trying the next fallback, because %s", job.entry.name, job.skipped[-1])
        raise ConversionError("; and the fallback: ".join(job.skipped))

    def bundle(self, job: LoadJob) -> Bundle:
        """The bundle alone. Unlike `load`, this asks the hub whether a hub source has a newer commit."""
        with job.held:
            return self._builder(job).bundle_for(job.entry.source(), ask_hub=True).bundle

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
        return Deployment(
            job.entry, built.bundle, engines, self._settings, self._metrics, job.skipped, built.other_files
        )

    def _build(self, source: Source, job: LoadJob) -> Built:
        with _offering_torch(source):
            return self._builder(job).bundle_for(source, ask_hub=not source.convert)

    def _plan(
        self, built: Built, choice: DeviceChoice, targets: list[Target], job: LoadJob
    ) -> dict[str, CheckedEngine]:
        """The first graph picks the target, and any others follow it."""
        if choice.implied_provider == AUTO:
            targets = _able_to_take_any_input(targets, built.bundle)
        if choice.runs_original:  # loading user code changes sys.path, so that takes turns too
            self._take_turn(job)
        engines = {}
        for name, graph in built.bundle.graphs.items():
            tuner = Tuner(graph, targets, choice.precision == AUTO, job.entry.config, self._cache, built.source)
            engines[name] = self._remembered_engine(tuner, job) or self._checked(tuner, self._new_plan(tuner, job), job)
            targets = [engines[name].plan.setup.target]
        return engines

    def _remembered_engine(self, tuner: Tuner, job: LoadJob) -> CheckedEngine | None:
        if job.retune or not (plan := tuner.remembered()):
            return None
        try:
            return self._checked(tuner, plan, job)
        except ConversionError as error:
            log.warning("what the cache holds no longer works, and is made again: %s", error)
            self._cache.drop_derived(tuner.graph.manifest.version)
            return None

    def _new_plan(self, tuner: Tuner, job: LoadJob) -> Plan:
        self._take_turn(job)
        old = job.replaces and job.replaces.engines.get(tuner.graph.name)
        same = old and old.architecture_key == tuner.architecture_key
        if old and same and (plan := tuner.inherit(old.plan, self._children, job.progress)):
            return plan
        return tuner.tune(self._children, job.progress, thorough=job.retune, remember=not job.while_serving)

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
        return BundleBuilder(self._cache, self._children, job.progress, lambda: self._take_turn(job), job.while_serving)

    def _take_turn(self, job: LoadJob) -> None:
        """Held until the model is loaded, so that it is not left converted but unserved behind other conversions."""
        if not self._heavy_work.acquire(blocking=False):
            job.progress("waiting for another model's conversion")
            self._heavy_work.acquire()
        job.held.callback(self._heavy_work.release)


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
