"""Opens a setup for a trial, checks it on the probes, and judges a lower precision against the accuracy budget."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ortserve.batching.engine import Engine
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import StoredGraph
from ortserve.config.model import AccuracyConfig
from ortserve.config.source import Source
from ortserve.errors import ConversionError
from ortserve.graph.attention import AttentionLayers
from ortserve.runtime.agreement import JUDGED, TOLERANCE
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath
from ortserve.tuning.opening import open_engine
from ortserve.tuning.plan import Setup
from ortserve.tuning.second_pass import AccuracyCheck
from ortserve.tuning.variants import variant
from ortserve.tuning.verification import Verification, verify

_FIRST_LAYERS_COST = 0.1  # first layers in FP32 cost about as much as running this share of rows again


class Checked(NamedTuple):
    setup: Setup
    engine: Engine
    verification: Verification
    graded: AccuracyCheck | None  # for a lower precision
    is_calibrated: bool


@dataclass
class Checker:
    graph: StoredGraph
    cache: Cache
    source: Source | None
    budget: AccuracyConfig

    def open(self, setup: Setup) -> Engine:
        return open_engine(self.graph, setup, self.cache, self.source)

    def checked(self, setup: Setup) -> Checked:
        """Opens `setup`, checks it on the probes and grades its accuracy. Also sets `setup.tolerance`."""
        graph = self.graph
        precision = setup.target.precision
        setup.tolerance = math.inf if precision in JUDGED else None  # the accuracy budget judges it
        verification = verify(engine := self.open(setup), graph.probes, setup)
        if setup.tolerance:
            setup.tolerance = 2 * verification.max_error + TOLERANCE["fp32"]
        if precision == "fp32" or not graph.evaluation:
            return Checked(setup, engine, verification, None, False)
        calibrated = precision == "int8" and variant(graph, setup, setup.buckets, self.cache).rewritten.calibrated
        graded = AccuracyCheck(engine.for_stream(), graph.manifest, graph.evaluation[calibrated:], self.budget)
        return Checked(setup, engine, verification, graded, bool(calibrated))

    def attention(self, setup: Setup) -> AttentionLayers | None:
        if provider_of(setup.target).runs_original:
            return None
        paths = set(setup.fast_paths) - {FastPath.REPLAY}
        return variant(self.graph, setup, setup.buckets, self.cache, paths).rewritten.attention

    def with_best_attention(self, setup: Setup) -> Checked:
        """Fused attention stays unless it fails a check that the plain graph passes."""
        if not provider_of(setup.target).attention_kernels(setup.target):
            return self.checked(setup)
        plain = setup.model_copy(update={"plain_attention": True})
        try:
            fused = self.checked(setup)
        except ConversionError:
            return self.checked(plain)
        can_pass_more = fused.verification.allows < (setup.limits.max_rows > 1, self.graph.spec.can_be_padded)
        if can_pass_more and (layers := self.attention(setup)) and layers.are_any_fused:
            return max(fused, self.checked(plain), key=lambda each: each.verification.allows)
        return fused

    def with_best_quantization(self, plain: Checked) -> Checked:
        """Leaves a convolutional net's first layers in FP32, if that saves more second passes than it costs."""
        if not (plain.graded and plain.is_calibrated and plain.graded.share_needing_fp32 > _FIRST_LAYERS_COST):
            return plain
        try:
            other = self.checked(plain.setup.model_copy(update={"first_layers_in_fp32": True}))
        except ConversionError:
            return plain
        assert other.graded
        return (
            other if other.graded.share_needing_fp32 + _FIRST_LAYERS_COST < plain.graded.share_needing_fp32 else plain
        )
