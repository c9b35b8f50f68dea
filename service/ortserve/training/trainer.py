"""Steps a prepared model. It imports only NumPy and ONNX Runtime; docs/training.md describes what it reads."""

import json
import math
import os
import tempfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ortserve.errors import InvalidInputError, first_line
from ortserve.graph.guards import describe, evaluate, holds
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session, Tensors

FORMAT = 1  # of the folder, and of checkpoints
MANIFEST_FILE = "training.json"
STEP_FILE = "step.onnx"
MODEL_FILE = "model.onnx"
TARGET = "ortserve.target"
RATE = "ortserve.learning_rate"
COUNT = "ortserve.step"
LOSS = "ortserve.loss"
NEXT = "next/"  # before a state's name, it names the output that replaces it


class Trainer:
    """`state` holds the weights and buffers by name, and the optimiser's moments. `steps` counts the steps taken."""

    def __init__(self, folder: str | PathLike[str], seed: int = 0) -> None:
        """Starts from the prepared weights. `seed` decides the dropout masks."""
        self._folder = Path(folder)
        self._seed = seed
        self.steps = 0
        self._manifest = manifest = json.loads((self._folder / MANIFEST_FILE).read_bytes())
        _require_format(manifest["format"], folder)
        self._model = (self._folder / MODEL_FILE).read_bytes()
        self.state: Tensors = {}
        for name, spec in manifest["state"].items():
            zeros = np.zeros(spec["shape"], spec["dtype"])
            stored = "offset" in spec and np.frombuffer(self._model, zeros.dtype, zeros.size, spec["offset"])
            self.state[name] = zeros if stored is False else stored.reshape(zeros.shape).copy()
        self._session = _session(self._folder / STEP_FILE)

    @property
    def trainable(self) -> list[str]:
        return list(self._manifest["trainable"])

    def step(self, inputs: Any, target: Any, learning_rate: float = 1e-3) -> float:
        """Returns the loss before the update. `inputs` is an array, or arrays by name. An error changes nothing."""
        if not 0 <= learning_rate < math.inf:
            raise ValueError(f"learning_rate must be 0 or more, not {learning_rate}")
        batch = self._batch(inputs, {TARGET: target})
        shapes = {name: array.shape for name, array in batch.items()}
        for guard in self._manifest["guards"]:
            if not holds(guard, shapes):
                raise ValueError(
                    f"this model was prepared for batches where {describe(guard).replace(TARGET, 'target')}"
                )
        random = np.random.default_rng([self._seed, self.steps])
        for name, mask in self._manifest["masks"].items():
            shape = [evaluate(size, shapes) for size in mask["shape"]]
            batch[name] = np.asarray(random.random(shape, np.float32) < mask["chance"], mask["dtype"])
        numbers = {RATE: np.array(learning_rate, np.float64), COUNT: np.array(self.steps + 1, np.float64)}
        outputs = _run(self._session, self.state | batch | numbers)
        if not math.isfinite(loss := outputs.pop(LOSS).item()):
            raise FloatingPointError(
                f"the loss is {loss}, so this step was not taken; check the batch and learning_rate"
            )
        for name in self._manifest["trainable"]:
            if not np.isfinite(outputs[NEXT + name]).all():
                raise FloatingPointError(f"the gradient of {name!r} is not finite, so this step was not taken")
        self.state.update({name.removeprefix(NEXT): array for name, array in outputs.items()})
        self.steps += 1
        return float(loss)

    def predict(self, inputs: Any) -> Any:
        """The output in eval mode. It loads the model anew, so give it whole data sets."""
        with tempfile.TemporaryDirectory() as folder:
            self.export(file := Path(folder, MODEL_FILE))
            return next(iter(_run(_session(file), self._batch(inputs, {})).values()))

    def export(self, path: str | PathLike[str]) -> None:
        """Writes the trained model as one .onnx file."""
        with _replacing(path) as file:
            file.write(self._model)
            for name, spec in self._manifest["state"].items():
                if "offset" in spec:
                    file.seek(spec["offset"])
                    file.write(np.asarray(self.state[name], spec["dtype"]).reshape(spec["shape"]).tobytes())

    def save(self, path: str | PathLike[str]) -> None:
        """The file appears whole or not at all."""
        arrays: dict[str, Any] = {f"state/{name}": array for name, array in self.state.items()}
        with _replacing(path) as file:
            np.savez(file, format=FORMAT, steps=self.steps, seed=self._seed, **arrays)

    def load(self, path: str | PathLike[str]) -> None:
        """Resumes from a checkpoint, exactly as if training had not stopped."""
        try:
            with open(path, "rb") as stream, np.load(stream, allow_pickle=False) as file:
                saved = dict(file)
            version, steps, seed = (int(saved.pop(name)) for name in ("format", "steps", "seed"))
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not a whole checkpoint ({first_line(error, 100)})") from error
        _require_format(version, path)
        state = {name.removeprefix("state/"): array for name, array in saved.items()}
        theirs, ours = ({(name, a.shape, a.dtype) for name, a in each.items()} for each in (state, self.state))
        if odd := sorted(name for name, *_ in theirs ^ ours):
            raise ValueError(f"{path} is a checkpoint of another model or optimiser: {odd[0]!r} differs")
        self.state = state
        self.steps = steps
        self._seed = seed

    def _batch(self, inputs: Any, more: dict[str, Any]) -> Tensors:
        specs = self._manifest["batch"]
        names = [name for name in specs if name != TARGET]
        given = dict(inputs) if isinstance(inputs, Mapping) else {names[0]: inputs}
        if given.keys() != set(names):
            raise ValueError(f"inputs must be a dict of the arrays {names}")
        return {name: as_array(name, value, **specs[name]) for name, value in (given | more).items()}


def as_array(name: str, value: Any, dtype: str, rank: int) -> Any:
    array = np.asarray(value)
    name = name.replace(TARGET, "target")
    if array.ndim != rank or not array.size or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ValueError(
            f"{name} must be {dtype} with {rank} axes and some rows, not {array.dtype} {list(array.shape)}"
        )
    return array.astype(dtype, copy=False)


def _session(file: Path) -> Session:
    return Session(file, Target("cpu"), Resources(usable_cores()))


def _run(session: Session, inputs: Tensors) -> Tensors:
    try:
        return session.run(inputs)
    except InvalidInputError as error:
        raise ValueError(f"{error}; check the batch's shapes, indices and labels") from error


def _require_format(version: int, path: object) -> None:
    if version != FORMAT:
        raise ValueError(f"{path} has the format {version}; upgrade ortserve to read it")


@contextmanager
def _replacing(path: str | PathLike[str]) -> Iterator[BinaryIO]:
    partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
