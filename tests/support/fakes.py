"""A pipeline whose model is a Python function, for tests that must control what runs, and when."""

import asyncio
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.batching.second_pass import SecondOpinion
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec, Interface, OutputSpec
from ortserve.config.server import Settings
from ortserve.executor.checked import CheckedEngine, CheckedPlan
from ortserve.executor.devices import DeviceWatch
from ortserve.executor.executor import Executor
from ortserve.executor.queue import GraphQueue
from ortserve.executor.row_sizes import RowSizes
from ortserve.executor.running_ratio import RunningRatio
from ortserve.pipeline.call import Call, VersionId
from ortserve.pipeline.memory import MemoryBudget, Reservation
from ortserve.pipeline.pipeline import Pipeline
from ortserve.runtime.providers import CPU
from ortserve.tasks import load_task
from ortserve.tuning.plan import Candidate, Plan, Setup
from ortserve.tuning.verification import Verification

SPEC = GraphSpec(
    inputs=(InputSpec(name="x", dtype="float32", shape=(1,)),),
    outputs=(OutputSpec(name="y", graph_name="y", dtype="float32", shape=(1,), batch_first=True),),
    raw_inputs=True,
)


class FakeRunner:
    """Doubles its input. Each row takes `row_s` on its own clock, and a batch waits while `go` is clear."""

    target, execution = CPU, None

    def __init__(self, row_s=0.001):
        self.row_s, self.now, self.batches, self.fail = row_s, 1.0, [], lambda rows: None
        self.entered, self.go = threading.Event(), threading.Event()
        self.go.set()

    def for_stream(self):
        return self

    def run(self, inputs):
        self.entered.set()
        assert self.go.wait(30)
        self.batches.append(rows := inputs["x"].ravel().tolist())
        self.now += self.row_s * len(rows)
        if error := self.fail(rows):
            raise error
        return {"y": inputs["x"] * 2}


def fake_executor(runner, max_rows=4, runs_again=None):
    setup = Setup(target=CPU, streams=1, threads=1, limits=Limits(max_rows, max_rows))
    plan = Plan(setup=setup, candidates=[Candidate(target=CPU, setup=setup, rows_per_second=1000)])
    passed = Verification(reference="", probes=1, max_error=0, tolerance=0, batching=True, padding=False)
    checked = CheckedPlan(plan, passed, {"x": np.ones(1, np.float32)}, {})
    second = runs_again and SecondOpinion(Engine(SPEC, runner), runs_again)
    engines = CheckedEngine(checked, Engine(SPEC, runner), second=second).engines(lambda again, rows: None)
    devices, sizes = DeviceWatch(), RowSizes(SPEC, None, 2**30, {})
    queue = GraphQueue(engines, checked, sizes, devices, lambda report: None, clock=lambda: runner.now)
    return Executor({MAIN_GRAPH: queue}, {MAIN_GRAPH: checked}, devices, RunningRatio(0))


class FakeModel:
    def __init__(self, runner, hooks, max_rows, runs_again, settings):
        executor = fake_executor(runner, max_rows, runs_again)
        task = load_task(Interface(task="tensor", graphs={MAIN_GRAPH: SPEC}, hooks=bool(hooks)), hooks or Path())
        self.queue, self.pipeline = executor.main_queue, Pipeline(VersionId("m", "1"), task, executor, settings, id)
        self.runner, self.memory = runner, MemoryBudget(settings.max_queue_bytes)

    async def predict(self, numbers, **fields):
        reservation = Reservation(self.memory)
        try:
            result = await self.pipeline.predict(Call([[each] for each in numbers], **fields), reservation)
        finally:
            reservation.release()
        return [float(each[0]) for each in result.predictions]

    async def hold(self):
        """Occupies the stream until `runner.go` is set. Returns the call that does so."""
        self.runner.go.clear()
        self.runner.entered.clear()
        holding = asyncio.create_task(self.predict([0]))
        await until(self.runner.entered.is_set)
        return holding


@contextmanager
def fake_model(row_s=0.001, hooks=None, max_rows=4, runs_again=None, **settings):
    """`hooks` is a folder with a hooks.py."""
    model = FakeModel(FakeRunner(row_s), hooks, max_rows, runs_again, Settings(**settings))
    try:
        yield model
    finally:
        model.runner.go.set()
        model.pipeline.close(5)


async def until(condition, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.001)
