"""From a model's config to a checked engine: find or build its bundle, then tune, load and verify it."""

import logging
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from ortserve.batching.engine import Engine
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import FileStamps, Origin, bundle_version, recipe_key, stamp_files
from ortserve.child import Children, Progress
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.config.source import Source
from ortserve.errors import BundleError, ConversionError, SourceError
from ortserve.runtime.providers import PROVIDERS, targets_for
from ortserve.runtime.providers.base import Target
from ortserve.tuning.plan import Plan
from ortserve.tuning.tuner import Tuner
from ortserve.tuning.verification import Verification, verify

log = logging.getLogger(__name__)

_BUILD = "ortserve.convert.build:build"


@dataclass(frozen=True)
class Loaded:
    bundle: Bundle
    engine: Engine
    plan: Plan
    verification: Verification
    skipped: list[str]  # why each preferred device was not used
    kind_of_model: str  # see `Tuner`
    other_files: FileStamps  # that the source does not name but its conversion read, as they were at this load


@dataclass(frozen=True)
class _Load:
    progress: Progress
    turn: ExitStack
    retune: bool = False
    while_serving: bool = False
    replaces: Loaded | None = None
    other_files: set[Path] = field(default_factory=set)


class Loader:
    """Loads any number of models at once, each from its own thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cache = Cache(settings.cache_dir)
        self._children = Children(log_output=settings.log_format == "json")
        # One conversion or timing at a time: together they would spoil the timings and add up their memory.
        self._heavy_work = threading.RLock()

    def close(self) -> None:
        self._children.close()

    def load(
        self,
        entry: ModelEntry,
        progress: Progress,
        retune: bool = False,
        while_serving: bool = False,
        replaces: Loaded | None = None,
    ) -> Loaded:
        with ExitStack() as turn:
            return self._load(entry, _Load(progress, turn, retune, while_serving, replaces))

    def bundle(self, entry: ModelEntry, progress: Progress) -> Bundle:
        """The bundle alone. Unlike `load`, this asks the hub whether a hub source has a newer commit."""
        with ExitStack() as turn:
            return self._bundle(entry.source(), _Load(progress, turn), ask_hub=True)[0]

    def _take_turn(self, load: _Load) -> None:
        """Held until the model is loaded, so that it is not left converted but unserved behind other conversions."""
        if not self._heavy_work.acquire(blocking=False):
            load.progress("waiting for another model's conversion")
            self._heavy_work.acquire()
        load.turn.callback(self._heavy_work.release)

    def _load(self, entry: ModelEntry, load: _Load) -> Loaded:
        choices = entry.config.device_choices(self._settings.device)
        skipped: list[str] = []
        convertible = True
        for choice in choices:
            on_torch = choice.provider == "torch"
            if not (convertible or on_torch):
                continue
            try:
                targets = targets_for(choice)  # first, so that a missing device fails before a long conversion
                try:
                    bundle, source = self._bundle(entry.source(convert=not on_torch), load, ask_hub=on_torch)
                except ConversionError as error:
                    convertible = False
                    hint = "" if on_torch else ". `provider: torch` serves a model without converting it"
                    raise ConversionError(f"{error}{hint}") from error
                if choice.implied_provider == "auto":
                    targets = _able_to_take_any_input(targets, bundle)
                tuner = Tuner(bundle, targets, choice.precision == "auto", entry.config, self._cache, source)
                if on_torch:  # loading user code changes sys.path, so that takes turns too
                    self._take_turn(load)
                try:
                    return self._tuned(tuner, load, skipped)
                except (ConversionError, BundleError):
                    # Reading every byte is too slow for each start, so it waits for a reason.
                    if not (damage := bundle.damage()):
                        raise
                    if source.kind == "bundle":
                        raise damage from None
                    log.warning("%s", damage)
                    self._cache.drop(bundle.manifest.version)
                return self._load(entry, load)
            except ConversionError as error:
                skipped.append(str(error))
            if choice is not choices[-1]:
                log.warning("%s: trying the next fallback, because %s", entry.name, skipped[-1])
        raise ConversionError("; and the fallback: ".join(skipped))

    def _tuned(self, tuner: Tuner, load: _Load, skipped: list[str]) -> Loaded:
        bundle, other_files = tuner.bundle, stamp_files(load.other_files)

        def checked(plan: Plan) -> Loaded:
            load.progress(f"checking on {plan.setup.target}")
            engine = plan.setup.load(bundle, self._cache, tuner.source)
            verification = verify(engine, bundle.probes, plan.setup, skip_long=True)
            return Loaded(bundle, engine, plan, verification, skipped, tuner.kind_of_model, other_files)

        if not load.retune and (plan := tuner.remembered()):
            try:
                return checked(plan)
            except ConversionError as error:
                log.warning("what the cache holds no longer works, and is made again: %s", error)
                self._cache.drop_derived(bundle.manifest.version)
        self._take_turn(load)
        old = load.replaces
        if (
            old
            and old.kind_of_model == tuner.kind_of_model
            and (plan := tuner.inherit(old.plan, self._children, load.progress))
        ):
            return checked(plan)
        # Timings taken beside other work will do for now, but not for the next start.
        return checked(tuner.tune(self._children, load.progress, thorough=load.retune, remember=not load.while_serving))

    def _bundle(self, source: Source, load: _Load, ask_hub: bool) -> tuple[Bundle, Source]:
        """Also returns the source, with its download's folder if there was one.

        Without `ask_hub`, a hub source stays at the commit of its last build, and needs no network.
        """
        if source.kind == "bundle":
            return Bundle(source.path), source
        try:
            recipe = recipe_key(source)
        except OSError as error:
            raise SourceError(f"cannot read the model's files: {error}") from error
        if not (ask_hub and source.kind == "hub") and (bundle := self._cache.find(source, recipe)):
            load.other_files.update(self._other_files(source, recipe))
            return bundle, source
        local, origin = self._download(source, load.progress) if source.kind == "hub" else (source, None)
        self._take_turn(load)
        with self._cache.workspace(recipe) as workspace:
            # Another process may have built it while we waited for the lock.
            bundle = self._cache.find(source, recipe, origin)
            if bundle is None:
                arguments = {
                    "source": local.model_dump(mode="json"),
                    "name": source.location if source.kind == "hub" else source.path.name,
                    "recipe": recipe,
                    "commit": origin and origin.commit,
                    "out": str(workspace / "bundle"),
                }
                built = self._children.call(_BUILD, arguments, load.progress, low_priority=load.while_serving)
                origin = Origin.model_validate(built)
                # Otherwise the new files' graph would be kept under the old files' name.
                if bundle_version(source, recipe_key(source), origin) != Bundle(workspace / "bundle").manifest.version:
                    raise SourceError("the model's files changed while they were being converted; try again")
                bundle = self._cache.publish(workspace / "bundle")
            if origin:
                self._cache.write("origins", recipe, origin)
        load.other_files.update(self._other_files(source, recipe))
        return bundle, local

    def _other_files(self, source: Source, recipe: str) -> list[Path]:
        origin = self._cache.read("origins", recipe, Origin) or Origin()
        return [source.path.parent / name for name in origin.files]

    def _download(self, source: Source, progress: Progress) -> tuple[Source, Origin]:
        arguments = {"hub_id": source.location, "revision": source.revision, "with_code": source.trust_remote_code}
        download = self._children.call("ortserve.convert.hub:download", arguments, progress)
        local = source.model_copy(update={"kind": "folder", "location": download["folder"]})
        return local, Origin(commit=download["commit"])


def _able_to_take_any_input(targets: list[Target], bundle: Bundle) -> list[Target]:
    """Which requests get an answer must not depend on which provider happened to be faster."""
    manifest = bundle.manifest
    dtypes = [spec.dtype for spec in manifest.inputs] + [spec.dtype for spec in manifest.outputs]
    if manifest.task == "tensor" and any("int" in dtype for dtype in dtypes):
        return [target for target in targets if not PROVIDERS[target.provider].narrows_numbers]
    return targets
