"""Admission, deadlines and cancellation, in process, with a fake runner and its clock."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from ortserve.errors import DeadlineError, InvalidInputError, OverloadedError, TooLargeError
from ortserve.serving.memory import MemoryBudget, Reservation
from ortserve.serving.threads import EncodingThreads, in_thread
from ortserve.tasks.common.image import open_upright_rgb
from tests.support import tiny
from tests.support.fakes import fake_model, until
from tests.support.pictures import saved

pytestmark = pytest.mark.anyio


async def test_calls_that_wait_together_share_a_batch_and_each_gets_its_own_answer():
    with fake_model() as model:
        await model.hold()
        calls = asyncio.gather(model.predict([1, 2]), model.predict([3]))
        await until(lambda: model.pipeline.queued_rows == 3)
        model.runner.go.set()
        assert await calls == [[2, 4], [6]]
        assert sorted(model.runner.batches[1]) == [1, 2, 3]


async def test_admission_goes_by_what_rows_have_really_cost():
    with fake_model(row_s=2, max_queue_seconds=7) as model:
        await model.predict([1] * 4)
        calls = [await model.hold(), *(asyncio.create_task(model.predict([1])) for _ in range(3))]
        await until(lambda: model.pipeline.queued_rows == 3)
        assert model.pipeline.admission.queued_seconds == pytest.approx(8)
        with pytest.raises(OverloadedError, match="max_queue_seconds") as refusal:
            await model.predict([1])
        assert refusal.value.retry_after_s == 8
        model.runner.go.set()
        await asyncio.gather(*calls)
        assert await model.predict([5]) == [10]


async def test_a_call_longer_than_the_whole_queue_is_still_taken():
    with fake_model(row_s=2, max_queue_seconds=1) as model:
        await model.predict([1])
        assert await model.predict(range(40)) == list(range(0, 80, 2))


@pytest.mark.parametrize("ending", [DeadlineError, asyncio.CancelledError])
async def test_a_call_that_ends_early_runs_no_rows_and_holds_nothing(ending):
    with fake_model() as model:
        holding = await model.hold()
        call = asyncio.create_task(model.predict([7, 7], timeout_ms=50 if ending is DeadlineError else None))
        await until(lambda: model.pipeline.queued_rows == 2)
        if ending is asyncio.CancelledError:
            call.cancel()
        with pytest.raises(ending):
            await call
        model.runner.go.set()
        assert [await holding, await model.predict([1])] == [[0], [2]]
        assert model.runner.batches == [[0], [1]]
        assert (model.memory.used_bytes, model.pipeline.admission.queued_seconds) == (0, 0)


async def test_a_row_that_fails_is_named_and_fails_no_other_call():
    with fake_model() as model:
        model.runner.fail = lambda rows: 13 in rows and InvalidInputError("unlucky")
        await model.hold()
        calls = asyncio.gather(model.predict([1, 13]), model.predict([3]), return_exceptions=True)
        await until(lambda: model.pipeline.queued_rows == 3)
        model.runner.go.set()
        assert list(map(str, await calls)) == ["inputs[1]: unlucky", "[6.0]"]


async def test_a_batch_is_stuck_only_once_it_has_run_for_stuck_seconds():
    with fake_model(stuck_seconds=100) as model:
        holding = await model.hold()
        model.runner.now += 100
        assert model.pipeline.fault is None
        model.runner.now += 1
        assert "stuck_seconds" in model.pipeline.fault
        model.runner.go.set()
        await holding
        assert model.pipeline.fault is None


async def test_parameters_are_the_tasks_own():
    with fake_model() as model:
        for is_lenient in (False, True):
            with pytest.raises(InvalidInputError, match="top_k"):
                await model.predict([1], parameters={"top_k": 2}, ignores_unknown_parameters=is_lenient)
        assert await model.predict([1], parameters={"colour": 2}, ignores_unknown_parameters=True) == [2]
        for fields in ({"parameters": {"colour": 2}}, {"text_parameters": {"colour": ["2"]}}):
            with pytest.raises(InvalidInputError, match=r"parameters\.colour"):
                await model.predict([1], **fields)


def test_large_requests_share_the_memory_and_leave_room_for_small_ones():
    budget = MemoryBudget(8 * 2**20)
    first, second, small = (Reservation(budget) for _ in range(3))
    with pytest.raises(TooLargeError):
        first.grow(8 * 2**20 + 1)
    first.grow(7 * 2**20)
    with pytest.raises(OverloadedError):
        second.grow(2**19)
    small.grow(2**16)
    first.release()
    with pytest.raises(OverloadedError):  # as a thread might, just after its request has gone
        first.grow(2**20)
    second.grow(2**19)
    assert budget.used_bytes == 2**19 + 2**16


async def test_a_small_call_runs_in_the_next_batches_beside_two_large_ones():
    with fake_model(row_s=2, max_queue_seconds=100) as model:
        await model.predict([1] * 4)
        calls = [await model.hold(), asyncio.create_task(model.predict([1] * 40))]
        await until(lambda: model.pipeline.queued_rows == 40)
        calls.append(asyncio.create_task(model.predict([2] * 40)))
        await until(lambda: model.pipeline.queued_rows == 80)
        with pytest.raises(OverloadedError):
            await model.predict([3] * 40)
        calls.append(asyncio.create_task(model.predict([7])))
        await until(lambda: model.pipeline.queued_rows == 81)
        model.runner.go.set()
        await asyncio.gather(*calls)
        assert any(7 in batch for batch in model.runner.batches[2:5])


async def test_a_small_call_is_encoded_while_large_ones_still_are(tmp_path):
    code = "import time\ndef encode(row):\n    time.sleep(row[0] / 100)\n    return row"
    with fake_model(hooks=tiny.write_model(tmp_path, "", hooks=code)) as model:
        large = [asyncio.create_task(model.predict([1] * 2000)) for _ in range(40)]
        await until(lambda: model.pipeline.admission.unencoded_inputs)
        assert await model.predict([0]) == [0]
        assert model.runner.batches == [[0]]
        for call in large:
            call.cancel()
        await asyncio.gather(*large, return_exceptions=True)


async def test_a_hooks_own_timeout_is_not_the_calls_deadline(tmp_path):
    code = "def decode(row): raise TimeoutError('the database is slow')"
    with fake_model(hooks=tiny.write_model(tmp_path, "", hooks=code)) as model:
        with pytest.raises(TimeoutError, match="database") as failure:
            await model.predict([1])
        assert not isinstance(failure.value, DeadlineError)


async def test_work_that_finds_itself_large_leaves_the_threads_of_small_work():
    def encode(index):
        if index:
            open_upright_rgb(huge)
        return threading.current_thread().name.rpartition("_")[0]

    huge, workers = saved(Image.new("1", (4100, 4100))), EncodingThreads(has_hooks=False)
    await workers.map(encode, 2, False, threads := [])
    assert threads == ["encode", "encode-large"]
    assert workers.close(5)


async def test_cancelled_work_lets_go_of_its_input_while_the_threads_are_busy():
    with ThreadPoolExecutor(1) as pool:
        pool.submit((go := threading.Event()).wait, 30)
        row = np.ones(3)
        waiting, alive = asyncio.create_task(in_thread(pool, len, row)), weakref.ref(row)
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        del row, waiting
        gc.collect()
        assert not alive()
        go.set()
