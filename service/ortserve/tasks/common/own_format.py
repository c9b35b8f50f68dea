"""The parameters and the results of a user's hooks or chain."""

import base64
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any, get_args, get_origin

import numpy as np
import orjson
from pydantic import BaseModel, ValidationError, model_validator

from ortserve.config.fields import explain
from ortserve.errors import InvalidInputError, OwnCodeError, SourceError
from ortserve.tasks.common.values import Blob, Parameters

_RESERVED = ("model", "version", "timeout_ms")  # a URL has them beside the parameters
_LISTS = (list, tuple, set, frozenset)


def with_own_parameters(module: ModuleType, of_task: type[Parameters]) -> type[Parameters]:
    """Merges the module's `Parameters` with the task's. A shared name gets the module's default and both limits."""
    own = getattr(module, "Parameters", None)
    if not (isinstance(own, type) and issubclass(own, BaseModel)):
        return of_task
    for name, field in own.model_fields.items():
        if name in _RESERVED:
            raise SourceError(f"Parameters.{name} has a name that every request has already; rename it")
        if field.is_required():
            raise SourceError(f"Parameters.{name} needs a default, for the requests that leave it out")
    shared = own.model_fields.keys() & of_task.model_fields.keys()
    lists = {name for name, field in own.model_fields.items() if _is_list(field.annotation)}

    def as_lists(given: dict[str, Any]) -> dict[str, Any]:
        return {name: [x] if name in lists and isinstance(x, str) else x for name, x in given.items()}

    def within_limits(parameters: Any) -> Any:
        of_task.model_validate({name: getattr(parameters, name) for name in shared})
        return parameters

    members = {
        "__module__": __name__,
        # Not strict, or JSON could give no tuple, date or enum.
        "model_config": own.model_config | {"extra": "forbid", "frozen": True, "strict": False},
        "repeatable": (*of_task.repeatable, *lists),
        "_as_lists": model_validator(mode="before")(staticmethod(as_lists)),
        "_within_limits": model_validator(mode="after")(within_limits),
    }
    both: type[Parameters] = type("Parameters", (own, of_task), members)
    try:
        both()
    except ValidationError as error:
        raise SourceError(f"Parameters: its defaults are not valid: {explain(error)}") from error
    return both


def _is_list(annotation: Any) -> bool:
    """Whether a field holds a list or a similar collection, also in a union such as `list[str] | None`."""
    return any((get_origin(each) or each) in _LISTS for each in (annotation, *get_args(annotation)))


def takes_parameters(function: Callable[..., Any], module: ModuleType) -> bool:
    """Whether `function` takes the request's parameters.

    If the module has no class `Parameters`, a positional argument named `parameters` is an ordinary one.
    """
    argument = inspect.signature(function).parameters.get("parameters")
    own = getattr(module, "Parameters", BaseModel)
    if (
        argument
        and argument.kind is argument.KEYWORD_ONLY
        and not (isinstance(own, type) and issubclass(own, BaseModel))
    ):
        raise SourceError("Parameters must be a subclass of pydantic.BaseModel")
    return bool(argument and (argument.kind is argument.KEYWORD_ONLY or hasattr(module, "Parameters")))


def as_json(value: Any, function: str) -> Any:
    """Converts what a user's `function` returned to JSON values.

    Raises for any that JSON cannot hold, such as NaN, which would be written as null.
    """

    def converted(value: Any) -> Any:
        if isinstance(value, dict):
            return {key if isinstance(key, str) else str(converted(key)): converted(x) for key, x in value.items()}
        if is_dataclass(value):
            return {field.name: converted(getattr(value, field.name)) for field in fields(value)}
        if isinstance(value, BaseModel):
            return converted(value.model_dump())
        if isinstance(value, list | tuple):
            return list(map(converted, value))
        if isinstance(value, bytes | bytearray | memoryview):
            return Blob(base64.b64encode(value).decode())
        if hasattr(value, "tolist"):
            return converted(value.tolist())
        if isinstance(value, float) and not np.isfinite(value):
            raise InvalidInputError(f"the model's {function} gives NaN or infinity for this input")
        if inspect.iscoroutine(value):
            value.close()
            raise OwnCodeError(f"{function} returned a coroutine; put `await` before the call")
        try:
            orjson.dumps(value)
        except TypeError as error:
            raise OwnCodeError(
                f"{function} returned a {type(value).__name__}, which JSON cannot hold; return bytes for a file, or "
                "else lists, dicts, strings and numbers"
            ) from error
        return value

    return converted(value)
