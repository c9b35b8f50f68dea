"""The only writer of one model's state.

It lives on the event loop, whose queue is its inbox: `apply`, `unload` and the reports of loads and devices are handled
one at a time, and each publishes a new frozen `ModelState`. Slow work runs in threads, and a task here awaits it. An
event that makes such a task pointless cancels it and sets the state itself, so a cancelled task writes nothing.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, cast

from ortserve.config.discovery import ModelEntry
from ortserve.config.versions import RolloutConfig
from ortserve.errors import BundleGoneError, NoRoomError, OrtserveError, StoppedError, message_of
from ortserve.loading.load import Purpose
from ortserve.loading.prepared import Prepared
from ortserve.loading.version import Version
from ortserve.models import edit
from ortserve.models.accepted import Accepted
from ortserve.models.background import BackgroundTasks
from ortserve.models.comparison import Comparison
from ortserve.models.differences import require_same_vectors
from ortserve.models.edit import Versions
from ortserve.models.memory import Claim, Reason
from ortserve.models.open_versions import OpenVersions
from ortserve.models.rollout import RolloutStoppedError, require_agreement, rollout_report
from ortserve.models.routes import UNCHECKED, ModelState, Phase, Setback
from ortserve.models.shadow_set import ShadowSet
from ortserve.models.surroundings import Surroundings
from ortserve.runtime import contention

log = logging.getLogger(__name__)

_REOPEN_AFTER_S = (1, 2, 4, 8, 15)
_RETIME_AFTER_S = (30, 30, 60, 120, 300, 900)  # the first is also how long the server must have been idle
_LOOK_FOR_CALLERS_S = 0.25
_RETRY_AFTER_S = (5, 15, 60, 300)  # of an on-demand model that has failed to load
_THRASHING_S = 60  # a model that is loaded again so soon was unloaded for lack of memory, and not of use


class Supervisor:
    def __init__(self, state: ModelState, around: Surroundings) -> None:
        self.state = state
        self._name = state.entry.name
        self._around = around
        self._is_unloaded = False
        self._editing: asyncio.Task[None] | None = None
        self._retiming: asyncio.Task[None] | None = None  # never beside an edit
        self._waking: asyncio.Task[None] | None = None  # may be beside an edit, and loads what was prepared before it
        self._unloaded_traffic: Mapping[str, float] = {}
        self._evicted_at = -math.inf  # for memory
        self._reopening: dict[Version, asyncio.Task[None]] = {}
        self._tasks = BackgroundTasks()  # all of the above, and those that close versions
        self._open = OpenVersions(self._name, around, self._tasks)
        self._retime_attempts = 0
        self._keep_their_plans: set[int] = set()  # the serials of versions whose faster precision was refused
        self._shadows = ShadowSet(around.metrics, around.spare)
        self._guard_woken = asyncio.Event()

    # Events

    def apply(self, read: Callable[[], ModelEntry] | None) -> None:
        """Loads the config that `read` gives, in place of any edit in progress. None is for the server's start."""
        self._cancel_changes()
        self._forget_guard()
        self._set(phase=Phase.LOADING, stage="waiting")
        self._editing = self._spawn(self._edit(read))

    def unload(self) -> None:
        """Its requests in progress are still answered. It publishes nothing from here on."""
        self._is_unloaded = True
        self._cancel_changes()
        self._cancel_waking()
        self._route(self.state.entry, {}, {})

    def want(self) -> None:
        """A request waits for this on-demand model."""
        state = self.state
        if state.versions or self._waking or not state.is_on_demand:
            return
        if state.prepared:
            self._set(is_waking=True)
            self._waking = self._spawn(self._wake())
        elif self._editing:
            self._around.conversions.hurry(self._editing)
        else:
            self.apply(lambda: state.entry)

    @property
    def can_evict(self) -> bool:
        return self.state.is_on_demand and bool(self.state.versions) and not self._editing

    def evict(self, reason: Reason) -> None:
        """A request that arrives from here on has it loaded again."""
        state = self.state
        by_traffic = sorted(state.versions, key=lambda name: -state.traffic.get(name, 0))
        self._cancel_changes()
        self._unloaded_traffic = state.traffic
        self._evicted_at = asyncio.get_running_loop().time() if reason == "memory" else -math.inf
        self._set(prepared={name: state.versions[name].prepared() for name in by_traffic})
        self._route(state.entry, {}, {})
        self._around.metrics.note_unloaded(self._name, reason)
        log.info("%s: unloaded, %s", self._name, "to make room" if reason == "memory" else "since it is idle")

    async def until_closed(self) -> bool:
        """After `unload`. Returns whether every thread of its versions has ended."""
        while self._tasks.running:
            await asyncio.wait(self._tasks.running)
        return not self._open.has_stuck_threads

    def _on_device_fault(self, reason: str) -> None:
        self._guard_woken.set()
        if any(reason in each.executor.devices.dropped.values() for each in self._working_versions()):
            log.error("%s: one device has failed, and the others keep serving: %s", self._name, reason)
            self._around.metrics.device_failures.labels(self._name).inc()
        self._reopen_failed()

    # State

    def _set(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
        if not self._is_unloaded:
            self._around.publish(self.state)

    def _route(self, entry: ModelEntry, versions: Versions, traffic: Mapping[str, float]) -> None:
        """Switches to these versions in one step, and closes the others once their requests have ended."""
        before = self.state
        for version in {*before.versions.values()} - {*versions.values()}:
            if (reopening := self._reopening.pop(version, None)) and reopening is not asyncio.current_task():
                reopening.cancel()
            self._open.retire(version)
        self._open.keep(versions.values())
        self._shadows.follow_config(entry, versions, traffic)
        self._set(
            entry=entry,
            versions=versions,
            traffic=traffic,
            device_errors={
                name: x for name, x in before.device_errors.items() if versions.get(name) in self._reopening
            },
            shadows=self._shadows.running,
            comparisons=self._current_comparisons(versions) | self._shadows.comparisons,
            **({"prepared": {}, "is_waking": False, "setback": None} if versions else {}),
        )
        if versions:
            self._around.metrics.note_served(self._name, self.state.by_pin)
        if entry.config.versions and traffic and traffic != before.traffic and not before.prepared:
            split = ", ".join(f"{share * 100:g}% to {name}" for name, share in traffic.items())
            log.info("%s: the traffic goes %s", self._name, split)
        self._reopen_failed()

    def _current_comparisons(self, versions: Versions) -> dict[str, Comparison]:
        """Those of which neither side has been replaced."""
        return {name: each for name, each in self.state.comparisons.items() if each.is_among(versions.values())}

    def _settle(self, **changes: Any) -> None:
        self._set(phase=Phase.SETTLED, stage=None, is_starting=False, **changes)
        self._editing = None
        self._retime_when_idle()
        if self.state.prepared and not self.state.setback and self._around.memory.is_held(self._name):
            self.want()

    def _cancel_changes(self) -> None:
        for task in filter(None, (self._editing, self._retiming)):
            task.cancel()
        self._editing = None
        self._retiming = None
        if self._stop_guard_shadows():
            self._forget_guard()

    def _cancel_waking(self) -> None:
        if self._waking:
            self._waking.cancel()
            self._waking = None
            self._set(is_waking=False)

    def _forget_guard(self) -> None:
        """Drops its report, and its comparisons of versions that never served."""
        self._set(rollout=None, comparisons=self._current_comparisons(self.state.versions))

    def _stop_guard_shadows(self) -> bool:
        """Returns whether there were any."""
        if had_any := self._shadows.stop_guard():
            self._set(shadows=self._shadows.running)
        return had_any

    def _working_versions(self) -> list[Version]:
        return [each for each in self.state.versions.values() if not each.executor.devices.failure]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._tasks.start(work)
        task.add_done_callback(self._open.close_unrouted)
        return task

    # Loading

    async def _load(
        self, entry: ModelEntry, purpose: Purpose, goes_first: bool = False, claim: Claim | None = None, **options: Any
    ) -> Version:
        """The version is closed when the calling task ends, unless it has been routed by then."""
        around = self._around
        claim = claim or around.memory.claim(self._name, is_pinned=not self.state.is_on_demand)
        on_fault = partial(_call_on_loop, asyncio.get_running_loop(), self._on_device_fault)
        load = around.loader.prepare(
            entry, purpose, on_progress=self._showing_progress(), on_device_fault=on_fault, **options
        )
        if goes_first:
            around.loader.let_go_first(load)
        return await self._open.load(load, claim)

    def _showing_progress(self) -> Callable[[str], None]:
        """For the calling task's load, from any thread."""
        task = asyncio.current_task()

        def show(stage: str) -> None:
            if task is self._editing and self.state.phase is Phase.LOADING:
                self._set(stage=stage)

        return partial(_call_on_loop, asyncio.get_running_loop(), show)

    # Edits

    async def _edit(self, read: Callable[[], ModelEntry] | None) -> None:
        purpose = Purpose.EDIT if read else Purpose.START
        try:
            entry = await self._around.off_loop(read) if read else self.state.entry
            is_on_demand = entry.config.loads_on_demand(self._around.when_loaded)
            if not (is_on_demand and await self._prepare(entry)):
                await self._take_over(entry, purpose, is_on_demand)
        except Exception as error:
            if isinstance(error, StoppedError) and self._around.routes().is_draining:  # the signal reached a child
                return
            self._fail(error, purpose)
            self._spawn(self._open.free_memory())
        if read:
            self._around.metrics.count_reload(self._name, succeeded=not self.state.load_error)

    async def _take_over(self, entry: ModelEntry, purpose: Purpose, is_on_demand: bool) -> None:
        """Keeps the versions that did not change, loads the rest, and moves the traffic."""
        around = self._around
        started = time.monotonic()
        edit.require_place(entry, self._around.routes())
        to_load = entry.versions()
        if self.state.versions:
            to_load = await around.off_loop(edit.versions_to_load, self.state, entry, around.loader.is_current)
        if edit.can_move_traffic_first(self.state, entry, to_load):
            await self._require_safe_split(entry, {})
            await self._record(entry, {}, is_final=False)
            self._route(entry, edit.versions_after(self.state, entry, {}, is_final=False), entry.config.traffic)
        try:
            loaded = await self._load_all(entry, to_load, purpose)
            await self._require_safe_split(entry, loaded)
        except Exception:
            if entry.config.rollout:
                await self._restore(entry, purpose)
            raise
        is_unchecked = bool(entry.config.rollout) and await self._guard(entry, loaded, purpose)
        await self._record(entry, loaded, is_final=True)
        old_main = self.state.main
        self._cancel_waking()
        self._route(entry, edit.versions_after(self.state, entry, loaded), entry.config.traffic)
        self._open.set_pinned(self.state.versions.values(), not is_on_demand)
        self._settle(is_on_demand=is_on_demand, load_error=None, stopped_for=None, is_unchecked=is_unchecked)
        for version in loaded.values():
            edit.log_loaded(version, old_main, time.monotonic() - started)

    async def _load_all(self, entry: ModelEntry, to_load: Mapping[str, ModelEntry], purpose: Purpose) -> Versions:
        loaded: dict[str, Version] = {}
        for name, wanted in to_load.items():
            goes_first = purpose is Purpose.START and entry.config.default and not loaded
            old = self.state.versions.get(name, self.state.main)
            try:
                loaded[name] = await self._load(wanted, purpose, goes_first, replaces=old)
            except Exception as error:
                if not name or isinstance(error, StoppedError):
                    raise
                raise OrtserveError(f"version {name}: {message_of(error)}") from error
        return loaded

    async def _require_safe_split(self, entry: ModelEntry, loaded: Versions) -> None:
        if not entry.config.allow_mixed_vectors:
            versions = edit.versions_after(self.state, entry, loaded)
            await require_same_vectors([versions[name] for name in entry.config.traffic])

    async def _record(self, entry: ModelEntry, loaded: Versions, is_final: bool) -> None:
        """Before they are routed, so that whoever has seen the new versions serve can count on a restart."""
        accepted = Accepted(self._around.loader.cache, entry)
        if entry.config.rollout:
            versions = edit.versions_after(self.state, entry, loaded, is_final)
            await self._around.off_loop(accepted.keep, entry.config, versions, entry.config.traffic)
        elif is_final:
            await self._around.off_loop(accepted.forget)
        edit.require_place(entry, self._around.routes())

    def _fail(self, error: Exception, purpose: Purpose) -> None:
        log.debug("%s failed to load", self._name, exc_info=error)
        state = self.state
        message = message_of(error)
        is_needed = purpose is Purpose.START and not (state.main or state.entry.config.optional or state.is_on_demand)
        if state.main:
            log.error("%s: version %s still serves, because the new one failed to load: %s", *state.main.id, message)
        elif purpose is Purpose.START and state.entry.config.optional:
            log.warning("%s is optional, and is not served: %s", self._name, message)
        else:
            log.error("%s failed to load: %s", self._name, message)
        verdict = error.verdict if isinstance(error, RolloutStoppedError) else None
        self._settle(
            load_error=message,
            setback=self._setback(error)
            if state.is_on_demand and not (state.main or state.prepared)
            else state.setback,
            stops_server=is_needed,
            stopped_for=verdict and verdict.reason,
            rollout=verdict and verdict.comparison.model_copy,
        )

    # On demand

    async def _prepare(self, entry: ModelEntry) -> bool:
        """Converts a model that is not loaded. Returns False if it is loaded by then, so the edit has to take over."""
        around = self._around
        if self.state.versions:
            return False
        if entry.config.default:
            edit.require_place(entry, self._around.routes())
        if not self.state.prepared:
            self._set(entry=entry, is_on_demand=True, stage="waiting to be converted")
        traffic = entry.config.traffic
        is_urgent = bool(self.state.prepared) or around.memory.is_held(self._name)
        async with around.conversions.turn(asyncio.current_task(), is_urgent):
            versions = sorted(entry.versions().items(), key=lambda each: -traffic.get(each[0], 0))
            prepared = {name: await self._convert(version) for name, version in versions}
        if any(each.source.hooks for each in prepared.values()):  # they were imported, and may hold much
            self._spawn(self._open.free_memory())
        while self._waking:
            await asyncio.wait([self._waking])
        if self.state.versions:
            return False
        self._unloaded_traffic = traffic
        self._settle(entry=entry, prepared=prepared, load_error=None, setback=None)
        return True

    async def _convert(self, entry: ModelEntry) -> Prepared:
        load = self._around.loader.prepare(entry, Purpose.PREPARE, on_progress=self._showing_progress())
        try:
            return cast(Prepared, await self._around.off_loop(self._around.loader.convert, load))
        except asyncio.CancelledError:
            load.cancel()
            raise

    async def _wake(self) -> None:
        around = self._around
        started = time.monotonic()
        entry = self.state.entry
        loaded: dict[str, Version] = {}
        try:
            for name, each in self.state.prepared.items():
                if not (claim := await around.memory.reserve(self._name, each.least_sizes, each.sizes)):
                    self._waking = None
                    self._set(is_waking=False)
                    return
                loaded[name] = await self._load(each.entry, Purpose.DEMAND, claim=claim, prepared=each)
            if not entry.config.allow_mixed_vectors:
                await require_same_vectors([loaded[name] for name in self._unloaded_traffic])
        except Exception as error:
            self._waking = None
            self._fail_to_wake(error)
            return
        self._waking = None
        if self.state.setback:
            self._set(load_error=None)
        self._route(entry, edit.versions_after(self.state, entry, loaded, is_final=False), self._unloaded_traffic)
        around.metrics.note_loaded(self._name, asyncio.get_running_loop().time() - self._evicted_at < _THRASHING_S)
        log.info("%s: loaded on demand in %.2f s", self._name, time.monotonic() - started)
        self._retime_when_idle()

    def _fail_to_wake(self, error: Exception) -> None:
        """Unless it is only too large, the next attempt starts from its source."""
        if isinstance(error, BundleGoneError):
            log.info("%s is converted again: %s", self._name, error)
            self._set(is_waking=False, prepared={})
            self.want()
            return
        log.error("%s failed to load: %s", self._name, message_of(error))
        prepared = self.state.prepared if isinstance(error, NoRoomError) else {}
        self._set(is_waking=False, prepared=prepared, load_error=message_of(error), setback=self._setback(error))

    def _setback(self, error: Exception) -> Setback:
        number = self.state.setback.number if self.state.setback else 0
        retry_at = time.monotonic() + _RETRY_AFTER_S[min(number, len(_RETRY_AFTER_S) - 1)]
        return Setback(number + 1, retry_at, str(error) if isinstance(error, NoRoomError) else None)

    # The rollout guard

    async def _guard(self, entry: ModelEntry, loaded: Versions, purpose: Purpose) -> bool:
        """Waits until the new versions have shadowed the accepted ones well enough. Returns whether none could."""
        off_loop = self._around.off_loop
        store = Accepted(self._around.loader.cache, entry)
        if self.state.main:  # `rollout` may have come with this very edit
            await off_loop(store.keep, self.state.entry.config, self.state.versions, self.state.traffic)
        record = await off_loop(store.read)
        if not (accepted := edit.accepted_with_traffic(self.state, record)):
            log.warning("%s: %s", self._name, UNCHECKED)
            return True
        if not (new := edit.versions_to_compare(self.state, entry, loaded, record)):
            return self.state.is_unchecked
        digest = edit.edit_digest(entry, accepted, new)
        obstacle = await self._restore(entry, purpose)
        obstacle = obstacle or (None if self.state.is_working else "the serving version's device has failed")
        edit.repeat_verdict(self.state, record, digest, obstacle)
        if obstacle:
            edit.require_same_bundles(accepted, new, obstacle)
            return self.state.is_unchecked
        try:
            await self._compare(entry.config.rollout, new, digest)
        except RolloutStoppedError as error:
            await off_loop(store.refuse, error.verdict)
            raise
        return False

    async def _restore(self, entry: ModelEntry, purpose: Purpose) -> str | None:
        """If nothing is serving, serves what was last accepted. Returns why that could not be done."""
        off_loop = self._around.off_loop
        store = Accepted(self._around.loader.cache, entry)
        if self.state.main or not (record := await off_loop(store.read)):
            return None
        restored = {}
        try:
            for name in record.versions:
                its_entry, built = await off_loop(store.version, record, name)
                restored[name] = await self._load(its_entry, purpose, must_be=built)
            self._route(store.model(record), restored, record.traffic)
        except Exception as error:
            return f"that no longer loads: {message_of(error)}"
        log.info("%s: its files were edited, so the version that was last accepted serves", self._name)
        return None

    async def _compare(self, needs: RolloutConfig | None, new: Versions, digest: str = "") -> None:
        """Raises `RolloutStoppedError` unless the new versions agree with the serving ones on live inputs."""
        if not needs:
            return
        comparisons = self._start_guard_shadows(needs, new)
        try:
            while True:
                self._guard_woken.clear()
                if failure := next(filter(None, (each.executor.devices.failure for each in new.values())), None):
                    raise OrtserveError(f"the new version's device failed while it was compared: {failure}")
                require_agreement(needs, comparisons, digest)
                if (compared := min(each.compared for each in comparisons)) >= needs.inputs:
                    break
                self._set(
                    stage=f"comparing the edit with the serving version: {compared} of {needs.inputs} live inputs"
                )
                await self._guard_woken.wait()
        except Exception:
            self._stop_guard_shadows()
            raise
        self._stop_guard_shadows()

    def _start_guard_shadows(self, needs: RolloutConfig, new: Versions) -> list[Comparison]:
        comparisons = self._shadows.start_guard(self.state, new, self._guard_woken.set)
        log.info("%s: comparing the edit with the serving version on %d live inputs", self._name, needs.inputs)
        self._set(
            phase=Phase.COMPARING,
            is_starting=False,  # the accepted version serves meanwhile
            comparisons=self._current_comparisons(self.state.versions) | self._shadows.comparisons,
            shadows=self._shadows.running,
            rollout=partial(rollout_report, needs, comparisons),
        )
        return comparisons

    # Devices

    def _reopen_failed(self) -> None:
        for name, version in self.state.versions.items():
            if (failure := version.executor.devices.failure) and version not in self._reopening:
                log.error("%s: %s", version.entry.title, failure)
                self._around.metrics.device_failures.labels(self._name).inc()
                self._reopening[version] = self._spawn(self._reopen(name, version))
                self._set(device_errors={**self.state.device_errors, name: failure})
                if self._retiming:
                    self._cancel_changes()
                    self._settle()

    async def _reopen(self, name: str, failed: Version) -> None:
        """On the same device, or else on a fallback. It tries until that works, or an edit replaces the version."""
        for wait_s in chain(_REOPEN_AFTER_S, repeat(_REOPEN_AFTER_S[-1])):
            try:
                version = await self._load(failed.entry, Purpose.REOPEN, replaces=failed, must_be=failed.built)
            except Exception as error:
                message = message_of(error)
                log.error("%s could not be reopened, and will be tried again: %s", failed.entry.title, message)
                self._set(device_errors={**self.state.device_errors, name: message})
                self._open.close_unrouted(asyncio.current_task())
                await asyncio.sleep(wait_s)
            else:
                self._route(self.state.entry, {**self.state.versions, name: version}, self.state.traffic)
                log.info("%s: version %s is ready again", *version.id)
                self._retime_when_idle()
                return

    # Timing again

    def _retime_when_idle(self) -> None:
        state = self.state
        if self._editing or self._retiming or state.device_errors:
            return
        for name, version in state.versions.items():
            if version.executor.is_provisional and version.serial not in self._keep_their_plans:
                self._retiming = self._spawn(self._retime(name, version))
                return

    async def _retime(self, name: str, old: Version) -> None:
        """One attempt, for a version that was timed while the machine was busy."""
        await asyncio.sleep(_RETIME_AFTER_S[min(self._retime_attempts, len(_RETIME_AFTER_S) - 1)])
        try:
            if self._is_server_idle():
                self._retime_attempts += 1
                if await self._around.off_loop(contention.becomes_idle, 1):
                    await self._swap_in_new_plan(name, old)
        except RolloutStoppedError as error:
            log.warning("%s keeps its precision, although another is faster: %s", old.entry.title, error)
            self._keep_their_plans.add(old.serial)
        except Exception as error:
            log.info("%s was not timed again: %s", old.entry.title, message_of(error))
            if self.state.phase is Phase.COMPARING:
                self._forget_guard()
        self._retiming = None
        self._settle()

    async def _swap_in_new_plan(self, name: str, old: Version) -> None:
        try:
            async with asyncio.timeout(None) as limit:
                watching = self._spawn(self._end_when_busy(limit))
                try:
                    new = await self._load(old.entry, Purpose.RETIME, replaces=old, must_be=old.built)
                finally:
                    watching.cancel()
        except TimeoutError:
            raise OrtserveError("the server is needed") from None
        if new.executor.is_provisional:
            raise OrtserveError("the machine is still busy")
        if new.execution.precision != old.execution.precision and name in self.state.traffic:
            await self._compare(self.state.entry.config.rollout, {name: new})
        await self._around.off_loop(self._around.loader.remember_plans, new)
        self._route(self.state.entry, {**self.state.versions, name: new}, self.state.traffic)
        self._retime_attempts = 0
        log.info("%s was timed again, and runs on %s", new.entry.title, new.execution)

    async def _end_when_busy(self, limit: asyncio.Timeout) -> None:
        while self._is_server_idle():
            await asyncio.sleep(_LOOK_FOR_CALLERS_S)
        limit.reschedule(0)

    def _is_server_idle(self) -> bool:
        is_loading = any(model.phase is Phase.LOADING for model in self._around.routes().models.values())
        return not is_loading and self._around.spare.idle_seconds >= _RETIME_AFTER_S[0]


def _call_on_loop(loop: asyncio.AbstractEventLoop, handler: Callable[[str], None], text: str) -> None:
    with suppress(RuntimeError):  # the event loop has closed
        loop.call_soon_threadsafe(handler, text)
