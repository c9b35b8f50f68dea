"""The pipeline of a chain: a user's function that calls other models, whose own pipelines do the work.

The function runs on an event loop of its own, so that a slow line in it holds up no other model.
"""

import asyncio
import math
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, OverloadedError, OwnCodeError, TooLargeError, quoted
from ortserve.executor.devices import DeviceWatch
from ortserve.executor.executor import Executor
from ortserve.executor.running_ratio import RunningRatio
from ortserve.pipeline.admission import PLANNED_SHARE
from ortserve.pipeline.call import Call, Member, Result, Step, VersionId
from ortserve.pipeline.codec import as_plain_json, prediction_bytes, read_parameters, split_inputs
from ortserve.pipeline.deadline import within
from ortserve.pipeline.leases import Leases
from ortserve.pipeline.memory import Reservation
from ortserve.pipeline.shares import Shares
from ortserve.pipeline.totals import SharedTotal
from ortserve.tasks.chain import Chain
from ortserve.tasks.common.values import Blob, Parameters

_INPUTS_AT_ONCE = 64  # of one call: enough to fill batches, and few enough photos to hold open

Value = TypeVar("Value")


class ChainAdmission:
    """Admission for a chain.

    It counts whole inputs, because the members' queues do not show the work that accepted calls have yet to send them.
    """

    def __init__(self, settings: Settings, usual_queue_s: float, total: SharedTotal) -> None:
        self.input_s = RunningRatio(0)  # seconds per input, for the members' work and the function's own
        self.inputs = 0  # accepted, and not yet answered
        self._timeout_s = settings.timeout_ms / 1000
        self._most_s = min(settings.max_queue_seconds or usual_queue_s, self._timeout_s * PLANNED_SHARE)
        self._total = total
        self.shares = Shares(len(total.parts))

    @property
    def queued_seconds(self) -> float:
        return self.inputs * self.input_s.value

    def publish(self) -> float:
        return self._total.set(self.queued_seconds)

    def require_room(self, is_large: bool, caller: str = "") -> None:
        ahead_s = self.publish()
        if (self.shares.wait_within(ahead_s, caller, 0) if caller else ahead_s) > self._most_s:
            raise OverloadedError(
                f"the queue is full (the chain has {ahead_s:.0f} s of work); try again later",
                math.ceil(min(ahead_s, self._timeout_s)),
            )


class ChainPipeline:
    """Takes the place of a `Pipeline` for a chain. Use it from one event loop."""

    def __init__(self, identity: VersionId, task: Chain, settings: Settings, total: SharedTotal | None = None) -> None:
        """`total` is given only in a worker process."""
        self.task = task
        self.executor = Executor({}, {}, DeviceWatch(), RunningRatio(0))
        self.leases = Leases()
        self.admission = ChainAdmission(settings, task.usual_queue_seconds, total or SharedTotal())
        self._identity = identity
        self._settings = settings
        self._loop = asyncio.new_event_loop()
        self._asked_if_alive: float | None = None
        self._cpu_s = 0.0  # the CPU time of the chain's thread when the latest input ended
        self._thread = threading.Thread(target=self._run_loop, name="chain", daemon=True)
        self._thread.start()

    @property
    def fault(self) -> str | None:
        if (asked := self._asked_if_alive) is None:
            self._asked_if_alive = time.monotonic()
            self._call_soon(setattr, self, "_asked_if_alive", None)
        elif time.monotonic() - asked > (stuck_s := self._settings.stuck_seconds):
            return f"a chain's function has not awaited anything for longer than stuck_seconds ({stuck_s:g})"
        return None

    @property
    def token_seconds(self) -> float:
        """For a chain, the seconds that one input takes."""
        return self.admission.input_s.value

    async def predict(self, call: Call, memory: Reservation) -> Result:
        """The caller must have leased the members, and called `require_room` for them and for this chain."""
        parameters = read_parameters(self.task, call)
        values = split_inputs(self.task, call.inputs, self._settings.max_inputs)
        admission = self.admission
        members = _Members(call.members or {})
        if not admission.input_s.value:
            admission.input_s.value = sum(each.token_seconds for each in (call.members or {}).values())
        timeout_ms = None if call.is_admitted else min(call.timeout_ms or math.inf, self._settings.timeout_ms)
        started = time.monotonic()
        admission.inputs += len(values)
        admission.shares.add(members, call.caller, len(values) * admission.input_s.value)
        try:
            with self.leases:
                answering = _on_loop(self._loop, self._answer_all(values, members, parameters, memory))
                predictions, own_s = await within(timeout_ms, answering)
            admission.input_s.add(members.work_s + own_s, len(values))
        finally:
            members.close()
            admission.inputs -= len(values)
            admission.shares.remove(members, call.caller)
            admission.publish()
        return Result(
            self._identity,
            self.task.signature,
            predictions,
            sorted(members.truncated),
            0,
            prediction_bytes(predictions),
            (0, 0, time.monotonic() - started),
            started,
            (),
            {},
            list(members.steps.values()),
        )

    def close(self, timeout_s: float | None = None) -> bool:
        self._call_soon(self._loop.stop)
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _call_soon(self, *call: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(*call)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # on exit, it cancels any leftover tasks
            runner.get_loop().run_forever()

    async def _answer_all(
        self, values: Sequence[Any], members: "_Members", parameters: Parameters, memory: Reservation
    ) -> tuple[list[Any], float]:
        """Runs on the chain's loop. Returns the predictions, and the thread's CPU time since the last call ended."""
        turns = asyncio.Semaphore(_INPUTS_AT_ONCE)

        async def answer(index: int) -> Any:
            try:
                async with turns:
                    prediction = await self.task.answer(values[index], members.seen_by(index), parameters)
            except (InvalidInputError, TooLargeError) as error:
                error.input_index = index
                raise
            memory.grow(prediction_bytes(prediction), regardless=True)
            return prediction

        tasks = [asyncio.create_task(answer(index)) for index in range(len(values))]
        try:
            predictions = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        before, self._cpu_s = self._cpu_s, time.thread_time()
        return predictions, self._cpu_s - before


class _Members:
    """One call's use of its members. Make it on the server's event loop."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        self.loop = asyncio.get_running_loop()
        self.steps: dict[str, Step] = {}
        self.truncated: set[int] = set()  # the chain's inputs for which a member truncated something
        self.work_s = 0.0
        self._members = members

    def seen_by(self, index: int) -> "_Models":
        return _Models({name: _Model(self, name, index) for name in self._members})

    def close(self) -> None:
        """Cuts off the members as their leases end, so that a task left behind by the function cannot use them."""
        self._members = {}

    async def predict(self, name: str, index: int, inputs: Any, parameters: Mapping[str, Any]) -> list[Any]:
        if not (member := self._members.get(name)):
            raise asyncio.CancelledError
        started = time.monotonic()
        try:
            result = await member.predict(inputs, parameters)
        except (InvalidInputError, TooLargeError) as error:
            raise type(error)(f"{name}: {error.args[0]}") from error
        step = self.steps.setdefault(name, Step(*result.answered_by))
        step.calls += 1
        step.inputs += len(result.predictions)
        step.seconds += time.monotonic() - started
        self.work_s += (result.tokens or len(result.predictions)) * member.token_seconds
        if result.truncated:
            self.truncated.add(index)
        return list(result.signature.as_answer_to(inputs, result.predictions))


class _Model:
    """A value of the `models` mapping that the chain's function receives."""

    def __init__(self, members: _Members, name: str, index: int) -> None:
        self._members = members
        self._name = name
        self._index = index

    async def predict(self, inputs: Any, **parameters: Any) -> list[Any]:
        """One prediction for each input, as /predict gives them."""
        if isinstance(inputs, tuple | Iterator):
            inputs = list(inputs)
        if isinstance(inputs, list) and not inputs:  # such as the crops of a photo in which nothing was found
            return []
        members = self._members
        predictions = await _on_loop(members.loop, members.predict(self._name, self._index, inputs, parameters))
        pairs = zip(predictions, as_plain_json(predictions), strict=True)
        return [each if isinstance(each, Blob) else plain for each, plain in pairs]


class _Models(dict[str, _Model]):
    def __missing__(self, name: str) -> NoReturn:
        raise OwnCodeError(f"the chain asks for a model that `uses` does not list; it lists {quoted(list(self), 200)}")


def _on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Value]) -> "asyncio.Future[Value]":
    """Runs `work` on another event loop. Cancelling the returned future cancels the work."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
