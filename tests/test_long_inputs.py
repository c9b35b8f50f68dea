"""An input that runs in many steps, as a long recording does, beside short ones."""

import asyncio
import time
from contextlib import contextmanager

import numpy as np
import pytest

from ortserve.errors import DeadlineError, OverloadedError
from ortserve.tasks.common.base import Cost
from ortserve.tasks.common.values import Encoded, Heard
from tests.support.fakes import fake_model, until

pytestmark = pytest.mark.anyio


@contextmanager
def stepping_model(**options):
    """The input [n] runs in n steps of four rows. The input [0] is short."""

    def step(done, steps):
        rows = [{"x": np.array([steps], np.float32)}] * (4 if steps else 1)
        return Encoded(rows, notes=(done + 1, steps), progress=Heard(done, steps) if steps else None)

    with fake_model(max_rows=1, **options) as model:
        task = model.pipeline.task
        task.least_cost = Cost.LIGHT
        task.encode = lambda value, parameters: step(0, int(value[0]))
        task.decode = lambda outputs, last, parameters: step(*last.notes) if last.notes[0] < last.notes[1] else [1]
        yield model


async def test_each_step_has_the_whole_time_limit():
    heard = []
    with stepping_model(timeout_ms=400) as model:
        model.runner.fail = lambda rows: time.sleep(0.01)
        assert await model.predict([15], on_progress=heard.append) == [1]
        assert heard == [Heard(done, 15) for done in range(1, 15)]
        with pytest.raises(DeadlineError):
            await model.predict([15], timeout_ms=100)
        model.runner.go.clear()
        with pytest.raises(DeadlineError):
            await model.predict([15])


async def test_a_short_input_is_admitted_and_passes_long_ones():
    with stepping_model(row_s=5, max_queue_seconds=10) as model:
        await model.predict([0])
        model.runner.go.clear()
        long = [asyncio.create_task(model.predict([3])) for _ in range(2)]
        await until(lambda: len(model.pipeline.admission._long) == 2 and model.queue.depth == 3)
        model.pipeline.admission.require_room(is_large=True)
        short = asyncio.create_task(model.predict([0]))
        await until(lambda: model.queue.depth == 4)
        model.runner.go.set()
        assert await asyncio.gather(short, *long) == [[1]] * 3
        assert model.runner.batches[1:].index([0]) <= 2


async def test_long_inputs_are_refused_once_a_step_of_each_would_fill_the_time_limit():
    with stepping_model(row_s=7) as model:
        await model.predict([0])
        model.runner.go.clear()
        long = [asyncio.create_task(model.predict([2])) for _ in range(2)]
        await until(lambda: len(model.pipeline.admission._long) == 2)
        with pytest.raises(OverloadedError, match="2 long recordings"):
            await model.predict([2])
        model.runner.go.set()
        assert await asyncio.gather(*long) == [[1]] * 2
        assert await model.predict([2]) == [1]
