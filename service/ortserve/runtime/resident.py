"""Keeps a decoder's largest inputs in a GPU's memory from one step to the next."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from ortserve.runtime.freeing import free_attributes_after
from ortserve.runtime.providers import provider_of
from ortserve.runtime.session import Session, Tensors


class ResidentRunner:
    """Copies an input to the device only if it is a different object from last time. Never edit one in place."""

    def __init__(self, session: Session) -> None:
        if gate := provider_of(session.target).gate:
            free_attributes_after(self, gate)
        self.target = session.target
        self.execution = session.execution
        self._session = session
        self._binding = session.new_binding()
        self._bound: Tensors = {}

    def for_stream(self) -> "ResidentRunner":
        return ResidentRunner(self._session)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        session = self._session
        with session.running():
            for name in session.input_names:
                if self._bound.get(name) is not inputs[name]:
                    self._binding.bind_cpu_input(name, inputs[name])
                    self._bound[name] = inputs[name]
            self._binding.synchronize_inputs()
            for name in session.fetched_names:  # anew, since their shapes change
                self._binding.bind_output(name, "cpu")
            arrays = session.run_binding(self._binding)
        return session.checked(arrays)
