import asyncio
import threading
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortserve.batching.batcher import Batcher, Item, RowError
from ortserve.batching.queue import Limits


class HeldModel:
    """Holds its first batch until `release`, so that a test can fill the queue behind it."""

    def __init__(self):
        self.batches, self.entered, self.release = [], threading.Event(), threading.Event()

    def __call__(self, payloads, alone):
        self.entered.set()
        assert self.release.wait(10)
        self.batches.append(payloads)
        if "bad" in payloads:
            raise ValueError("bad row")
        return [("done", payload) for payload in payloads]


def held_batcher(limits, streams=1):
    model = HeldModel()
    batcher = Batcher(lambda: model, limits, streams=streams)
    batcher.submit([Item("first", group="own")])
    batcher.wake()
    assert model.entered.wait(10)
    return model, batcher


shapes = st.tuples(st.integers(1, 40), st.sampled_from("ab"))


@given(
    requests=st.lists(st.lists(shapes, min_size=1, max_size=12), min_size=1, max_size=10),
    limits=st.builds(Limits, st.integers(1, 9), st.integers(1, 120)),
    streams=st.integers(1, 3),
)
def test_every_row_runs_once_within_the_limits_and_returns_in_order(requests, limits, streams):
    model, batcher = held_batcher(limits, streams)
    payloads = [[(number, index, *shape) for index, shape in enumerate(rows)] for number, rows in enumerate(requests)]
    jobs = [batcher.submit([Item(payload, *payload[2:]) for payload in request]) for request in payloads]
    model.release.set()
    batcher.close()

    for job, request in zip(jobs, payloads, strict=True):
        assert job.results == [("done", payload) for payload in request]
    batches = [batch for batch in model.batches if batch != ["first"]]
    assert sorted(row for batch in batches for row in batch) == [row for request in payloads for row in request]
    for batch in batches:
        lengths = [row[2] for row in batch]
        padded = len(batch) * max(lengths)
        assert len({row[3] for row in batch}) == 1
        assert len(batch) <= limits.max_rows
        assert len(batch) == 1 or padded <= limits.max_tokens
        assert sum(lengths) >= 0.85 * padded
    if streams == 1:  # nothing starves: a request gets a row into a batch at least once in each round of turns
        for number, request in enumerate(payloads):
            last = max(at for at, batch in enumerate(batches) if any(row[0] == number for row in batch))
            assert last < len(request) * len(requests)


def test_rows_of_similar_length_meet_across_requests():
    model, batcher = held_batcher(Limits(32, 1000))
    for length in (10, 400, 11, 390, 10):
        batcher.submit([Item(length, length)])
    model.release.set()
    batcher.close()
    assert model.batches[1:] == [[10, 10, 11], [400, 390]]


def test_a_bad_row_fails_only_its_own_job():
    model, batcher = held_batcher(Limits(32, 32))
    jobs = [batcher.submit([Item(row) for row in rows]) for rows in (["a", "b"], ["c", "bad"], ["d"])]
    model.release.set()
    batcher.close()
    assert [jobs[0].results, jobs[2].results] == [[("done", "a"), ("done", "b")], [("done", "d")]]
    with pytest.raises(RowError) as failure:
        asyncio.run(jobs[1].wait())
    assert (failure.value.index, str(failure.value.__cause__)) == (1, "bad row")


def test_an_abandoned_job_stops_counting_as_work_and_is_not_run():
    model, batcher = held_batcher(Limits(32, 32))
    job = batcher.submit([Item("x", 5), Item("y", 2)])
    assert batcher.work == 8
    batcher.abandon(job)
    batcher.submit([Item("z")])
    assert batcher.work == 2
    model.release.set()
    batcher.close()
    assert (model.batches, batcher.work) == ([["first"], ["z"]], 0)


@given(st.lists(st.booleans(), min_size=1, max_size=32))
def test_splitting_a_failed_batch_takes_fewer_than_two_runs_a_row(faulty):
    model, batcher = held_batcher(Limits(32, 32))
    jobs = [batcher.submit([Item("bad" if bad else "good")]) for bad in faulty]
    model.release.set()
    batcher.close()
    assert [bool(job.error) for job in jobs] == faulty
    assert len(model.batches) - 1 < 2 * len(faulty)


def test_rows_run_in_the_callers_thread_and_streams_take_the_rest():
    def run(payloads, alone):
        return [threading.current_thread()] * len(payloads)

    with closing(Batcher(lambda: run, Limits(2, 2), streams=1)) as batcher:
        job = batcher.submit([Item(number) for number in range(5)])
        batcher.run_here()
        asyncio.run(job.wait())
        assert job.results[-1] is not threading.current_thread()


def test_a_model_that_loses_results_is_an_error():
    with closing(Batcher(lambda: lambda payloads, alone: [], Limits(4, 4), streams=1)) as batcher:
        job = batcher.submit([Item("x")])
    assert "0 results for 1 rows" in str(job.error.__cause__)
