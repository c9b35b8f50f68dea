"""Shadows, their comparison, and the guard on a reload."""

import asyncio
import json
import shutil
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from ortserve.bundle.manifest import MAIN_GRAPH, Interface
from ortserve.models import shadow
from ortserve.models.spare_capacity import SpareCapacity
from ortserve.pipeline.call import Call
from ortserve.runtime.session import Session
from ortserve.tasks import load_task, task_class
from ortserve.tasks.common.agreement import score_similarity, similarity
from tests.support import tiny
from tests.support.devices import failure
from tests.support.fakes import SPEC, until
from tests.support.faulty_device import DEAD
from tests.support.in_process import fill_cache
from tests.support.server import serving, wait_until
from tests.support.service import answer, factor, fail_for_good, guarded, reload, service_for, settled, start_reload

pytestmark = pytest.mark.anyio

SHADOWED = "source: old.onnx\nversions: {v1: {}, v2: {source: new.onnx, shadow: %s}}"
GUARDED = "source: old.onnx\nrollout: {agreement: 0.9, inputs: 10}"
POSITIVE, NEGATIVE = [1, 2, 3], [-1, -2, -3]


def save_absolute(path):
    """Agrees with a scaler by 2 on positive rows only."""
    tiny.save_onnx(path, "g (float[N, 3] x) => (float[N, 3] y) { a = Abs(x)  y = Add(a, a) }")


@pytest.fixture
def folder(tmp_path):
    tiny.save_scaler(tmp_path / "m/old.onnx", 2)
    save_absolute(tmp_path / "m/new.onnx")
    return tiny.write_model(tmp_path / "m", SHADOWED % 1)


async def report(service, compared, version="v2"):
    comparison = service.model.comparisons[version]
    await until(lambda: comparison.compared >= compared)
    return comparison.report()


async def test_a_shadows_answers_are_compared_and_never_returned(folder, cache):
    async with service_for(folder, cache) as service:
        result = await answer(service, [POSITIVE, POSITIVE, POSITIVE, NEGATIVE])
        assert (result.answered_by.version, result.predictions[3].tolist()) == ("v1", [-2, -4, -6])
        await answer(service, [NEGATIVE], version="v2")  # not compared with itself
        found = await report(service, 4)
        assert (found.compared, found.agreement, found.errors, found.against) == (4, 0.75, 0, ["v1"])

        assert await reload(service, tiny.write_model(folder, SHADOWED % 0.25))
        for _ in range(200):
            await factor(service)
        assert 4 + 25 < (await report(service, 4 + 26)).compared < 4 + 80
        tiny.save_scaler(folder / "new.onnx", 2.001)
        assert await reload(service, folder)
        assert (await report(service, 0)).compared == 0


async def test_a_shadow_that_fails_or_hangs_costs_no_request(folder, cache, monkeypatch):
    def run(session, inputs):
        if session in shadows_sessions:
            assert go.wait(30)
            raise RuntimeError(f"cannot take {inputs}")
        return real_run(session, inputs)

    go, real_run, shadows_sessions = threading.Event(), Session.run, set()
    tiny.write_model(folder, (SHADOWED % 1).replace("shadow:", "batching: {max_wait_ms: 1}, shadow:"))  # on a stream
    monkeypatch.setattr(shadow, "MOST_WAITING_BYTES", 20_000)
    async with service_for(folder, cache, max_queue_bytes=20_000) as service:
        shadows_sessions.add(service.model.versions["v2"].executor.main_queue._engine.runner)
        monkeypatch.setattr(Session, "run", run)
        assert {await factor(service) for _ in range(200)} == {2}
        assert (service.routes.why_not_ready, service.memory.used_bytes) == (None, 0)
        skipped = (await report(service, 0)).skipped
        assert skipped > 100
        go.set()
        found = await report(service, 200 - skipped)
        assert (found.errors, found.agreement, found.last_error) == (200 - skipped, 0, "RuntimeError")


async def test_a_shadow_does_not_run_while_real_rows_wait(folder, cache):
    config = (SHADOWED % 1).replace("v1: {}", "v1: {batching: {max_size: 2, max_wait_ms: 60000}}")
    async with service_for(tiny.write_model(folder, config), cache) as service:
        with service.core.request({}) as request:
            await request.predict(Call([POSITIVE, POSITIVE], "m"))
            request.status = 200
            waiting = asyncio.create_task(factor(service))
            await until(lambda: service.model.main.pipeline.executor.queued_rows)
        await asyncio.sleep(0.3)
        assert service.model.comparisons["v2"].compared == 0
        await asyncio.gather(waiting, factor(service))
        assert (await report(service, 4)).agreement == 1


async def test_a_shadow_never_runs_beside_the_stream_of_its_version(folder, cache, monkeypatch):
    def run(session, inputs):
        threads.add(threading.current_thread())
        return real_run(session, inputs)

    real_run, threads = Session.run, set()
    tiny.write_model(folder, "batching: {max_wait_ms: 1}\n" + SHADOWED % 1)  # so that no batch runs on the event loop
    async with service_for(folder, cache) as service:
        monkeypatch.setattr(Session, "run", run)
        await factor(service)
        await report(service, 1)
        assert [thread.name for thread in threads] == ["stream"] * 2
        assert b'ortserve_batch_size_count{model="m",version="v2"} 1' in service.metrics


@pytest.mark.slow
async def test_a_shadows_dead_device_is_noticed_and_reopened(folder, cache, monkeypatch):
    def run(session, inputs):
        if session is dead:
            raise failure(DEAD)
        return real_run(session, inputs)

    async with service_for(folder, cache) as service:
        first = service.model.versions["v2"]
        real_run, dead = Session.run, first.executor.main_queue._engine.runner
        monkeypatch.setattr(Session, "run", run)
        assert await factor(service) == 2
        await until(lambda: service.model.versions["v2"] is not first)
        assert b'ortserve_device_failures_total{model="m"} 1' in service.metrics
        assert (service.routes.why_not_ready, await factor(service)) == (None, 2)
        assert (await report(service, 1)).agreement == 1


@pytest.mark.parametrize(
    "edited", ["v1: {batching: {max_size: 3}}, v2: {source: new.onnx}", "v1: {}, v2: {source: new.onnx, tf32: true}"]
)
async def test_a_comparison_goes_when_either_side_is_replaced(folder, cache, edited):
    async with service_for(folder, cache) as service:
        await factor(service)
        await report(service, 1)
        assert await reload(service, tiny.write_model(folder, SHADOWED % 0))
        assert (await service.http.get("/models/m/comparison")).json()["v2"]["agreement"] == 1
        assert await reload(service, tiny.write_model(folder, f"source: old.onnx\nversions: {{{edited}}}"))
        assert (await service.http.get("/models/m/comparison")).json() == {}
        assert b"ortserve_shadow_agreement{" not in service.metrics


def test_a_server_that_is_never_idle_gives_shadows_a_small_share_of_the_time():
    now, pipeline = [0.0], SimpleNamespace(queued_rows=0, idle_seconds=0)
    spare = SpareCapacity(lambda: [pipeline], lambda: now[0])

    def share_of_time():
        used = 0
        for _ in range(1000):
            now[0] += 1
            if spare.is_available():
                spare.note_use(1)
                used += 1
        return used / 1000

    assert 0.005 < share_of_time() < 0.015
    pipeline.queued_rows = 1
    assert share_of_time() == 0
    pipeline.queued_rows, pipeline.idle_seconds = 0, 1
    assert share_of_time() == 1


def ranking(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


def box(label, score, left):
    return {"label": label, "score": score, "box": {"xmin": left, "ymin": 0, "xmax": left + 100, "ymax": 100}}


def sparse(*values):
    return [{"index": index, "value": np.float32(value)} for index, value in enumerate(values) if value]


@pytest.mark.parametrize(
    ("task", "served", "same", "others"),
    [
        ("image-classification", ranking(a=0.9, b=0.1), ranking(a=0.5, c=0.4), [ranking(b=0.9, a=0.1)]),
        ("image-classification", ranking(a=0.9, b=0.8), ranking(a=0.8, b=0.6), [ranking(a=0.9, c=0.8)]),
        ("fill-mask", [ranking(a=1), ranking(b=1)], [ranking(a=0.6), ranking(b=0.7)], [[ranking(a=1), ranking(c=1)]]),
        ("embedding", np.array([3.0, 4]), np.array([3.1, 4]), [np.array([4.0, 3]), np.array([0.6, 0.8]), np.ones(3)]),
        ("sparse-embedding", sparse(1, 2, 0), sparse(1, 2, 0.01), [sparse(1, 0, 2), []]),
        ("speech-recognition", {"text": "a dog"}, {"text": "a dog"}, [{"text": "a fog"}]),
        (
            "question-answering",
            {"answer": "a", "score": 1.0},
            {"answer": "a", "score": 0.2},
            [{"answer": "b", "score": 1.0}],
        ),
        ("token-classification", ranking(a=1.0, b=1.0), ranking(a=0.5, b=0.6), [ranking(a=1.0, c=1.0), ranking(a=1.0)]),
        (
            "object-detection",
            [box("a", 0.9, 0), box("b", 0.51, 300)],
            [box("a", 0.7, 3)],
            [[box("a", 0.9, 50)], [box("b", 0.9, 0)], []],
        ),
    ],
)
def test_each_task_judges_in_its_own_terms(task, served, same, others):
    judge = object.__new__(task_class(task))  # these need no files to compare
    assert judge.similarity(same, served) >= 0.99
    assert [judge.similarity(other, served) < 0.99 for other in others] == [True] * len(others)


@pytest.mark.parametrize(
    ("served", "other"),
    [
        ({"unit": "probability", "score": 0.6}, {"unit": "probability", "score": 0.9}),
        ({"amount": 2500.0, "risk": 0.6}, {"amount": 2500.0, "risk": 0.9}),
    ],
)
def test_no_field_of_a_hooks_answer_hides_another(served, other):
    assert (similarity(served, served), similarity(other, served)) == (1, -1)


def test_a_rerankers_low_scores_must_agree_too():
    assert [score_similarity(0.001, other, True) for other in (0.0012, 0.04, 0.0)] == [1, -1, -1]


async def test_a_hook_that_changes_its_argument_does_not_spoil_the_comparison(folder, cache):
    tiny.write_model(folder, SHADOWED % 1, hooks="def encode(value):\n    return value.pop('row')")
    async with service_for(folder, cache) as service:
        await answer(service, [{"row": POSITIVE}])
        assert (await report(service, 1)).agreement == 1


def test_tensors_must_keep_their_size_and_their_largest_value(tmp_path):
    judge = load_task(Interface(task="tensor", graphs={MAIN_GRAPH: SPEC}), tmp_path)
    for served, same, other in (
        ([1.0, 5.0, 5.01], [1.1, 5.0, 5.02], [1.0, 5.01, 5.0]),
        ([1.0, 2.0], [1.0, 2.1], [1.5, 3.0]),
        ([0.001], [0.00102], [0.002]),
        ([10_000, 2], [10_000, 2], [10_001, 2]),
    ):
        assert judge.similarity({"y": np.array(same)}, {"y": np.array(served)}) >= 0.99
        assert judge.similarity({"y": np.array(other)}, {"y": np.array(served)}) < 0.99


async def test_an_edit_takes_over_only_once_enough_live_inputs_agree(folder, cache):
    async with service_for(tiny.write_model(folder, GUARDED), cache) as service:
        tiny.write_model(folder, GUARDED.replace("old", "new"))
        error = await guarded(service, folder, [NEGATIVE] * 2, [POSITIVE] * 8)
        assert "is 80.0% on 10 live inputs, and rollout.agreement is 90.0%" in error
        assert (service.model.state, service.model.main.entry.config.source) == ("ready", "old.onnx")
        assert b'ortserve_rollout_stopped{model="m",reason="disagreement"} 1' in service.metrics

        tiny.write_model(folder, GUARDED.replace("old", "new").replace("0.9", "0.85"))
        assert await guarded(service, folder, [NEGATIVE], [POSITIVE] * 9) is None
        assert (service.model.rollout().state, service.model.main.entry.config.source) == ("passed", "new.onnx")
        assert b'reason="disagreement"' not in service.metrics
        assert (service.model.shadows, service.model.comparisons) == ((), {})


@pytest.mark.slow
async def test_the_guard_gives_way_to_the_next_edit_and_judges_only_what_is_new(folder, cache):
    async with service_for(tiny.write_model(folder, GUARDED), cache) as service:
        start_reload(service, tiny.write_model(folder, GUARDED.replace("old", "new")))
        await until(lambda: "0 of 10 live inputs" in (service.model.stage or ""))
        canary = GUARDED + "\nversions: {v1: {}, v2: {source: new.onnx, traffic: %s}}"
        assert await guarded(service, tiny.write_model(folder, GUARDED + "\nversions: {v1: {}}")) is None
        assert (service.model.rollout, service.model.shadows) == (None, ())
        assert "agreement of version v2" in await guarded(
            service, tiny.write_model(folder, canary % 0.1), [NEGATIVE] * 10
        )
        for share in (0, 1):  # moving traffic to a version that is served is the operator's own decision
            assert await guarded(service, tiny.write_model(folder, canary % share)) is None
        assert service.model.main.id.version == "v2"


@pytest.mark.slow
async def test_a_refused_edit_is_freed_and_hides_no_shadow_and_a_repair_is_not_held_up(folder, cache, monkeypatch):
    config = GUARDED + "\nversions: {v1: {}, v2: {source: %s.onnx, traffic: 0.5, shadow: 1}}"
    async with service_for(tiny.write_model(folder, config % "old"), cache) as service:
        start_reload(service, tiny.write_model(folder, config % "new"))
        await until(lambda: service.model.rollout)
        edit = weakref.ref(service.model.shadows[-1]._version)
        for version in ("v1", "v2"):
            await answer(service, [NEGATIVE] * 10, version=version)
        await settled(service)
        assert [(await report(service, 10, name)).agreement for name in ("v2", "v2-edited")] == [1, 0]
        await until(lambda: edit() is None)
        assert await reload(service, tiny.write_model(folder, config % "old"))
        assert b'agreement{model="m",version="v2-edited"}' not in service.metrics

        fail_for_good(service, service.model.versions["v2"], monkeypatch)
        assert await guarded(service, tiny.write_model(folder, config % "old" + "\nbackend: CPU")) is None
        assert service.model.state == "ready"


@pytest.mark.slow
async def test_a_new_vector_size_is_reported_as_such(tmp_path, cache):
    for size in (16, 8):
        tiny.save_text_model(tmp_path / f"m/{size}", transformers.BertModel, hidden_size=size, num_hidden_layers=1)
    config = "source: ./%d\ntask: embedding\nrollout: {inputs: 2}"
    async with service_for(folder := tiny.write_model(tmp_path / "m", config % 16), cache) as service:
        error = await guarded(service, tiny.write_model(folder, config % 8), ["good", "bad"])
        assert "the vector size changed from 16 to 8" in error
        assert b'reason="vector_size_changed"} 1' in service.metrics


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_on_a_server_shuffled_labels_are_stopped_and_no_input_is_kept(tmp_path, cache, workers):
    folder, labels = tmp_path / "m", {0: "bad", 1: "fair", 2: "good"}
    tiny.save_text_model(
        folder / "v1", transformers.BertForSequenceClassification, id2label=labels, num_hidden_layers=1
    )
    config = json.loads((shutil.copytree(folder / "v1", folder / "shuffled") / "config.json").read_text())
    config["id2label"], config["label2id"] = {0: "good", 1: "bad", 2: "fair"}, None
    (folder / "shuffled/config.json").write_text(json.dumps(config))
    fill_cache(folder / "shuffled", cache=cache, provider="cpu")
    text = "source: %s\nrollout: {inputs: 6}\nversions: {main: {}, twin: {source: ./v1, shadow: 1}}"
    flags, env = ("--provider", "cpu", "--watch", "--workers", workers), {"ORTSERVE_WATCH_SECONDS": "0.1"}
    with serving(tiny.write_model(folder, text % "./v1"), *flags, prepared=True, cache=cache, env=env) as server:
        secret = "the zebra film"
        expected = server.predict("m", secret, top_k=1)[0][0]["label"]
        wait_until(lambda: server.metric("ortserve_shadow_inputs_total", version="twin", outcome="agreed"))
        twin = server.http.get("/models/m/comparison").json()["twin"]
        assert (twin["compared"], twin["agreement"], twin["errors"], twin["changes"]) == (1, 1, 0, [])
        assert server.metric("ortserve_requests_total", model="m") == 1

        def is_stopped():
            assert server.predict("m", secret, top_k=1)[0][0]["label"] == expected
            return (server.status("m")["rollout"] or {}).get("state") == "stopped" and server.status("m")["error"]

        tiny.write_model(folder, text % "./shuffled")
        error = wait_until(is_stopped)
        assert "is 0.0% on" in error
        assert "the labels changed: they are the same names in another order" in error
        assert server.metric("ortserve_rollout_stopped", model="m", reason="labels_changed") == 1
        assert server.http.get("/models/m/comparison").json()["twin"]["latency_ms"]["p50"] > 0
        shown = [server.http.get(path).text for path in ("/models", "/models/m/comparison", "/metrics")]
        assert "zebra" not in "".join([*shown, server.log])
