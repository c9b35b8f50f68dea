"""From a source to its bundle: found in the cache, or downloaded and built."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import FileStamps, Origin, bundle_version, digest, network_key, recipe_key, stamp_files
from ortserve.bundle.manifest import BUILD_RULES, Manifest
from ortserve.child import Children, Progress
from ortserve.config.source import Source
from ortserve.errors import BundleError, ConfigError, ConversionError, SourceError
from ortserve.release import __version__

_BUILDER = "ortserve.builder.build"
_NETWORKS = "networks"
_UNCONVERTIBLE = "unconvertible"


class _Network(BaseModel):
    """The bundle that a source made last, with any hooks."""

    bundle: str
    origin: Origin  # this and the id are as they would have been without the hooks
    id: str


class _Unconvertible(BaseModel):
    reason: str


@dataclass(frozen=True)
class Built:
    bundle: Bundle
    source: Source  # a hub source that was downloaded is now its folder
    origin: Origin | None = None  # a source that is a bundle has none
    other_files: FileStamps = frozenset()  # that the source does not name but its conversion read

    @property
    def is_on_disk(self) -> bool:
        with suppress(BundleError):
            return Bundle(self.bundle.folder).manifest.version == self.bundle.manifest.version
        return False

    def is_same_model(self, source: Source, other: "Built") -> bool:
        """Whether `other` was built from this one's `source` too, although only one of the two may be converted."""
        if self.origin is None or source.convert == other.source.convert:
            return self.bundle.manifest.version == other.bundle.manifest.version
        like_other = source.model_copy(update={"convert": other.source.convert})
        return bundle_version(like_other, recipe_key(like_other), self.origin) == other.bundle.manifest.version


@dataclass(frozen=True)
class BundleBuilder:
    cache: Cache
    children: Children
    progress: Progress
    before_converting: Callable[[], None]
    evaluate: bool  # whether the bundle must hold what a lower precision is judged on
    low_priority: bool = False

    def bundle_for(self, source: Source, refresh: bool = False) -> Built:
        """With `refresh`, a hub source moves to its latest commit, and a cached bundle is compared with its source."""
        if source.kind == "bundle":
            return Built(_given_bundle(source), source)
        try:
            recipe = recipe_key(source)
        except OSError as error:
            raise SourceError(f"cannot read the model's files: {error}") from error
        origin = self.cache.read("origins", recipe, Origin)
        bundle = self._cached(source, recipe, origin)
        network = network_key(source) if not bundle and source.convert and source.kind != "chain" else None
        if network and not refresh and (changed := self._with_other_hooks(source, recipe, network)):
            bundle, origin = changed
        is_in_doubt = (refresh and source.kind != "chain") or bool(origin and origin.state)
        local = source
        commit = None
        if source.kind == "hub" and (is_in_doubt or not bundle or not source.convert):
            local, commit = self._download(source, origin.commit if origin and not refresh else None)
        arguments = {
            "source": local.model_dump(mode="json"),
            "recipe": recipe,
            "commit": commit,
            "cache_dir": str(self.cache.root),
        }
        doubted = origin if bundle and is_in_doubt else None
        if doubted:
            origin = self._in_child("identify", arguments)
            if (bundle := self._cached(source, recipe, origin)) and origin != doubted:
                self.cache.write("origins", recipe, origin)
        if not (bundle and origin):
            with self._remembering_failure(source, recipe, refresh):
                bundle, origin = self._build(source, recipe, arguments, stale=doubted)
            if network:
                bare = origin.with_outside_files(())
                made = _Network(bundle=bundle.manifest.version, origin=bare, id=bundle_version(source, network, bare))
                self.cache.write(_NETWORKS, network, made)
        other_files = [source.path.parent / name for name in (*origin.files, *origin.outside_files)]
        return Built(bundle, local, origin, stamp_files(other_files))

    def _cached(self, source: Source, recipe: str, origin: Origin | None) -> Bundle | None:
        bundle = self.cache.find(source, recipe, origin) if origin else None
        return bundle if bundle and self._will_do(bundle.manifest) else None

    def _will_do(self, manifest: Manifest) -> bool:
        return manifest.build_rules >= BUILD_RULES and (manifest.has_evaluation or not self.evaluate)

    def _with_other_hooks(self, source: Source, recipe: str, network: str) -> tuple[Bundle, Origin] | None:
        """If only the hooks or their files have changed, the graphs are not converted again."""
        made = self.cache.read(_NETWORKS, network, _Network)
        if not made or bundle_version(source, network, made.origin) != made.id:
            return None
        earlier = self.cache.bundle(made.bundle)
        if not (earlier and self._will_do(earlier.manifest)):
            return None
        with self.cache.workspace(recipe) as workspace:
            out = workspace / "bundle"
            arguments = {
                "source": source.model_dump(mode="json"),
                "recipe": recipe,
                "origin": made.origin.model_dump(),
                "earlier": str(earlier.folder),
                "out": str(out),
            }
            found = self.children.call(f"{_BUILDER}:change_hooks", arguments, self.progress, self.low_priority)
            if not found or recipe_key(source) != recipe:
                return None
            origin = Origin.model_validate(found)
            bundle = self.cache.publish(out)
            self.cache.write("origins", recipe, origin)
        return bundle, origin

    @contextmanager
    def _remembering_failure(self, source: Source, recipe: str, refresh: bool) -> Iterator[None]:
        """Otherwise a model that runs on PyTorch for that reason would try to convert at every start."""
        key = digest(recipe, __version__) if source.may_need_torch and source.convert else None
        if key and not refresh and (known := self.cache.read(_UNCONVERTIBLE, key, _Unconvertible)):
            raise ConversionError(known.reason)
        try:
            yield
        except ConversionError as error:
            if key:
                self.cache.write(_UNCONVERTIBLE, key, _Unconvertible(reason=str(error)))
            raise

    def _download(self, source: Source, commit: str | None) -> tuple[Source, str]:
        arguments = {"source": source.model_dump(mode="json"), "commit": commit}
        download = self.children.call("ortserve.builder.download:download", arguments, self.progress)
        return source.model_copy(update={"kind": "folder", "location": download["folder"]}), download["commit"]

    def _build(
        self, source: Source, recipe: str, arguments: dict[str, Any], stale: Origin | None
    ) -> tuple[Bundle, Origin]:
        """`stale` is the cache's record, if that was found to be out of date."""
        self.before_converting()
        with self.cache.workspace(recipe) as workspace:
            # Another process may have built it while we waited for the lock.
            origin = self.cache.read("origins", recipe, Origin)
            is_fitting = origin and origin != stale and origin.commit == arguments["commit"]
            if origin and is_fitting and (bundle := self._cached(source, recipe, origin)):
                return bundle, origin
            out = workspace / "bundle"
            name = source.location if source.kind == "hub" else source.path.name
            origin = self._in_child("build", arguments | {"name": name, "out": str(out), "evaluate": self.evaluate})
            # Otherwise the new files' graph would be kept under the old files' name.
            if bundle_version(source, recipe_key(source), origin) != Bundle(out).manifest.version:
                raise SourceError("the model's files changed while they were being converted; try again")
            bundle = self.cache.publish(out)
            self.cache.write("origins", recipe, origin)
        return bundle, origin

    def _in_child(self, function: str, arguments: dict[str, Any]) -> Origin:
        found = self.children.call(f"{_BUILDER}:{function}", arguments, self.progress, self.low_priority)
        return Origin.model_validate(found)


def _given_bundle(source: Source) -> Bundle:
    bundle = Bundle(source.path)
    if source.task not in (None, task := bundle.manifest.task):
        raise ConfigError(f"this bundle was built for the task {task}; build the model again for {source.task}")
    if source.whole and not any(graph.whole for graph in bundle.manifest.graphs.values()):
        raise ConfigError("this bundle was built to take rows; build the model again with `batching.enabled: false`")
    return bundle
