"""What an edit of a model's config asks for. These functions only decide; the supervisor acts."""

import logging
from collections.abc import Callable, Mapping

from ortserve.bundle.identity import digest
from ortserve.config.discovery import ModelEntry
from ortserve.errors import ConfigError, OrtserveError, quoted
from ortserve.loading.version import Version
from ortserve.models.accepted import AcceptedVersion, Record
from ortserve.models.differences import differences
from ortserve.models.rollout import RolloutStoppedError
from ortserve.models.routes import ModelState, Routes

log = logging.getLogger(__name__)

Versions = Mapping[str, Version]  # by the name under `versions`


def require_place(entry: ModelEntry, routes: Routes) -> None:
    """Among the server's other models."""
    if entry.config.default and (default := routes.default_name) not in (None, entry.name):
        raise ConfigError(f"only one model can have `default: true`, and {default} has")
    if missing := [name for name in entry.config.members if name not in routes.models]:
        raise ConfigError(f"uses: this server has no model {quoted(missing[0])}; serve a folder that has it too")
    ways = [[entry.name, name] for name in entry.config.members]
    seen = set()
    for way in ways:  # which grows meanwhile
        if (last := way[-1]) == entry.name:
            raise ConfigError(f"uses: the chains call each other in a circle: {' -> '.join(way)}")
        if last not in seen and last in routes.models:
            seen.add(last)
            ways += [[*way, name] for name in routes.models[last].entry.config.members]


def versions_to_load(
    state: ModelState, entry: ModelEntry, is_current: Callable[[Version, ModelEntry], bool]
) -> dict[str, ModelEntry]:
    """A model without versions is loaded again whenever it is saved."""

    def is_served(name: str, wanted: ModelEntry) -> bool:
        if not (name and (served := state.versions.get(name))) or served.pipeline.fault:
            return False
        # Saving a config unchanged is the way to bring a version back from its fallback.
        return not (served.is_on_fallback and entry == state.entry) and is_current(served, wanted)

    return {name: wanted for name, wanted in entry.versions().items() if not is_served(name, wanted)}


def can_move_traffic_first(state: ModelState, entry: ModelEntry, to_load: Mapping[str, ModelEntry]) -> bool:
    """A rollback must not wait for a load, or fail with one.

    So the first version takes traffic back as it is loaded now. Any other gains it only in its new form.
    """
    config = entry.config
    firsts = {next(iter(names), None) for names in (config.versions, state.versions)}
    waiting = (config.traffic.keys() & to_load.keys()) - (firsts if len(firsts) == 1 else set())
    gains_none = all(config.traffic[name] <= state.traffic.get(name, 0) for name in waiting)
    return bool(config.versions and to_load) and gains_none


def versions_after(state: ModelState, entry: ModelEntry, loaded: Versions, is_final: bool = True) -> Versions:
    """A version that was removed stays until the whole edit has succeeded."""
    available = {**state.versions, **loaded}
    names = [*entry.config.all_versions, *(() if is_final else available)]
    return {name: available[name] for name in names if name in available}


def accepted_with_traffic(state: ModelState, record: Record | None) -> dict[str, AcceptedVersion]:
    """What the guard compares with. It is empty if nothing serves and nothing is recorded."""
    if state.main or not record:
        return {name: AcceptedVersion.of(state.versions[name]) for name in state.traffic}
    return {name: record.versions[name] for name in record.traffic}


def versions_to_compare(state: ModelState, entry: ModelEntry, loaded: Versions, record: Record | None) -> Versions:
    """Those that are to take traffic, and have not been accepted before."""
    known = record.versions if record and not state.main else accepted_with_traffic(state, record)
    with_traffic = {name: each for name, each in loaded.items() if name in entry.config.traffic}
    return {name: each for name, each in with_traffic.items() if AcceptedVersion.of(each) not in known.values()}


def edit_digest(entry: ModelEntry, accepted: Mapping[str, AcceptedVersion], new: Versions) -> str:
    sides = accepted, {name: AcceptedVersion.of(each) for name, each in new.items()}
    return digest(entry.config.rollout, *({name: side[name].model_dump() for name in sorted(side)} for side in sides))


def repeat_verdict(state: ModelState, record: Record | None, edit: str, obstacle: str | None) -> None:
    """`obstacle` says why the accepted version does not serve."""
    if record and record.verdict and record.verdict.edit == edit:
        more = "" if state.main else f". Undo the edit; the accepted version is kept, but {obstacle}"
        raise RolloutStoppedError(record.verdict, more)


def require_same_bundles(accepted: Mapping[str, AcceptedVersion], new: Versions, obstacle: str) -> None:
    """Without a comparison, only the device may change."""
    if {each.manifest.version for each in new.values()} - {each.bundle for each in accepted.values()}:
        raise OrtserveError(
            f"the edit cannot be compared with the accepted version, because {obstacle}. Change only its device, "
            "or remove `rollout` to serve the edit without a comparison"
        )


def log_loaded(version: Version, before: Version | None, seconds: float) -> None:
    changes = [each.message for each in differences(before, version)] if before else []
    for level, notes in ((logging.WARNING, [*version.warnings, *changes]), (logging.INFO, version.notes)):
        for note in notes:
            log.log(level, "%s: %s", version.entry.title, note)
    log.info("%s: version %s is ready after %.1f s", *version.id, seconds)
