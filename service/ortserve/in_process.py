"""`ortserve.load`: the server's pipeline inside your own program."""

import asyncio
import logging
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings, load_settings
from ortserve.errors import ConfigError, OrtserveError, RequestError, SourceError, quoted
from ortserve.loading.loader import Loader
from ortserve.loading.version import Version
from ortserve.pipeline.call import Call, read_timeout
from ortserve.pipeline.codec import as_plain_json
from ortserve.pipeline.deadline import within
from ortserve.pipeline.window import MOST_INPUTS, Window
from ortserve.storage.downloads import Downloads
from ortserve.storage.store import is_store_url

log = logging.getLogger(__name__)

_CLOSE_S = 5  # by then no call is left, so only a stuck thread takes longer
_FORK_WAITS_S = 5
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


def open_alone(entry: ModelEntry) -> Version:
    """Only a server has callers to refuse or to give up on. Here, a `Window` bounds the work."""
    if entry.config.uses:
        raise ConfigError(f"{entry.name} is a chain, which only `ortserve serve` runs; give that its models' folder")
    unbounded = {"max_queue_seconds": math.inf, "timeout_ms": math.inf, "max_inputs": MOST_INPUTS}
    settings = load_settings().model_copy(update=unbounded | dict.fromkeys(("provider", "backend", "precision")))
    with closing(Loader(settings)) as loader:
        version = loader.load(loader.prepare(entry))
    for warning in version.warnings:
        log.warning("%s: %s", entry.name, warning)
    return version


def _one_version(entry: ModelEntry, name: object) -> ModelEntry:
    shares = entry.config.traffic
    versions = entry.versions()
    if name is not None and str(name) not in entry.config.versions:
        raise ConfigError(
            f"{entry.name} has no version {quoted(name)}; it has {', '.join(versions) or 'no `versions`'}"
        )
    return versions[max(shares, key=shares.__getitem__) if name is None else str(name)]


class Model:
    """Made by `load`. Thread-safe: calls from several threads and tasks share batches.

    A pickle of it holds the config and not the weights. It opens again at its first `predict`, as does a forked copy.
    """

    def __init__(self, entry: ModelEntry, version: str | None = None) -> None:
        self._entry = entry
        self._version = version
        self._runner: _Runner | None = None
        self._closed = False
        self._lock = threading.Lock()
        _models.add(self)

    @property
    def version(self) -> str:
        """As in a response of the server: its name under `versions`, or else the id of its bundle."""
        assert self._version
        return self._entry.version or self._version

    def predict(self, inputs: Any, **parameters: Any) -> list[Any]:
        """The list that /predict gives as `predictions`, for any number of inputs. It waits while the model is busy."""
        future = self._submit(inputs, parameters)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, its other rows need not run

    async def predict_async(self, inputs: Any, **parameters: Any) -> list[Any]:
        """The same, for any asyncio event loop. If it is cancelled, the rows that have not started never run."""
        # In a thread, since it may have to read files or to open the model.
        submitting = asyncio.get_running_loop().run_in_executor(None, self._submit, inputs, parameters)
        try:
            await asyncio.wait([submitting])
            return await asyncio.wrap_future(submitting.result())
        except asyncio.CancelledError:
            submitting.add_done_callback(lambda done: done.exception() or done.result().cancel())
            raise

    def close(self) -> None:
        """Lets the calls in progress finish, and frees the model."""
        with self._lock:
            self._closed = True
            runner = self._runner
            self._runner = None
        if runner:
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._entry, self._version)

    def _submit(self, inputs: Any, parameters: dict[str, Any]) -> Future[list[Any]]:
        values = _as_inputs(inputs)
        with self._lock:  # so that `close` comes before this call, or else waits for it
            runner = self._opened()
            return asyncio.run_coroutine_threadsafe(runner.predict(values, parameters), runner.loop)

    def _opened(self) -> "_Runner":
        if self._closed:
            raise OrtserveError("the model is closed")
        if self._runner and self._runner.version.executor.devices.failure:  # that call has raised; this one reopens
            self._runner.stop()
            self._runner = None
        if self._runner is None:
            runner = _Runner(self._entry)
            weakref.finalize(self, _stop, weakref.ref(runner))
            if self._version not in (None, version := runner.version.manifest.version):
                runner.close()
                raise SourceError(
                    f"{self._entry.config.source} is version {version} here, but was {self._version} when it was "
                    "loaded; give every worker the same files, or set `revision`"
                )
            self._runner = runner
            self._version = version
        return self._runner


class _Runner:
    """A version, and an event loop of its own to drive it."""

    def __init__(self, entry: ModelEntry) -> None:
        with _opening():
            self.version = open_alone(entry)
        self.loop = asyncio.new_event_loop()
        self._window = Window(self.version.pipeline, load_settings().max_queue_bytes)
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="ortserve", daemon=True)
        self._thread.start()

    async def predict(self, inputs: Any, parameters: dict[str, Any]) -> list[Any]:
        timeout_ms = read_timeout(parameters.pop("timeout_ms", None))
        predictions = await within(timeout_ms, self._predict_in_parts(inputs, parameters))
        return list(self.version.task.signature.as_answer_to(inputs, predictions))

    def stop(self) -> None:
        if self._pid == os.getpid() and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.loop.stop)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    async def _predict_in_parts(self, inputs: Any, parameters: dict[str, Any]) -> list[Any]:
        values = iter(self.version.task.split(inputs))
        predictions: list[Any] = []
        truncated: list[int] = []
        parts = self._window.results(values, partial(Call, parameters=parameters), lambda value: 0)
        try:
            async with aclosing(parts):
                async for _, result in parts:
                    assert result
                    truncated += [len(predictions) + index for index in result.truncated]
                    predictions += as_plain_json(result.predictions)
        except RequestError as error:
            if error.input_index is not None:
                error.input_index += len(predictions)
            raise
        if self.version.manifest.graph.decoder:
            cut = "%s: %d of %d answers ended at a limit on tokens, or their inputs were cut to fit the model, at %s"
        elif "truncate" not in parameters:
            cut = (
                "%s: %d of %d inputs were cut to fit the model, at %s; pass truncate=False to refuse such texts, or "
                "truncate=True to cut them without this warning"
            )
        else:
            return predictions
        if truncated:
            log.warning(cut, self.version.id.model, len(truncated), len(predictions), quoted(truncated))
        return predictions

    def _serve(self) -> None:
        self.loop.run_forever()
        while unfinished := asyncio.all_tasks(self.loop):
            self.loop.run_until_complete(asyncio.wait(unfinished))
        self.loop.run_until_complete(asyncio.sleep(0))  # for the callbacks that give their callers the results
        self.version.pipeline.close(_CLOSE_S)
        self.loop.close()


def _stop(runner: "weakref.ref[_Runner]") -> None:
    """Its thread keeps a runner alive for as long as there is something to stop."""
    if running := runner():
        running.stop()


@contextmanager
def _opening() -> Iterator[None]:
    _opening_threads.add(threading.get_ident())
    try:
        yield
    finally:
        with _opens_changed:
            _opening_threads.discard(threading.get_ident())
            _opens_changed.notify_all()


def _before_fork() -> None:
    """A child would inherit the locks that an opening holds, in imports and in ONNX Runtime.

    An opening that takes longer than this is waiting for a conversion or a download, and holds none of those.
    """
    with _opens_changed:
        _opens_changed.wait_for(lambda: not _opening_threads, _FORK_WAITS_S)


def _after_fork_in_child() -> None:
    """No other thread has come along, so nothing here would release a lock or run a batch."""
    global _opens_changed
    _opens_changed = threading.Condition()
    _opening_threads.clear()
    for model in _models:
        _left_by_parent.append(model._runner)  # ONNX Runtime would wait for its threads when it is freed
        model._runner = None
        model._lock = threading.Lock()


_models = weakref.WeakSet[Model]()
_left_by_parent: list[_Runner | None] = []
_opening_threads: set[int] = set()
_opens_changed = threading.Condition()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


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
