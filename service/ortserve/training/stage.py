"""One traced graph, forward or backward, on ONNX Runtime."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from ortserve.convert.options import DebugOptions, LogLevel
from ortserve.convert.quiet import quiet
from ortserve.convert.tensor_io import run_in_place, run_on_host
from ortserve.errors import ConversionError, InvalidInputError, first_line
from ortserve.graph.files import save_graph
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session
from ortserve.torch_internals import forward_result_count, size_expression, wrapped_error
from ortserve.training.lowering import lower, onnx_model
from ortserve.training.underflow import excuse_underflow

_SAVED_FILE_NAMES = {
    "forward": "torch_exported_training",
    "backward": "backward_training",
    "inference": "torch_exported_inference",
}
_MAX_MISMATCH_SHARE = 1e-3  # the share of indices and masks that rounding may decide the other way


@dataclass
class Placed:
    """Where one graph, or one kind of call, runs."""

    stage: str  # forward, backward, or inference when no gradient is needed
    provider: str  # cpu or cuda; torch after a fallback
    reason: str | None = None  # for the fallback
    calls: int = 0


class Stage:
    """Called as the graph would be. `fall_back` is told why it must run in PyTorch, and may refuse by raising."""

    def __init__(
        self, graph: fx.GraphModule, stage: str, debug: DebugOptions, fall_back: Callable[[str], None]
    ) -> None:
        self._graph = graph
        self._debug = debug
        self._fall_back = fall_back
        values = [node.meta.get("val") for node in graph.graph.nodes if node.op == "placeholder"]
        devices = [value.device for value in values if isinstance(value, torch.Tensor) and value.device.type != "cpu"]
        self._device = devices[0] if devices else torch.device("cpu")
        self.placed = Placed(stage, self._device.type)
        self._result_count = forward_result_count() if stage == "forward" else None
        self._session: Session | None = None
        self._problem: str | None = None
        # Every size that varies is an input of its own.
        self._symbols = {
            index: size_expression(value) for index, value in enumerate(values) if isinstance(value, torch.SymInt)
        }
        self._draw_shapes = lru_cache(1024)(self._evaluate_draw_shapes)
        try:
            with quiet(debug.logging.log_level < LogLevel.WARNING):
                self._lowered = lower(graph)
                self._model = onnx_model(self._lowered.core)
        except Exception as error:
            self._problem = root_cause(error)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        self.placed.calls += 1
        if self._problem is None:
            try:
                return self._run(inputs)
            except ConversionError as error:
                self._problem = str(error)
        if self.placed.reason is None:
            self._fall_back(f"its {self.placed.stage} pass cannot run on ONNX Runtime: {self._problem}")
            self.placed.provider = "torch"
            self.placed.reason = self._problem
        outputs: Sequence[Any] = self._graph(*inputs)
        return outputs

    def _run(self, given: Sequence[Any]) -> Sequence[Any]:
        lowered = self._lowered
        shapes = self._draw_shapes(tuple(given[index] for index in self._symbols))
        drawn = (
            draw.make(
                torch.empty_permuted(
                    shape, order or [*range(len(shape))], dtype=draw.like.dtype, device=draw.like.device
                )
            )
            for draw, shape, order in zip(lowered.draws, shapes, lowered.input_orders[len(given) :], strict=True)
        )
        inputs = [*given, *drawn]
        arranged = [
            each.permute(order) if order else each for each, order in zip(inputs, lowered.input_orders, strict=True)
        ]
        results = self._run_session(arranged, inputs) if self._model.graph.outputs else []
        outputs: Sequence[Any] = lowered.views(*inputs, *results)
        return outputs

    def _run_session(self, inputs: Sequence[Any], unpermuted: Sequence[Any]) -> list[torch.Tensor]:
        session = self._session or self._load()
        tensors = [each if isinstance(each, torch.Tensor) else torch.tensor(each) for each in inputs]
        try:
            if self._device.type == "cuda":
                results = run_in_place(session, session.input_names, tensors, self._device)
            else:
                results = run_on_host(session, session.input_names, tensors)
        except InvalidInputError as error:
            self._lowered.core(*inputs)  # if PyTorch refuses this input too, its error is the answer
            raise ConversionError(f"unlike in PyTorch, {error}") from error
        if self._session is None:
            self._check(results, inputs, unpermuted)
            self._session = session
        return results

    def _check(self, results: list[torch.Tensor], inputs: Sequence[Any], unpermuted: Sequence[Any]) -> None:
        core = self._lowered.core
        views = self._lowered.views
        expected = core(*inputs)
        try:
            require_agreement(results, expected, gradients=self.placed.stage == "backward")
        except ConversionError:
            if self._result_count is None:
                raise
            # What is only saved for the backward pass may differ by underflow. What the caller gets may not.
            require_agreement(results, excuse_underflow(core, inputs, results, expected), gradients=False)
            returned = (views(*unpermuted, *each)[: self._result_count] for each in (results, expected))
            ours, theirs = ([each for each in values if each is not None] for values in returned)
            require_agreement(ours, theirs, gradients=False)

    def _load(self) -> Session:
        if self._device.type not in ("cpu", "cuda"):
            raise ConversionError(f"the model is on {self._device}, and not on the CPU or a CUDA device")
        target = Target("cuda", f"GPU.{self._device.index}") if self._device.type == "cuda" else Target("cpu")
        provider_of(target).make_safe_to_train(self._model, target)
        if (saved := self._debug.save_onnx_models).save:
            save_graph(
                self._model,
                Path(saved.path, f"{saved.name_prefix}_{_SAVED_FILE_NAMES[self.placed.stage]}.onnx"),
                inline=True,
            )
        with tempfile.TemporaryDirectory() as folder:
            save_graph(self._model, file := Path(folder, "graph.onnx"), inline=True)
            return Session(file, target, Resources(torch.get_num_threads()))

    def _evaluate_draw_shapes(self, sizes: tuple[int, ...]) -> list[list[int]]:
        known = dict(zip(self._symbols.values(), sizes, strict=True))
        return [
            [size if isinstance(size, int) else int(size_expression(size).subs(known)) for size in draw.like.shape]
            for draw in self._lowered.draws
        ]


def require_agreement(actual: Sequence[Any], expected: Sequence[Any], gradients: bool) -> None:
    """Gradients may all be tiny, and some are rounding noise around 0, so they are measured against the largest."""
    pairs = [[torch.as_tensor(each).numpy(force=True) for each in pair] for pair in zip(actual, expected, strict=True)]
    scale = (
        max(np.abs(theirs[np.isfinite(theirs)], dtype=float).max(initial=0) for _, theirs in pairs) if gradients else 1
    )
    for index, (ours, theirs) in enumerate(pairs):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise ConversionError(f"result {index} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}")
        if theirs.dtype.kind == "f":
            error = relative_error(*(np.asarray(each / (scale or 1)) for each in (ours, theirs)))
            limit = TOLERANCE["fp16" if theirs.dtype == np.float16 else "fp32"]
        else:
            error = np.count_nonzero(ours != theirs) / max(theirs.size, 1)
            limit = _MAX_MISMATCH_SHARE
        if error > limit:
            raise ConversionError(f"result {index} differs from PyTorch's by {error:.2g} (the limit is {limit:g})")


def root_cause(error: BaseException) -> str:
    while (cause := wrapped_error(error)) and not isinstance(error, ConversionError):
        error = cause
    return str(error) if isinstance(error, ConversionError) else first_line(error)
