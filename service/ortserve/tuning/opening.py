"""Loads a graph as a `Setup` says."""

from dataclasses import replace

from ortserve.batching.buckets import BucketedRunner
from ortserve.batching.engine import Engine
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import StoredGraph
from ortserve.config.source import Source
from ortserve.errors import ConversionError
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session
from ortserve.tuning.plan import Setup
from ortserve.tuning.variants import variant


def open_engine(graph: StoredGraph, setup: Setup, cache: Cache, source: Source | None = None) -> Engine:
    """Only a provider that runs the original model needs the `source`."""
    target, provider = setup.target, provider_of(setup.target)
    resources = Resources(
        setup.threads, setup.streams, cache.compiled_models(), setup.tf32, keeps_memory=not setup.growth
    )
    if provider.runs_original:
        from ortserve.builder.torch_session import TorchSession  # the one way that torch enters a server

        assert source
        return Engine(graph.spec, TorchSession(source, graph.name, target, resources))
    files = variant(graph, target, setup.buckets, cache).files
    optimize = bool(setup.buckets) or not provider.saves_optimised
    sessions = [Session(file, target, resources, optimize=optimize) for file in files]
    if sessions[0].execution.provider != target.provider:
        raise ConversionError(f"{target.provider} takes none of this model's operators")
    if setup.buckets:
        bucketed = BucketedRunner(graph.spec, dict(zip(setup.buckets, sessions, strict=True)))
        bucketed.warm_up(graph.probes[0].inputs)
        return Engine(graph.spec, bucketed)
    if not setup.idle_threads:
        return Engine(graph.spec, sessions[0])
    wide = Session(files[0], target, replace(resources, threads=setup.idle_threads, streams=1), optimize=optimize)
    return Engine(graph.spec, sessions[0], wide)
