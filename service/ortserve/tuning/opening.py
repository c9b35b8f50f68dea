"""Loads a graph as a `Setup` says."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ortserve.batching.buckets import Bucket, BucketedRunner, RoundedRunner, filling
from ortserve.batching.engine import Engine
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import StoredGraph
from ortserve.config.source import Source
from ortserve.errors import ConversionError
from ortserve.generation.generator import encoder_spec, engine_of
from ortserve.graph.attention import LONGEST_PADDED
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath, Resources
from ortserve.runtime.replay import ReplayRunner
from ortserve.runtime.resident import ResidentRunner
from ortserve.runtime.session import Runner, Session
from ortserve.tuning.plan import Setup
from ortserve.tuning.variants import variant


def open_engine(graph: StoredGraph, setup: Setup, cache: Cache, source: Source | None = None) -> Engine:
    """`graph` comes from `as_fed`. Only a provider that runs the original model needs the `source`."""
    resources = Resources(
        setup.threads,
        setup.streams,
        cache.compiled_models(),
        setup.tf32,
        keeps_memory=not setup.growth,
        fast_paths=frozenset(setup.fast_paths) - {FastPath.REPLAY},
    )
    if provider_of(setup.target).runs_original:
        from ortserve.builder.torch_session import torch_sessions  # the one way that torch enters a server

        assert source
        first, *others = torch_sessions(source, graph.name, setup.target, resources)
        return engine_of(graph.spec, Engine(encoder_spec(graph.spec), first), *others)
    opening = _Opening(graph, setup, cache)
    runner = opening.runner(resources)
    idle_runner = None
    decoders = [opening.decoder(resources)] if graph.spec.decoder else []
    if setup.replayed:
        idle_runner = opening.replaying(resources, runner)
    elif setup.idle_threads:
        all_cores = replace(resources, threads=setup.idle_threads, streams=1)
        idle_runner = opening.runner(all_cores)
        decoders += [opening.decoder(all_cores)] if decoders else []
    kernels = provider_of(setup.target).attention_kernels(setup.target)
    longest_padded = LONGEST_PADDED if kernels and kernels.branches else sys.maxsize
    return engine_of(graph.spec, Engine(encoder_spec(graph.spec), runner, idle_runner, longest_padded), *decoders)


@dataclass
class _Opening:
    graph: StoredGraph
    setup: Setup
    cache: Cache

    def runner(self, resources: Resources) -> Runner:
        spec = encoder_spec(self.graph.spec)
        buckets = self.setup.buckets
        sessions = self._sessions(buckets, resources)
        if not buckets:
            return RoundedRunner(spec, sessions[0]) if FastPath.ROUNDED in self.setup.fast_paths else sessions[0]
        for bucket, session in zip(buckets, sessions, strict=True):  # some devices only compile at the first run
            session.run(filling(spec, self.graph.probes[0].inputs, bucket))
        return BucketedRunner(spec, dict(zip(buckets, sessions, strict=True)))

    def decoder(self, resources: Resources) -> Runner:
        setup = self.setup
        file = variant(self.graph, setup, setup.buckets, self.cache, resources.fast_paths).decoder
        target = provider_of(setup.target).decoder_target(setup.target)
        if target.device_kind != setup.target.device_kind:  # the encoder's layout left the CPU's cores out
            resources = replace(resources, threads=max(usable_cores() // setup.streams, 1))
        resources = replace(resources, fast_paths=frozenset())
        session = Session(file, target, resources, optimize=not provider_of(target).saves_optimised)
        return session if target.device_kind == "CPU" else ResidentRunner(session)

    def replaying(self, resources: Resources, ordinary: Runner) -> Runner:
        spec = self.graph.spec
        buckets = self.setup.replayed
        runners = dict[Bucket, Runner]()
        sessions = self._sessions(buckets, replace(resources, fast_paths=frozenset(self.setup.fast_paths)))
        for bucket, session in zip(buckets, sessions, strict=True):
            example = filling(spec, self.graph.probes[0].inputs, bucket)
            runners[bucket] = ReplayRunner(session, example)
            self._require_same_answers(runners[bucket], ordinary, bucket)
        return BucketedRunner(spec, runners, otherwise=ordinary)

    def _sessions(self, buckets: Sequence[Bucket], resources: Resources) -> list[Session]:
        target = self.setup.target
        files = variant(self.graph, self.setup, buckets, self.cache, resources.fast_paths).files
        optimize = bool(buckets) or not provider_of(target).saves_optimised
        sessions = [Session(file, target, resources, optimize=optimize) for file in files]
        if sessions[0].execution.provider != target.provider:
            raise ConversionError(f"{target.place} supports none of this model's operators")
        return sessions

    def _require_same_answers(self, replaying: Runner, ordinary: Runner, bucket: Bucket) -> None:
        """Replays two different inputs, since a recording that missed a step would keep giving its first answer."""
        batches = [filling(self.graph.spec, probe.inputs, bucket) for probe in self.graph.probes[:2]]
        ours, theirs = ([runner.run(batch) for batch in batches] for runner in (replaying, ordinary))
        tolerance = TOLERANCE[self.setup.rounds_like]
        for name in theirs[0]:
            is_stale = np.array_equal(ours[0][name], ours[-1][name]) > np.array_equal(theirs[0][name], theirs[-1][name])
            error = max(relative_error(own[name], other[name]) for own, other in zip(ours, theirs, strict=True))
            if is_stale or error > tolerance:
                raise ConversionError(f"a replay of {bucket[0]} rows gives another answer than an ordinary run")
