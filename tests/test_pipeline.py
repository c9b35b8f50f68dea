"""Admission, deadlines and cancellation, in process, with a fake runner and its clock."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortserve.errors import DeadlineError, InvalidInputError, OverloadedError, TooLargeError
from ortserve.pipeline.call import Call
from ortserve.pipeline.memory import MemoryBudget, Reservation, unlimited
from ortserve.pipeline.threads import in_thread
from ortserve.tasks.common.base import Encoded
from tests.support import tiny
from tests.support.fakes import fake_model, until

pytestmark = pytest.mark.anyio


async def test_calls_that_wait_together_share_a_batch_and_each_gets_its_own_answer():
    with fake_model() as model:
        await model.hold()
        calls = asyncio.gather(model.predict([1, 2]), model.predict([3]))
        await until(lambda: model.pipeline.executor.queued_rows == 3)
        model.runner.go.set()
        assert await calls == [[2, 4], [6]]
        assert sorted(model.runner.batches[1]) == [1, 2, 3]


async def test_admission_goes_by_what_rows_have_really_cost():
    with fake_model(row_s=2, max_queue_seconds=7) as model:
        await model.predict([1] * 4)
        calls = [await model.hold(), *(asyncio.create_task(model.predict([1])) for _ in range(3))]
        await until(lambda: model.pipeline.executor.queued_rows == 3)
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
        await until(lambda: model.pipeline.executor.queued_rows == 2)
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
        await until(lambda: model.pipeline.executor.queued_rows == 3)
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


async def test_large_calls_run_in_order_and_a_small_one_passes_them():
    with fake_model(row_s=2, max_queue_seconds=100, timeout_ms=1e6) as model:
        await model.predict([1] * 4)
        calls = [await model.hold(), *(asyncio.create_task(model.predict([each] * 40)) for each in (1, 2))]
        await until(lambda: model.queue.depth == 40)
        with pytest.raises(OverloadedError):
            await model.predict([3] * 40)
        calls.append(asyncio.create_task(model.predict([7])))
        await until(lambda: model.queue.depth == 41)
        model.runner.go.set()
        await asyncio.gather(*calls)
        batches = model.runner.batches[2:]
        assert any(7 in batch for batch in batches[:2])
        assert [row for batch in batches for row in batch].index(2) >= 40 - 8  # the second starts as the first ends


@pytest.mark.parametrize(("rows", "accepted"), [(16, 3), (1, 24)])
async def test_only_what_can_end_before_its_deadline_is_accepted(rows, accepted):
    with fake_model(row_s=1, max_queue_seconds=1000, timeout_ms=62_000 if rows > 1 else 32_000) as model:
        await model.predict([1] * 4)
        holding = await model.hold()
        calls = [asyncio.create_task(model.predict([1] * rows)) for _ in range(90)]
        await until(lambda: sum(call.done() for call in calls) >= 90 - accepted)
        model.runner.go.set()
        outcomes = await asyncio.gather(*calls, holding, return_exceptions=True)
        assert outcomes[:accepted] == [[2] * rows] * accepted
        assert {type(each) for each in outcomes[accepted:-1]} == {OverloadedError}


async def test_a_call_that_cannot_meet_its_own_shorter_limit_is_told_at_once():
    with fake_model(row_s=5) as model:
        await model.predict([1])
        await model.hold()
        with pytest.raises(DeadlineError, match=r"timeout_ms \(8000\): it would take 10 s"):
            await model.predict([1], timeout_ms=8000)


async def test_a_small_call_is_encoded_while_large_ones_still_are(tmp_path):
    code = "import time\ndef encode(row):\n    time.sleep(row[0] / 100)\n    return row"
    with fake_model(hooks=tiny.write_model(tmp_path, "", hooks=code)) as model:
        large = [asyncio.create_task(model.predict([1] * 2000)) for _ in range(40)]
        await until(lambda: model.pipeline.admission.queued_seconds)
        assert await model.predict([0]) == [0]
        assert model.runner.batches == [[0]]
        for call in large:
            call.cancel()
        await asyncio.gather(*large, return_exceptions=True)


async def test_what_encoding_costs_is_known_before_any_call_is_fully_encoded(tmp_path):
    code = "import time\ndef encode(row):\n    time.sleep(0.01)\n    return row"
    with fake_model(row_s=1e-6, hooks=tiny.write_model(tmp_path, "", hooks=code), max_queue_seconds=5) as model:
        slow = asyncio.create_task(model.predict([1] * 1000))
        await until(lambda: model.pipeline.admission.queued_seconds > 5, timeout_s=5)
        with pytest.raises(OverloadedError):
            await model.predict([1] * 1000)
        slow.cancel()
        await asyncio.wait([slow])
        assert model.pipeline.admission.queued_seconds == 0


async def test_inputs_that_wait_to_be_decoded_count_as_work(monkeypatch):
    with fake_model(row_s=1e-6, max_rows=1000, max_queue_seconds=0.1) as model:
        monkeypatch.setattr(model.pipeline.task, "decode", lambda *_: time.sleep(0.02))
        slow = asyncio.create_task(model.predict([1] * 2000))
        await until(lambda: len(model.runner.batches) == 2 and not model.queue.work)
        await until(lambda: model.pipeline.admission.queued_seconds > 0.1, timeout_s=5)
        with pytest.raises(OverloadedError):
            await model.predict([1] * 2000)
        slow.cancel()
        await asyncio.wait([slow])
        assert model.pipeline.admission.queued_seconds == 0


async def test_calls_that_will_take_turns_to_be_decoded_get_half_as_much_room():
    with fake_model(row_s=1e-6, max_rows=32, max_queue_seconds=1000, timeout_ms=130_000) as model:
        model.pipeline.admission._decode_s.value = 0.5
        holding = await model.hold()
        calls = [asyncio.create_task(model.predict([1] * 20)) for _ in range(20)]
        await asyncio.sleep(0)
        model.runner.go.set()
        outcomes = await asyncio.gather(*calls, holding, return_exceptions=True)
        assert outcomes.count([2] * 20) == 5


async def test_a_large_call_that_is_slow_to_encode_is_not_refused_by_an_idle_model(tmp_path):
    code = "import time\ndef encode(row):\n    time.sleep(row[0] / 100)\n    return row"
    with fake_model(row_s=1, hooks=tiny.write_model(tmp_path, "", hooks=code), timeout_ms=4000) as model:
        await model.predict([0])  # from which it expects the next to take far too long
        assert await model.predict([1] * 50) == [2] * 50


async def test_an_input_that_needs_no_rows_is_answered(monkeypatch):
    with fake_model(timeout_ms=2000) as model:
        monkeypatch.setattr(model.pipeline.task, "encode", lambda value, parameters: Encoded([]))
        monkeypatch.setattr(model.pipeline.task, "decode", lambda outputs, encoded, parameters: [len(outputs)])
        assert await model.predict([7]) == [0]


async def test_a_hooks_own_timeout_is_not_the_calls_deadline(tmp_path):
    code = "def decode(row): raise TimeoutError('the database is slow')"
    with fake_model(hooks=tiny.write_model(tmp_path, "", hooks=code)) as model:
        with pytest.raises(TimeoutError, match="database") as failure:
            await model.predict([1])
        assert not isinstance(failure.value, DeadlineError)


async def test_each_input_can_get_its_own_error_from_any_stage():
    with fake_model() as model:
        model.runner.fail = lambda rows: 13 in rows and InvalidInputError("unlucky")
        real_run = model.runner.run
        model.runner.run = lambda rows: {"y": np.where(rows["x"] == 5, np.nan, real_run(rows)["y"])}
        inputs = [[1], ["text"], [13], [2], [5], [13], [4]]
        result = await model.pipeline.predict(Call(inputs, keeps_going=True), unlimited())
        assert [each and each[0] for each in result.predictions] == [2, None, None, 4, None, None, 8]
        assert {index: error.input_index for index, error in result.errors.items()} == {1: 1, 2: 2, 4: 4, 5: 5}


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
