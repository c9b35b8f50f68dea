"""`--max-model-memory` and `--idle-seconds`: counts what loaded models take, and has idle ones unloaded.

A version's size is measured when it loads. It grows as it runs larger batches, which only the process's own size shows.
So all sizes are scaled up to account for that.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from ortserve.config.server import Settings
from ortserve.errors import NoRoomError
from ortserve.loading.meter import HOST, Sizes
from ortserve.models.eviction import Resident, to_unload
from ortserve.runtime.memory import total_memory

_SHARE_OF_HOST = 0.6  # the rest is for the server, its requests and a conversion
_SHARE_OF_DEVICE = 0.8
_MOST_GROWTH = 2  # beyond that, something other than the models has taken the memory
_FORGETTING = 0.995  # at each measurement, while loads never pause
_LOOK_EVERY_S = 1

Reason = Literal["memory", "idle"]


class Unloadable(Protocol):
    @property
    def can_evict(self) -> bool: ...

    def evict(self, reason: Reason) -> None: ...


@dataclass(eq=False)
class Claim:
    """Of one version, from before it loads until it has been freed."""

    model: str
    sizes: Sizes
    is_pinned: bool  # its model is loaded at the start
    stage: Literal["loading", "loaded", "leaving"] = "loading"


class ModelMemory:
    """Use it from the event loop. Any thread may read `limits` and call `used`."""

    def __init__(self, settings: Settings, models: Mapping[str, Unloadable], measure: Callable[[], int]) -> None:
        """`measure` gives the bytes that the process holds, other than for requests."""
        self._limit = settings.max_model_memory
        self.limits = {HOST: int(self._limit or total_memory() * _SHARE_OF_HOST)}
        self._idle_s = settings.idle_seconds
        self._models = models
        self._measure = measure
        self._without_models = measure()
        self._growth = 1.0
        self._claims: set[Claim] = set()
        self._holds = Counter[str]()
        self._last_used: dict[str, float] = {}
        self._waiting: list[object] = []  # a token for each load that needs room, in the order of arrival
        self._one_group_at_a_time = asyncio.Lock()
        self._group: Collection[str] = ()
        self._changed = asyncio.Event()

    def hold(self, model: str) -> None:
        """It is not unloaded until each `hold` has had its `release`."""
        self._holds[model] += 1

    def release(self, model: str) -> None:
        self._holds[model] -= 1
        if not self._holds[model]:
            del self._holds[model]
            self._last_used[model] = asyncio.get_running_loop().time()
            self._changed.set()

    def is_held(self, model: str) -> bool:
        return model in self._holds

    def used(self, with_leaving: bool = True) -> dict[str, Counter[str]]:
        """By model."""
        used = defaultdict[str, Counter[str]](Counter)
        for claim in self._claims.copy():
            if with_leaving or claim.stage != "leaving":
                used[claim.model].update({**claim.sizes, HOST: int(claim.sizes.get(HOST, 0) * self._growth)})
        return dict(used)

    def claim(self, model: str, is_pinned: bool, sizes: Sizes | None = None) -> Claim:
        """For a load that does not wait. Follow it with `free`."""
        self._claims.add(claim := Claim(model, sizes or {}, is_pinned))
        return claim

    async def reserve(self, model: str, least: Sizes, expected: Sizes) -> Claim | None:
        """Waits for room. Returns None if nobody holds the model any more, and raises if it can never fit."""
        self.note_devices(dict.fromkeys(expected, 0))
        if self.is_held(model) and self._has_room(expected):
            return self.claim(model, False, expected)
        async with self._turn_of(model):
            self._measure_growth()
            while self.is_held(model):
                self.require_possible(model, least)
                room = self._room_for(model)
                needed = {device: min(size, room.get(device, size)) for device, size in expected.items()}
                staying = self._group if model in self._group else (model,)
                self._unload_for(needed, staying)
                # What is leaving still takes its memory. A model that has grown must not shut this one out for ever.
                is_last = all(x.is_pinned or x.model in staying for x in self._claims if x.stage != "leaving")
                is_leaving = any(each.stage == "leaving" for each in self._claims)
                if self._has_room(needed) or (is_last and not is_leaving):
                    return self.claim(model, False, needed)
                self._changed.clear()
                await self._changed.wait()
        return None

    @asynccontextmanager
    async def loading_together(self, models: Collection[str]) -> AsyncIterator[None]:
        """For a chain's members. The chain holds some while it waits for the rest, so those must not wait for it.

        They therefore go ahead of other loads, and two chains take turns.
        """
        async with self._one_group_at_a_time:
            self._group = models
            self._changed.set()
            try:
                yield
            finally:
                self._group = ()

    def require_possible(self, model: str, sizes: Sizes, is_pinned: bool = False) -> None:
        """A default limit refuses no model that is loaded at the start."""
        room = self._room_for(model)
        for device, size in sizes.items() if self._limit or not is_pinned else ():
            if size > room.get(device, size):
                pinned = self.limits[device] - room[device]
                beside = f", of which models with `load: at-start` take {_in_mb(pinned)}" if pinned else ""
                raise NoRoomError(
                    f"it needs {_in_mb(size)} of {device} memory, and --max-model-memory allows "
                    f"{_in_mb(self.limits[device])}{beside}; raise that limit, or use a lower precision"
                )

    def note_devices(self, capacities: Sizes) -> None:
        """With 0 for one whose size is not known."""
        for device, capacity in capacities.items():
            if device != HOST and (limit := self._limit or capacity * _SHARE_OF_DEVICE):
                self.limits = self.limits | {device: int(limit)}

    def note_loaded(self, claim: Claim, sizes: Sizes) -> None:
        claim.sizes = sizes
        claim.stage = "loaded"
        self._last_used[claim.model] = asyncio.get_running_loop().time()
        self.note_devices(dict.fromkeys(sizes, 0))
        asyncio.get_running_loop().call_soon(self._unload_for, {})  # not under the feet of the task that loaded it

    def note_change(self) -> None:
        """Some model may have become one that can be unloaded."""
        self._changed.set()

    def free(self, claim: Claim) -> None:
        self._claims.discard(claim)
        self._changed.set()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(min(_LOOK_EVERY_S, (self._idle_s or _LOOK_EVERY_S) / 2))
            self.look()

    def look(self) -> None:
        self._measure_growth()
        self._unload_for({})
        now = asyncio.get_running_loop().time()
        for each in self._residents() if self._idle_s else ():
            if each.can_unload and now - each.last_used >= (self._idle_s or 0):
                self._models[each.name].evict("idle")

    @asynccontextmanager
    async def _turn_of(self, model: str) -> AsyncIterator[None]:
        """Loads wait for room in order, so that small models cannot keep a large one waiting for ever."""
        self._waiting.append(token := object())
        try:
            while self._waiting[0] is not token and model not in self._group:
                self._changed.clear()
                await self._changed.wait()
            yield
        finally:
            self._waiting.remove(token)
            self._changed.set()

    def _measure_growth(self) -> None:
        if all(each.stage == "loaded" and not each.sizes for each in self._claims):  # such as chains
            self._without_models = self._measure()
        at_load = sum(each.sizes.get(HOST, 0) for each in self._claims)
        growth = min(max((self._measure() - self._without_models) / at_load, 1), _MOST_GROWTH) if at_load else 1
        # A version that is loading or leaving holds only part of its size, so that figure may be too low.
        is_exact = all(each.stage == "loaded" for each in self._claims)
        is_known = all(each.sizes or each.stage == "loaded" for each in self._claims)
        self._growth = growth if is_exact else max(growth * is_known, self._growth * _FORGETTING, 1)

    def _residents(self) -> list[Resident]:
        def can_unload(name: str) -> bool:
            return name in self._models and self._models[name].can_evict and not self.is_held(name)

        used = self.used(with_leaving=False)
        return [Resident(name, sizes, self._last_used.get(name, 0), can_unload(name)) for name, sizes in used.items()]

    def _unload_for(self, needed: Sizes, staying: Collection[str] = ()) -> None:
        residents = self._residents()
        names = to_unload(residents, needed, self.limits)
        if names is None and all(x.can_unload or x.name in staying or self._is_pinned(x.name) for x in residents):
            names = [each.name for each in sorted(residents, key=lambda each: each.last_used) if each.can_unload]
        if names and not needed and self._is_last_and_fits(names, residents):
            names.pop()  # nothing else wants its room, and every request would have to load it again
        for name in names or ():
            self._models[name].evict("memory")

    def _is_last_and_fits(self, names: list[str], residents: list[Resident]) -> bool:
        """Whether unloading these leaves no on-demand model, although the last of them fitted when it was loaded."""
        room = self._room_for(names[-1])
        at_load = sum((Counter(x.sizes) for x in self._claims if x.model == names[-1]), Counter[str]())
        is_last = all(each.name in names or self._is_pinned(each.name) for each in residents)
        return is_last and all(size <= room.get(device, size) for device, size in at_load.items())

    def _is_pinned(self, model: str) -> bool:
        return any(each.is_pinned for each in self._claims if each.model == model)

    def _has_room(self, needed: Sizes) -> bool:
        used = sum(self.used().values(), Counter(needed))
        return all(used[device] <= self.limits.get(device, used[device]) for device in needed)

    def _room_for(self, model: str) -> dict[str, int]:
        pinned = [x.sizes for x in self._claims if x.is_pinned and x.model != model and x.stage == "loaded"]
        return {device: limit - sum(each.get(device, 0) for each in pinned) for device, limit in self.limits.items()}


def _in_mb(size_bytes: int) -> str:
    return f"{size_bytes / 10**6:,.0f} MB"
