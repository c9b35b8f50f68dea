"""A user's function that calls other served models. It has no graph; see ortserve.pipeline.chain."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn, cast

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, SourceError, first_line
from ortserve.tasks.common.base import Cost, Parameters, Task
from ortserve.tasks.common.own_code import OwnCode
from ortserve.tasks.common.own_format import as_json, takes_parameters, with_own_parameters
from ortserve.tasks.common.signature import Signature, column


class Chain(Task[Any]):
    signature = Signature((column("input"),), (column("output"),), takes="json")
    least_cost = Cost.LIGHT
    takes_files = True

    def __init__(self, interface: Interface, limits: InputLimits, code: OwnCode) -> None:
        super().__init__(interface, code.folder, limits)
        file, name = interface.settings["file"], interface.settings["function"]
        module = code.run(file)
        self.own_code = code
        self.parameters = with_own_parameters(module, Parameters)
        self._name = name
        self._example = getattr(module, "EXAMPLE", None)
        self._function = cast(Any, getattr(module, name, None))
        try:
            self._takes_parameters = takes_parameters(self._function, module)
            inspect.signature(self._function).bind(None, None, **self._keywords(None))
            is_usable = inspect.iscoroutinefunction(self._function)
        except TypeError:
            is_usable = False
        if not is_usable:
            raise SourceError(f"{file} must define `async def {name}(value, models)`")

    async def answer(self, value: Any, models: Mapping[str, Any], parameters: Parameters) -> Any:
        try:
            try:
                result = await self._function(value, models, **self._keywords(parameters))
            except ExceptionGroup as group:  # of a TaskGroup
                raise _first_cause(group) from None
        except ValueError as error:
            raise InvalidInputError(f"the chain refused this input: {first_line(error, 200)}") from error
        except SystemExit as error:  # it would end the event loop
            raise RuntimeError(f"{self._name} raised SystemExit") from error
        return as_json(result, self._name)

    def encode(self, value: Any, parameters: Any) -> NoReturn:
        raise TypeError("a chain has no rows of its own")

    def decode(self, outputs: Any, encoded: Any, parameters: Any) -> NoReturn:
        raise TypeError("a chain has no rows of its own")

    def example(self) -> Any:
        return None if self._example is None else [self._example]

    def _keywords(self, parameters: Parameters | None) -> dict[str, Any]:
        return {"parameters": parameters} if self._takes_parameters else {}


def _first_cause(error: Exception) -> Exception:
    return _first_cause(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


TASK = Chain
