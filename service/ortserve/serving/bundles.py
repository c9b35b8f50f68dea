"""From a source to its bundle: found in the cache, or downloaded and built."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import FileStamps, Origin, bundle_version, recipe_key, stamp_files
from ortserve.child import Children, Progress
from ortserve.config.source import Source
from ortserve.errors import ConfigError, SourceError


@dataclass(frozen=True)
class Built:
    bundle: Bundle
    source: Source  # a hub source that was downloaded is now its folder
    other_files: FileStamps = frozenset()  # that the source does not name but its conversion read


@dataclass(frozen=True)
class BundleBuilder:
    cache: Cache
    children: Children
    progress: Progress
    take_turn: Callable[[], None]  # called before a conversion
    evaluate: bool  # whether the bundle must hold what a lower precision is judged on
    low_priority: bool = False

    def bundle_for(self, source: Source, ask_hub: bool) -> Built:
        """Without `ask_hub`, a hub source stays at the commit of its last build, and needs no network."""
        if source.kind == "bundle":
            given = Bundle(source.path)
            if source.task not in (None, task := given.manifest.task):
                raise ConfigError(f"this bundle was built for the task {task}; build the model again for {source.task}")
            return Built(given, source)
        try:
            recipe = recipe_key(source)
        except OSError as error:
            raise SourceError(f"cannot read the model's files: {error}") from error
        known = None if ask_hub and source.kind == "hub" else self.cache.find(source, recipe)
        if known and self._suffices(known):
            return Built(known, source, self._other_files(source, recipe))
        commit = self._origin(recipe).commit if known else None  # a change of precision must not change the weights
        local, origin = self._download(source, commit) if source.kind == "hub" else (source, None)
        self.take_turn()
        with self.cache.workspace(recipe) as workspace:
            # Another process may have built it while we waited for the lock.
            if not ((bundle := self.cache.find(source, recipe, origin)) and self._suffices(bundle)):
                origin = self._convert(source, local, recipe, origin, workspace / "bundle")
                bundle = self.cache.publish(workspace / "bundle")
            if origin:
                self.cache.write("origins", recipe, origin)
        return Built(bundle, local, self._other_files(source, recipe))

    def _suffices(self, bundle: Bundle) -> bool:
        return bundle.manifest.has_evaluation or not self.evaluate

    def _download(self, source: Source, commit: str | None) -> tuple[Source, Origin]:
        revision = commit or source.revision
        arguments = {"hub_id": source.location, "revision": revision, "with_code": source.trust_remote_code}
        download = self.children.call("ortserve.builder.hub:download", arguments, self.progress)
        local = source.model_copy(update={"kind": "folder", "location": download["folder"]})
        return local, Origin(commit=download["commit"])

    def _convert(self, source: Source, local: Source, recipe: str, downloaded: Origin | None, out: Path) -> Origin:
        arguments = {
            "source": local.model_dump(mode="json"),
            "name": source.location if source.kind == "hub" else source.path.name,
            "recipe": recipe,
            "commit": downloaded and downloaded.commit,
            "out": str(out),
            "evaluate": self.evaluate,
        }
        built = self.children.call("ortserve.builder.build:build", arguments, self.progress, self.low_priority)
        origin = Origin.model_validate(built)
        # Otherwise the new files' graph would be kept under the old files' name.
        if bundle_version(source, recipe_key(source), origin) != Bundle(out).manifest.version:
            raise SourceError("the model's files changed while they were being converted; try again")
        return origin

    def _other_files(self, source: Source, recipe: str) -> FileStamps:
        return stamp_files(source.path.parent / name for name in self._origin(recipe).files)

    def _origin(self, recipe: str) -> Origin:
        return self.cache.read("origins", recipe, Origin) or Origin()
