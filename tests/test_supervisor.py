"""A model's states under any order of events. No test here sleeps, or starts a thread."""

from contextlib import ExitStack

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ortserve.errors import DeviceFailedError, NotReadyError
from ortserve.loading.load import Purpose
from ortserve.models.routes import Phase
from tests.support.simulation import simulation

GUARD = {"rollout": {"inputs": 2}}


@pytest.fixture
def server():
    with simulation() as running:
        yield running


def serve(server, source="2", **outcome):
    server.apply(source=source, **outcome.pop("config", {}))
    server.finish(**outcome)


def test_a_model_is_loading_then_ready_and_a_snapshot_never_changes(server):
    server.apply(source="2")
    before = server.registry.routes
    with pytest.raises(NotReadyError, match="still loading"):
        server.ask()
    server.finish()
    assert (before.models["m"].state, server.model.state, server.ask()) == ("loading", "ready", 2)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_of_two_edits_the_later_wins_whichever_ends_first(server, order):
    for source in ("2", "3"):
        server.apply(source=source)
        server.until_loads()
    loads = server.loads
    assert [each.is_cancelled for each in loads] == [True, False]
    for index in order:
        server.finish(loads[index])
    assert server.ask() == 3


def test_a_load_that_ends_after_an_unload_does_not_bring_the_model_back(server):
    server.apply(source="2")
    server.until_loads()
    server.do(server.registry.remove, "m")
    server.finish()
    assert server.model is None


def test_a_failed_device_is_tried_again_and_again_until_it_is_back(server):
    serve(server)
    server.fail_device(server.model.main)
    for wait_s in (1, 2, 4):
        server.finish(fails=True)
        assert (server.model.state, server.model.error, server.loads) == ("failed", "it is broken", [])
        server.wait(wait_s)
    with pytest.raises(DeviceFailedError):
        server.ask()
    server.finish()
    assert (server.ask(), server.model.error) == (2, None)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_edit_beats_a_reopening_whichever_ends_first(server, order):
    serve(server)
    server.fail_device(server.model.main)
    server.apply(source="3")
    server.until_loads()
    loads = server.loads
    for index in order:
        server.finish(loads[index])
    assert (server.ask(), server.model.error) == (3, None)


def test_an_edit_whose_own_device_fails_under_the_guard_does_not_take_over(server):
    serve(server, config=GUARD)
    serve(server, "2.001", config=GUARD)
    assert server.model.phase is Phase.COMPARING
    server.fail_device(list(server.loader.made)[-1])
    server.settle()
    assert (server.ask(), "device failed" in server.model.error) == (2, True)


def test_a_refused_edits_comparison_goes_with_the_next_edit_even_if_that_fails_to_load(server):
    serve(server, config=GUARD)
    serve(server, "3", config=GUARD)
    assert (server.ask(), server.ask()) == (2, 2)
    server.settle()
    assert list(server.model.comparisons) == ["id3"]
    serve(server, "4", config=GUARD, fails=True)
    assert (server.model.error, server.model.comparisons) == ("it is broken", {})


def start_retiming(server, **config):
    serve(server, is_provisional=True, config=config)
    server.wait(30)
    server.until_loads()
    assert [each.purpose for each in server.loads] == [Purpose.RETIME]


def test_timing_again_gives_way_to_callers_and_is_tried_later(server):
    start_retiming(server)
    first = server.model.main
    first.executor.idle_seconds = 0
    server.wait(1)
    server.wait(0)
    assert server.loads[0].is_cancelled
    server.finish()
    assert (server.model.main, server.loader.remembered) == (first, [])
    first.executor.idle_seconds = 1000
    server.wait(60)
    server.finish()
    assert server.loader.remembered == [server.model.main] != [first]


@pytest.mark.parametrize(("factor", "precision"), [(2.001, "int8"), (5, "fp32")])
def test_a_new_precision_has_to_pass_the_guard(server, factor, precision):
    start_retiming(server, **GUARD)
    server.finish(precision="int8", factor=factor)
    assert (server.model.phase, server.ask(), server.ask()) == (Phase.COMPARING, 2, 2)
    server.settle()
    server.wait(10_000)
    assert (server.model.main.execution.precision, server.model.phase) == (precision, Phase.SETTLED)
    assert (len(server.loader.remembered), server.pending) == (precision == "int8", [])


def test_a_new_precision_whose_device_fails_under_the_guard_leaves_no_comparison(server):
    start_retiming(server, **GUARD)
    server.finish(precision="int8")
    server.fail_device(list(server.loader.made)[-1])
    server.settle()
    assert (server.model.phase, server.model.rollout, server.model.comparisons) == (Phase.SETTLED, None, {})


configs = st.sampled_from(["2", "2.001", "3"]).flatmap(
    lambda source: st.sampled_from(
        [
            {"source": source},
            {"source": source} | GUARD,
            {"source": "2", "versions": {"a": {}, "b": {"source": source, "shadow": 1}}},
            {"source": "2", "versions": {"a": {}, "b": {"source": source, "traffic": 0.5}}} | GUARD,
            {"source": source, "versions": {"a": {}, "b": {"source": "2", "traffic": 1}}},
        ]
    )
)


class Events(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.server = self.stack.enter_context(simulation())
        self.wanted = None

    @rule(config=configs, loads_at_once=st.booleans())
    def edit(self, config, loads_at_once):
        self.wanted = config
        self.server.apply(**config)
        if loads_at_once:
            self.server.settle()

    @rule()
    def unload(self):
        self.wanted = None
        self.server.do(self.server.registry.remove, "m")

    @precondition(lambda self: self.server.pending)
    @rule(
        which=st.integers(0, 5),
        outcome=st.sampled_from([{}, {"fails": True}, {"is_provisional": True}, {"precision": "int8"}]),
    )
    def end_some_work(self, which, outcome):
        self.server.step(which % len(self.server.pending), **outcome)

    @precondition(lambda self: self.server.loader.made)
    @rule(which=st.integers(0, 3))
    def fail_a_device(self, which):
        made = list(self.server.loader.made)
        self.server.fail_device(made[-1 - which % len(made)])

    @rule(seconds=st.sampled_from([1, 1000]))
    def wait(self, seconds):
        self.server.wait(seconds)

    @precondition(lambda self: self.server.model and self.server.model.is_working)
    @rule()
    def ask(self):
        factors = {each.pipeline.factor for each in self.server.model.essential}
        assert self.server.ask() in factors

    @invariant()
    def what_is_routed_is_whole_and_open(self):
        model = self.server.model
        assert (model is None) == (self.wanted is None)
        if model:
            versions = model.versions
            assert model.traffic.keys() <= versions.keys()
            assert not any(each.pipeline.closed for each in versions.values())
            assert model.device_errors.keys() == {name for name, x in versions.items() if x.executor.devices.failure}
            assert (model.stage is None) == (model.phase is Phase.SETTLED)

    @invariant()
    def no_load_is_awaited_that_does_not_run(self):
        model = self.server.model
        assert not (model and model.phase is Phase.LOADING and not self.server.pending)

    @invariant()
    def an_edit_that_succeeded_is_what_serves(self):
        model = self.server.model
        if model and model.phase is Phase.SETTLED and not model.load_error:
            assert model.entry.config == type(model.entry.config).model_validate(self.wanted)
            assert {name: each.entry for name, each in model.versions.items()} == model.entry.versions()

    @invariant()
    def every_comparison_is_against_what_is_served(self):
        if (model := self.server.model) and model.phase is Phase.SETTLED and not model.rollout and not model.load_error:
            assert all(each.is_among(model.versions.values()) for each in model.comparisons.values())

    def teardown(self):
        self.stack.close()


TestAnyOrderOfEvents = Events.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=150, stateful_step_count=40)
