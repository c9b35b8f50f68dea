"""`ortserve.load`: the server's pipeline inside your own program."""

import asyncio
import logging
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings, load_settings
from ortserve.errors import ConfigError, OrtserveError, SourceError, quoted
from ortserve.serving.calls import Call, read_timeout
from ortserve.serving.deadline import Deadline
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob
from ortserve.serving.loader import Loader
from ortserve.serving.memory import MemoryBudget, Reservation
from ortserve.storage.downloads import Downloads
from ortserve.storage.store import is_store_url

log = logging.getLogger(__name__)

_MOST_INPUTS_AT_ONCE = 1024
_PARTS_AT_ONCE = 4  # of a long list, so that encoding one part overlaps with running another
_CLOSE_S = 5  # by then no call is left, so only a stuck thread takes longer
_NO_SELECTION = {"model": (), "name": None}  # those variables are for a server
_PATH_KEYS = ("weights", "samples", "labels")


def load(source: str | os.PathLike[str], **keys: Any) -> "Model":
    """Converts, checks and opens a model, or takes it from the cache.

    `source` is what `ortserve serve` takes for one model, and the keywords are model.yaml's keys. Of several
    versions, it opens the one that the keyword `version` names, or else the one with the most traffic.
    """
    entry = one_model(os.fspath(source), keys.pop("version", None), load_settings().model_copy(update=_NO_SELECTION))
    paths = {
        key: os.path.abspath(os.path.expanduser(keys[key]))
        for key in _PATH_KEYS
        if keys.get(key) and isinstance(keys[key], str | os.PathLike) and not is_store_url(keys[key])
    }
    if "versions" in keys:
        raise ConfigError("load opens only one version; choose it with the keyword `version`, not `versions`")
    # Keywords beat the environment, as flags do.
    model = Model(entry.with_keys(keys | paths))
    model._opened()
    return model


def one_model(source: str, version: object, settings: Settings) -> ModelEntry:
    """With the device that the `settings` choose."""
    entries = Downloads(settings).fetch_selection(settings.selection([source])).entries()
    if len(entries) > 1:
        raise ConfigError(
            f"{source} holds the models {', '.join(each.name for each in entries)}; name the folder of one of them"
        )
    return _one_version(entries[0], version).with_keys(settings.device.model_dump(exclude_none=True))


def open_alone(entry: ModelEntry) -> Deployment:
    """Only a server has callers to refuse or to give up on. Here, the caller bounds the work by `inputs_that_fit`."""
    unbounded = {"max_queue_seconds": math.inf, "timeout_ms": math.inf, "max_inputs": _MOST_INPUTS_AT_ONCE}
    settings = load_settings().model_copy(update=unbounded | dict.fromkeys(("provider", "backend", "precision")))
    with closing(Loader(settings)) as loader:
        deployment = loader.load(LoadJob(entry))
    for warning in deployment.warnings:
        log.warning("%s: %s", entry.name, warning)
    return deployment


def _one_version(entry: ModelEntry, name: object) -> ModelEntry:
    shares, versions = entry.config.traffic, entry.versions()
    if name is not None and str(name) not in entry.config.versions:
        raise ConfigError(
            f"{entry.name} has no version {quoted(name)}; it has {', '.join(versions) or 'no `versions`'}"
        )
    return versions[max(shares, key=shares.__getitem__) if name is None else str(name)]


class Model:
    """Made by `load`. Thread-safe: calls from several threads share batches.

    A pickle of it holds the config and not the weights. It opens again at its first `predict`, as does a forked copy.
    """

    def __init__(self, entry: ModelEntry, version: str | None = None) -> None:
        self._entry, self._version = entry, version
        self._worker: _Worker | None = None
        self._closed, self._opening = False, threading.Lock()

    @property
    def version(self) -> str:
        """As in a response of the server: its name under `versions`, or else the id of its bundle."""
        assert self._version
        return self._entry.version or self._version

    def predict(self, inputs: Any, **parameters: Any) -> list[Any]:
        """The list that /predict gives as `predictions`, for any number of inputs. It waits while the model is busy."""
        worker = self._opened()
        future = asyncio.run_coroutine_threadsafe(worker.predict(_as_inputs(inputs), parameters), worker.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, its other rows need not run

    def close(self) -> None:
        """Lets the calls in progress finish, and frees the model."""
        with self._opening:
            self._closed, worker, self._worker = True, self._worker, None
        if worker:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._entry, self._version)

    def _opened(self) -> "_Worker":
        with self._opening:
            if self._closed:
                raise OrtserveError("the model is closed")
            if (
                self._worker and self._worker.deployment.pipeline.device.failure
            ):  # that call has raised; this one reopens
                self._worker.stop()
                self._worker = None
            if self._worker is None or self._worker.pid != os.getpid():
                worker = _Worker(self._entry)
                weakref.finalize(self, _stop, weakref.ref(worker))
                if self._version not in (None, version := worker.deployment.manifest.version):
                    worker.close()
                    raise SourceError(
                        f"{self._entry.config.source} is version {version} here, but was {self._version} when it was "
                        "loaded; give every worker the same files, or set `revision`"
                    )
                self._worker, self._version = worker, version
            return self._worker


class _Worker:
    """A deployment, and an event loop of its own to drive it."""

    def __init__(self, entry: ModelEntry) -> None:
        self.deployment = open_alone(entry)
        self._room = inputs_that_fit(self.deployment, load_settings())
        self._part = max(self._room // _PARTS_AT_ONCE, 1)
        self._room_changed, self._in_turn = asyncio.Event(), asyncio.Lock()
        self.pid, self.loop = os.getpid(), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="ortserve", daemon=True)
        self._thread.start()

    async def predict(self, inputs: Any, parameters: dict[str, Any]) -> list[Any]:
        timeout_ms = read_timeout(parameters.pop("timeout_ms", None))
        with Deadline(timeout_ms or math.inf):
            predictions = await self._predict_in_parts(inputs, parameters)
        return list(self.deployment.task.signature.as_answer_to(inputs, predictions))

    async def _predict_in_parts(self, inputs: Any, parameters: dict[str, Any]) -> list[Any]:
        values = self.deployment.task.split(inputs)
        parts: list[asyncio.Task[list[Any]]] = []
        try:
            for start in range(0, len(values), self._part):
                call = Call(part := values[start : start + self._part], parameters=parameters, first_index=start)
                await self._take_room(len(part))
                parts.append(asyncio.create_task(self._predict_part(call)))
                parts[-1].add_done_callback(partial(self._return_room, len(part)))
                if any(each.done() and each.exception() for each in parts[-_PARTS_AT_ONCE - 1 :]):
                    break
            return [prediction for each in parts for prediction in await each]
        finally:
            for each in parts:
                each.cancel()

    def stop(self) -> None:
        if self.pid == os.getpid() and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.loop.stop)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _serve(self) -> None:
        self.loop.run_forever()
        while unfinished := asyncio.all_tasks(self.loop):
            self.loop.run_until_complete(asyncio.wait(unfinished))
        self.deployment.pipeline.close(_CLOSE_S)
        self.loop.close()

    async def _predict_part(self, call: Call) -> list[Any]:
        result = await self.deployment.pipeline.predict(call, Reservation(MemoryBudget(sys.maxsize)))
        # Through JSON, so that the numbers are exactly those of /predict.
        return list(orjson.loads(orjson.dumps(result.predictions, option=orjson.OPT_SERIALIZE_NUMPY)))

    async def _take_room(self, inputs: int) -> None:
        async with self._in_turn:
            while self._room < inputs:
                self._room_changed.clear()
                await self._room_changed.wait()
            self._room -= inputs

    def _return_room(self, inputs: int, part: asyncio.Task[list[Any]]) -> None:
        self._room += inputs
        self._room_changed.set()
        if not part.cancelled():
            part.exception()  # only the first failure is raised, and asyncio would log the others


def _stop(worker: "weakref.ref[_Worker]") -> None:
    """Its thread keeps a worker alive for as long as there is something to stop."""
    if running := worker():
        running.stop()


def inputs_that_fit(deployment: Deployment, settings: Settings) -> int:
    row_bytes = sum(array.nbytes for array in deployment.main.test_row.values())
    return min(max(settings.max_queue_bytes // 2 // row_bytes, 1), _MOST_INPUTS_AT_ONCE)


def _as_inputs(inputs: Any) -> Any:
    """Python's own ways to hold what JSON would: an array, tuple or iterator of inputs, and a path for a file."""
    if not isinstance(inputs, str | bytes | Mapping) and isinstance(inputs, Iterable):
        rows = np.asarray(inputs) if hasattr(inputs, "__array__") else inputs
        return [_as_input(each) for each in rows]
    return _as_input(inputs)


def _as_input(value: Any) -> Any:
    if isinstance(value, Path):
        return value.read_bytes()
    if isinstance(value, dict) and isinstance(value.get("image"), Path):
        return value | {"image": value["image"].read_bytes()}
    return str(value) if isinstance(value, np.str_) else value
