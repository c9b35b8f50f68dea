"""How one graph runs on one machine. Data only: the cache stores it, and /models shows it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, computed_field

from ortserve.batching.buckets import Bucket
from ortserve.batching.queue import Limits
from ortserve.graph.attention import AttentionLayers
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.runtime.session import Tensors
from ortserve.tuning.accuracy import Accuracy

_MOST_SECOND_PASSES = 0.5  # of rows. With more, FP32 alone is about as fast
VALUES = -1  # in the place of an axis: the input's values set a size, as a length or a scale does


def extent(array: NDArray[Any], axis: int) -> float:
    """The length of `axis` or, if `axis` is `VALUES`, the largest absolute value in `array`."""
    if axis != VALUES:
        return float(array.shape[axis])
    return min(float(np.fmax.reduce(np.abs(array, dtype=np.float64), axis=None, initial=0)), 2.0**63)


class Power(NamedTuple):
    size_bytes: int  # for the row that was measured
    exponents: tuple[float, ...]  # one for each group of axes

    def at(self, scales: Sequence[float]) -> float:
        return self.size_bytes * math.prod(map(math.pow, scales, self.exponents))


class Growth(BaseModel):
    """How a row's memory follows its shape; see ortserve.tuning.growth."""

    groups: list[list[tuple[str, int, float]]]  # of axes that grow together: input, axis, and the measured extent
    running: list[Power]
    outputs: list[Power]

    def running_bytes(self, row: Tensors) -> int:
        return self._total(self.running, row)

    def output_bytes(self, row: Tensors) -> int:
        return self._total(self.outputs, row)

    def sizing_inputs(self) -> list[str]:
        """The inputs whose values, and not only their shapes, affect the memory needed."""
        return [name for group in self.groups for name, axis, _ in group if axis == VALUES]

    def _total(self, powers: list[Power], row: Tensors) -> int:
        scales = [max([extent(row[name], axis) / size for name, axis, size in group]) for group in self.groups]
        return int(sum([power.at(scales) for power in powers]))


class SecondPass(BaseModel):
    threshold: float = Field(description="A row whose margin is below this runs again in FP32.")
    expected_share: float = Field(description="Of the rows that it was tuned on, those that ran again.")

    @property
    def is_worthwhile(self) -> bool:
        return self.expected_share <= _MOST_SECOND_PASSES


class Rewritten(BaseModel):
    """What became of a bundle's graph on one target."""

    calibrated: int  # how many of the bundle's first evaluation inputs set its scales
    attention: AttentionLayers


class Setup(BaseModel):
    target: Target
    streams: int
    threads: int  # for each stream
    limits: Limits
    idle_threads: int | None = None  # for a batch that is its model's only work, where that is quicker
    tiny: bool = False  # any batch is over before a stream would have woken, so the event loop runs small requests
    buckets: list[Bucket] = []
    fast_paths: list[FastPath] = []
    replayed: list[Bucket] = []  # the shapes that have CUDA graphs
    tf32: bool = False
    growth: Growth | None = None
    tolerance: float | None = None  # on the probes, for int8 and bf16: measured there when it met the budget
    second_pass: SecondPass | None = None
    first_layers_in_fp32: bool = False  # of a convolutional net in int8
    plain_attention: bool = False  # fused attention failed a check that plain attention passed

    @property
    def rounds_like(self) -> str:
        """The precision whose tolerances apply. TF32 has as many digits as FP16."""
        return "fp16" if self.tf32 else self.target.precision

    def in_fp32(self) -> "Setup":
        """The setup on which the second pass runs."""
        target = replace(self.target, precision="fp32")
        changes = {"target": target, "tolerance": None, "second_pass": None, "first_layers_in_fp32": False}
        return self.model_copy(update=changes)


class Timing(BaseModel):
    streams: int
    threads: int
    rows: int  # in a batch
    rows_per_second: float

    @property
    def batch_s(self) -> float:
        return self.streams * self.rows / self.rows_per_second


class Candidate(BaseModel):
    """One target at its best setup, or why it cannot be used."""

    target: Target
    fast_paths: list[FastPath] = []
    suited_paths: list[FastPath] = Field([], description="The fast paths that are worth trying on top of it.")
    setup: Setup | None = None
    rows_per_second: float = 0
    lone_ms: float | None = None  # for one row, on an accelerator
    timings: list[Timing] = []
    memory_mb: int = 0
    max_error: float | None = None
    attention: AttentionLayers | None = Field(None, description="How many attention layers run in each way.")
    batching: bool = True  # whether it passed the checks of batching and, below, of padding
    padding: bool = True
    accuracy: Accuracy | None = None
    rejected: bool = False
    outdone: bool = False  # by the same target with other fast paths, or with a second pass
    busy: bool = Field(False, description="Whether it was timed while the machine was busy with other work.")
    failures: int = 0  # consecutive failures that may be temporary
    verdict: str = ""

    @computed_field(description="The target and what is added to it, in words.")  # type: ignore[prop-decorator]
    @property
    def title(self) -> str:
        return str(self)

    def __str__(self) -> str:
        extras: list[str] = [*self.fast_paths]
        extras += ["FP32 first layers"] if self.setup and self.setup.first_layers_in_fp32 else []
        extras += ["plain attention"] if self.setup and self.setup.plain_attention else []
        extras += ["a second pass"] if self.has_second_pass else []
        return f"{self.target}, with {', '.join(extras)}" if extras else str(self.target)

    @property
    def has_second_pass(self) -> bool:
        return bool(self.setup and self.setup.second_pass)


class Plan(BaseModel):
    setup: Setup
    candidates: list[Candidate]

    @property
    def winner(self) -> Candidate:
        return self._candidate(self.setup.fast_paths, bool(self.setup.second_pass))

    @property
    def is_provisional(self) -> bool:
        return any(candidate.busy for candidate in self.candidates)

    def without_fast_paths(self, reason: str) -> "Plan":
        """The same target's plain session, which has passed its own checks."""
        if not self.setup.fast_paths:
            return self
        plan = self.model_copy(deep=True)
        failed = plan.winner
        plain = plan._candidate([], False)
        failed.rejected = True
        failed.verdict = reason
        plain.outdone = False
        plain.verdict = "chosen: the faster one failed"
        assert plain.setup
        plan.setup = plain.setup
        return plan

    def _candidate(self, paths: list[FastPath], second_pass: bool) -> Candidate:
        wanted = self.setup.target, paths, second_pass
        return next(each for each in self.candidates if (each.target, each.fast_paths, each.has_second_pass) == wanted)
