"""Small texts that arrive together are encoded together, which must not show in any answer."""

import asyncio
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.bundle.folder import Bundle
from ortserve.errors import DeadlineError, InvalidInputError
from ortserve.runtime.session import Session
from ortserve.tasks import load_task
from tests.support import tiny
from tests.support.fakes import until
from tests.support.service import answer, service_for

pytestmark = pytest.mark.anyio

texts = st.lists(st.sampled_from([*tiny.WORDS, "", "Ünknown!", "  "]), max_size=120).map(" ".join)


def bundle_of(server, cache, name):
    return Bundle(cache / "bundles" / server.status(name)["version"])


@pytest.mark.parametrize("name", ["bert", "roberta", "embedder", "ranker"])
def test_texts_encoded_together_are_those_encoded_singly(server, cache, name):
    bundle = bundle_of(server, cache, name)
    task = load_task(bundle.manifest, bundle.folder)

    @settings(max_examples=40)
    @given(st.lists(texts, min_size=1, max_size=5))
    def check(values):
        for value, together in zip(values, task.encode_together(values, task.parameters()), strict=True):
            singly = task.encode(value, task.parameters())
            np.testing.assert_equal((together.rows, together.truncated), (singly.rows, singly.truncated))

    check()


@pytest.fixture
async def service(server, cache):
    async with service_for(bundle_of(server, cache, "bert").folder, cache) as service:
        yield service


async def predict(service, inputs, **fields):
    result = await answer(service, inputs, None, **fields)
    return [
        [(each["label"], round(each["score"], 4)) for each in labels] for labels in result.predictions
    ], result.truncated


async def test_each_call_of_a_burst_gets_its_own_answer_or_error(service):
    inputs = [*tiny.TEXTS, tiny.TEXTS, "good " * 100, ["bad", 7], {"text": "a dog", "text_pair": "a cat"}]
    calls = [(each, {"top_k": top_k} if top_k else {}) for top_k in (0, 1, 2) for each in inputs] * 10

    def outcomes(calls):
        return asyncio.gather(*(predict(service, each, parameters=own) for each, own in calls), return_exceptions=True)

    singly = [(await outcomes([call]))[0] for call in calls[:30]]
    assert (singly[7][1], type(singly[8]), singly[8].input_index) == ([0], InvalidInputError, 1)
    assert list(map(str, await outcomes(calls))) == list(map(str, singly * 10))
    good = [call for call in calls if call[0] != ["bad", 7]]
    assert await outcomes(good) == [each for each in singly if isinstance(each, tuple)] * 10


async def test_one_bad_input_does_not_send_the_rest_of_a_burst_down_a_slower_path(service, monkeypatch):
    task, singly = service.routes.find(None).main.task, []
    real_encode = task.encode
    monkeypatch.setattr(
        task, "encode", lambda value, parameters: singly.append(value) or real_encode(value, parameters)
    )
    calls = [predict(service, "a good film") for _ in range(100)]
    calls.insert(0, predict(service, [7]))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(outcomes[0]), outcomes[1:]) == (InvalidInputError, outcomes[1:2] * 100)
    assert set(singly) == {7}


async def test_texts_count_by_their_length_before_they_are_encoded(service):
    admission = service.routes.find(None).main.pipeline.admission
    seconds = []
    for words in (1, 60):
        call = asyncio.create_task(predict(service, ["good " * words] * 100))
        await asyncio.sleep(0)
        seconds.append(admission.queued_seconds)
        call.cancel()
        await asyncio.wait([call])
    assert seconds[1] > 5 * seconds[0] > 0


@pytest.mark.parametrize("passes_of_the_loop", [1, 2, 3, 50])
async def test_calls_that_are_given_up_at_any_moment_leave_no_work_behind(service, monkeypatch, passes_of_the_loop):
    go, real_run = threading.Event(), Session.run
    monkeypatch.setattr(Session, "run", lambda session, inputs: go.wait(30) and real_run(session, inputs))
    (served,) = service.routes.main_versions()
    calls = [asyncio.create_task(predict(service, "a good film")) for _ in range(40)]
    late = asyncio.create_task(predict(service, "a good film", timeout_ms=30))
    for _ in range(passes_of_the_loop):
        await asyncio.sleep(0)
    for call in calls:
        call.cancel()
    with pytest.raises(DeadlineError):
        await late
    await until(lambda: not served.pipeline.admission.queued_seconds)
    go.set()
    assert (service.memory.used_bytes, len((await predict(service, "bad"))[0])) == (0, 1)
