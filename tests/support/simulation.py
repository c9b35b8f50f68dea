"""A registry whose loads, threads and clock are the test's to drive, so that any order of events can be tried."""

import asyncio
import selectors
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from ortserve.bundle.manifest import MAIN_GRAPH, Interface
from ortserve.callers import Callers
from ortserve.config.discovery import ModelEntry
from ortserve.config.model import ModelConfig
from ortserve.config.server import Settings
from ortserve.errors import BundleGoneError, OrtserveError, SourceError
from ortserve.loading.load import Purpose
from ortserve.loading.version import Version, version_id
from ortserve.models import open_versions, supervisor
from ortserve.models.registry import Registry
from ortserve.pipeline.call import Call
from ortserve.pipeline.leases import Leases
from ortserve.pipeline.memory import MemoryBudget
from ortserve.runtime import contention
from ortserve.runtime.types import Execution
from ortserve.service import Service
from ortserve.tasks import load_task
from ortserve.telemetry.metrics import Metrics
from tests.support.fakes import SPEC

MODEL_BYTES = 10**8
TASK = load_task(Interface(task="tensor", graphs={MAIN_GRAPH: SPEC}), Path())


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its time passes only when the test says so."""

    def __init__(self):
        self.now = 0.0
        super().__init__(selectors.SelectSelector())

    def time(self):
        return self.now

    def run_until_idle(self):
        while True:
            self.call_soon(self.stop)
            self.run_forever()
            if not self._ready:
                return


class StubPipeline:
    """Multiplies by the number that is its config's source."""

    task, fault = TASK, None

    def __init__(self, factor, executor):
        self.factor, self.executor, self.closed, self.leases = factor, executor, 0, Leases()

    async def predict(self, call, memory):
        assert not self.closed
        return SimpleNamespace(predictions=[np.array([self.factor])], timings=(0, 0, 0), phase_seconds=lambda: [0] * 4)

    def close(self, timeout_s):
        self.closed += 1
        return True


@dataclass(eq=False)
class StubLoad:
    entry: ModelEntry
    purpose: Purpose
    options: dict
    is_cancelled: bool = False
    outcome: dict = field(default_factory=dict)

    def cancel(self):
        self.is_cancelled = True


class StubLoader:
    cache = None

    def __init__(self):
        self.made, self.remembered = {}, []  # each version, and the load that made it

    def prepare(self, entry, purpose, **options):
        return StubLoad(entry, purpose, options)

    def convert(self, load):
        return self._version(load).prepared()

    def load(self, load):
        if load.outcome.get("is_gone") and load.purpose is Purpose.DEMAND:
            raise BundleGoneError("it was pruned")
        self.made[version := self._version(load)] = load
        return version

    def _version(self, load):
        if load.outcome.get("fails"):
            raise SourceError("it is broken")
        source = load.entry.config.source
        executor = SimpleNamespace(
            devices=SimpleNamespace(failure=None, dropped={}),
            is_provisional=load.outcome.get("is_provisional", False),
            execution=Execution("cpu", "CPU", load.outcome.get("precision", "fp32"), {}, 0),
            queued_rows=0,
            idle_seconds=1000,
            plans={},
        )
        manifest = SimpleNamespace(
            version=f"id{source}",
            task="tensor",
            hooks=False,
            settings={},
            warnings=[],
            notes=[],
            source=source,
            files={"model.onnx": MODEL_BYTES},
            own_files=(),
        )
        built = SimpleNamespace(
            bundle=SimpleNamespace(manifest=manifest, folder=None),
            source=SimpleNamespace(convert=True, hooks=None),
            origin=None,
            other_files=(),
        )
        pipeline = StubPipeline(load.outcome.get("factor", float(source)), executor)
        return Version(version_id(load.entry, built), load.entry, built, pipeline)

    def is_current(self, version, entry):
        return version.entry == entry

    def remember_plans(self, version):
        self.remembered.append(version)

    def close(self):
        return True


class Simulation:
    """Of the model `m`. Whatever would run in a thread waits in `pending`."""

    def __init__(self, loop, settings):
        self.loop, self.loader, self.pending = loop, StubLoader(), []
        self.process_bytes = 0
        measure = partial(getattr, self, "process_bytes")
        self.registry = Registry([], self.loader, metrics := Metrics(), settings, None, measure, self._off_loop)
        routes = partial(getattr, self.registry, "routes")
        self.service = Service(settings, routes, self.registry, Callers(settings), MemoryBudget(2**30), metrics)

    @property
    def model(self):
        return self.registry.routes.models.get("m")

    @property
    def loads(self):
        """Those in progress, oldest first."""
        return [work.args[0] for work, _ in self.pending if work.func == self.loader.load]

    def do(self, action, *arguments):
        self.loop.call_soon(action, *arguments)
        self.loop.run_until_idle()

    def apply(self, name="m", **config):
        self.do(self.registry.apply, name, lambda: ModelEntry(name, ModelConfig.model_validate(config), Path()))

    def step(self, index=0, **outcome):
        """Ends one piece of work that is off the event loop."""
        work, future = self.pending.pop(index)
        if work.func in (self.loader.load, self.loader.convert):
            work.args[0].outcome = outcome
        if not future.done():
            try:
                future.set_result(work())
            except OrtserveError as error:
                future.set_exception(error)
        self.loop.run_until_idle()

    def until_loads(self):
        """Ends all work but the loads."""
        while others := [index for index, (work, _) in enumerate(self.pending) if work.func != self.loader.load]:
            self.step(others[0])

    def finish(self, load=None, **outcome):
        """Ends that load, or else the latest."""
        self.until_loads()
        self.step(self.loads.index(load) if load else -1, **outcome)
        self.until_loads()

    def settle(self):
        while self.pending:
            self.step()

    def wait(self, seconds):
        self.loop.now += seconds
        self.loop.run_until_idle()

    def fail_device(self, version):
        version.executor.devices.failure = "it is dead"
        self.loader.made[version].options["on_device_fault"]("it is dead")
        self.loop.run_until_idle()

    def ask(self, name="m"):
        return self.start_asking(name).result()

    def start_asking(self, name="m"):
        async def answer():
            with self.service.request({}) as request:
                result = await request.predict(Call([[1]], name))
                request.status = 200
            return result.predictions[0].item()

        task = self.loop.create_task(answer())
        self.loop.run_until_idle()
        return task

    def _off_loop(self, function, *arguments):
        self.pending.append((partial(function, *arguments), future := self.loop.create_future()))
        return future


@contextmanager
def simulation(**flags):
    """At its end, every version that was loaded must have been closed exactly once, and no task have failed."""
    loop, failures = VirtualLoop(), []
    loop.set_exception_handler(lambda loop, context: failures.append(context))
    nothing = SimpleNamespace(read=lambda: None, keep=lambda *_: None, refuse=lambda _: None, forget=lambda: None)
    with (
        mock.patch.object(supervisor, "Accepted", return_value=nothing),
        mock.patch.object(open_versions, "release_unused_memory"),
        mock.patch.object(supervisor, "_RETRY_AFTER_S", (0,)),
        mock.patch.object(contention, "becomes_idle", return_value=True),
    ):
        try:
            yield (running := Simulation(loop, Settings(**flags)))
        finally:
            closing = loop.create_task(running.registry.close())
            loop.run_until_idle()
            running.settle()
            left = asyncio.all_tasks(loop)
            loop.close()
    assert (closing.result(), left, failures) == (True, set(), [])
    assert running.registry.memory.used() == {}
    assert {each.pipeline.closed for each in running.loader.made} <= {1}
