"""Who a request is from, what they may use, and how fast."""

import asyncio
import logging
import math
import time
from array import array
from collections.abc import Callable, Mapping, MutableSequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from ortserve.config.keys import MOST_CALLERS, parse_keys
from ortserve.config.server import Settings
from ortserve.errors import ConfigError, OverloadedError
from ortserve.pipeline.threads import in_own_thread

log = logging.getLogger(__name__)

_BURST_S = 1  # a caller may send this many seconds' worth of its rate at once
_LOOK_EVERY_S = 0.25


@dataclass(frozen=True)
class Caller:
    name: str
    models: frozenset[str] | None = None  # None allows every model
    control: bool = False
    inputs_per_second: float | None = None
    slot: int = 0  # its index in the array that tracks the rate limits

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


ANYONE = Caller("", control=True)  # on a server without keys
NOBODY = Caller("", frozenset())  # without a valid key
_OF_API_KEY = Caller("default", control=True)

ByKey = Mapping[bytes, Caller]  # by the key's hash, so that the time of a lookup reveals nothing about any key


class Callers:
    def __init__(self, settings: Settings, paid_until: MutableSequence[float] | None = None) -> None:
        """With workers, `paid_until` is in shared memory. A race between them can let in one request too many."""
        self.from_file: ByKey = {}
        self.stranger = NOBODY if settings.needs_key else ANYONE
        self._of_flag = {_hashed(settings.api_key.get_secret_value().encode()): _OF_API_KEY} if settings.api_key else {}
        # By slot, the time at which the caller's rate will have covered all the inputs that it has sent so far.
        self._paid_until = array("d", [0]) * MOST_CALLERS if paid_until is None else paid_until

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        if self.stranger is ANYONE:
            return ANYONE
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        hashed = _hashed(key.strip()) if scheme.lower() == b"bearer" else b""
        return self.from_file.get(hashed) or self._of_flag.get(hashed, NOBODY)

    def charge(self, caller: Caller, inputs: int, may_refuse: bool = True) -> None:
        """Raises `OverloadedError` if the caller is over its rate.

        A request that is larger than a burst is accepted if the caller owes no time. Its next requests are then refused
        until the rate has covered that one.
        """
        if not (rate := caller.inputs_per_second):
            return
        now = time.monotonic()
        owed_s = max(self._paid_until[caller.slot] - now, 0)
        if may_refuse and owed_s and (excess_s := owed_s + inputs / rate - _BURST_S) > 0:
            message = f"this key's limit is {rate:g} inputs a second; try again later"
            raise OverloadedError(message, math.ceil(min(excess_s, owed_s)))
        self._paid_until[caller.slot] = now + owed_s + inputs / rate

    def refund(self, caller: Caller, inputs: int) -> None:
        if caller.inputs_per_second:
            self._paid_until[caller.slot] -= inputs / caller.inputs_per_second


class KeysFile:
    def __init__(self, file: Path, apply: Callable[[ByKey], None]) -> None:
        """Raises `ConfigError` unless the file is valid. `apply` gets the callers now, and after each valid edit."""
        self.is_broken = False
        self._file = file
        self._apply = apply
        self._slots: dict[tuple[str, float | None], int] = {}  # by name and rate, so a changed rate owes no time
        self._seen = self._applied = self._read()
        apply(self._callers(self._seen))

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            await self.look()

    async def look(self) -> None:
        """Applies an edit once two reads agree: a half-written file may be valid, yet lack a caller's `models`."""
        before, self._seen = self._seen, await in_own_thread(self._read)
        if self._seen != before or self._seen == self._applied:
            return
        self._applied = self._seen
        try:
            self._apply(callers := await in_own_thread(self._callers, self._seen))
        except ConfigError as error:
            self.is_broken = True
            log.error("the earlier keys stay in use: %s", error)
        else:
            self.is_broken = False
            log.info("the keys file has changed, and has %d callers", len(callers))

    def _read(self) -> bytes | str:
        """The file's content as bytes, or as a string the reason why it cannot be read."""
        try:
            return self._file.read_bytes()
        except OSError as error:
            return str(error.strerror)

    def _callers(self, content: bytes | str) -> ByKey:
        try:
            if isinstance(content, str):
                raise ConfigError(content)
            configs = parse_keys(content)
        except ConfigError as error:
            raise ConfigError(f"{self._file}: {error}") from None
        wanted = {(name, each.inputs_per_second) for name, each in configs.items()}
        unused = sorted(set(range(MOST_CALLERS)) - set(self._slots.values()), reverse=True)
        # Unused slots are taken first, from the end, since the slot of a removed caller may still owe time.
        free = [slot for key, slot in self._slots.items() if key not in wanted] + unused
        self._slots = {key: self._slots[key] if key in self._slots else free.pop() for key in wanted}
        return {
            _hashed(each.key.get_secret_value().encode()): Caller(
                name,
                None if each.models is None else frozenset(each.models),
                each.control,
                each.inputs_per_second,
                self._slots[name, each.inputs_per_second],
            )
            for name, each in configs.items()
        }


def _hashed(key: bytes) -> bytes:
    return sha256(key).digest()
