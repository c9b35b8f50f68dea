"""What a protocol declares. It only translates: its wire format to a `Call`, and a `Result` or an error back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, TypeVar
from urllib.parse import parse_qs

import orjson
from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.types import Scope

from ortserve.errors import InvalidInputError, quoted
from ortserve.loading.version import Version
from ortserve.models.routes import Routes
from ortserve.pipeline.call import Call, Result
from ortserve.pipeline.memory import Reservation
from ortserve.service import Service
from ortserve.tasks.common.base import Task
from ortserve.web.errors import ErrorFormat, Reply

QUICK_BODY_BYTES = 2**15  # up to here, handing a body to a thread costs more than parsing it on the event loop
_LARGEST_EXAMPLE_BYTES = 20_000

Asked = TypeVar("Asked")
Dumps = Callable[[Any], bytes]
Refer = Callable[[type[BaseModel]], dict[str, str]]
PinnedVersion = Annotated[
    str | int | None, Field(description="Pins one of the model's versions. This field is ortserve's own.")
]


@dataclass(slots=True)
class HttpRequest:
    scope: Scope
    headers: Mapping[bytes, bytes]  # by name, in lower case
    memory: Reservation  # grow it by the size of whatever is made from the body
    routing_key: bytes
    routes: Callable[[], Routes]  # with the models that its caller may use
    body: bytes = b""

    @property
    def path_parameters(self) -> Mapping[str, str]:
        parameters: Mapping[str, str] = self.scope["path_params"]
        return parameters

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def query(self) -> dict[str, list[Any]]:
        return parse_qs(self.scope["query_string"].decode("latin-1"), True) if self.scope["query_string"] else {}

    def version(self, in_body: Any = None) -> str | None:
        """The version that the path, the query or the body pins."""
        if in_body is None and not self.scope["query_string"]:
            return self.path_parameters.get("version")
        if type(in_body) not in (str, int, type(None)):
            raise InvalidInputError(f'version: expected a name such as "v2", not {quoted(in_body)}')
        written = (self.path_parameters.get("version"), *self.query().get("version", ()), in_body)
        names = sorted({str(each) for each in written if each not in (None, "")})
        if len(names) > 1:
            raise InvalidInputError(f"version: the request names both {quoted(names[0])} and {quoted(names[1])}")
        return names[0] if names else None


def small_example(served: Version) -> Any:
    example = served.example()
    return example if len(orjson.dumps(example)) <= _LARGEST_EXAMPLE_BYTES else None


def truncated_header(result: Result) -> list[tuple[bytes, bytes]]:
    """For a response format that has no field for the inputs that were cut."""
    return [(b"x-truncated", ",".join(map(str, result.truncated)).encode())] if result.truncated else []


class Endpoint(ABC, Generic[Asked]):
    """A route that makes predictions. Its docstring describes it in the OpenAPI document."""

    paths: Sequence[str]  # `{model}` in one names the model
    unlisted_paths: Sequence[str] = ()  # more, which the OpenAPI document leaves out
    methods: Sequence[str] = ("POST",)
    schema: type[BaseModel] | None = None  # of its body, if that is JSON
    is_listed_by_model = False  # the OpenAPI document repeats the route for each model, with that model's example
    takes_any_model = False  # so that a request which names none goes to a lone model

    def __init__(self, service: Service) -> None:
        self.settings = service.settings

    def is_quick(self, request: HttpRequest) -> bool:
        """Whether `read` may run on the event loop. If not, it runs in a thread."""
        return len(request.body) <= QUICK_BODY_BYTES

    @abstractmethod
    def read(self, request: HttpRequest) -> tuple[Call, Asked] | Reply:
        """Returns the call and what `write` needs to know of the request; or the reply, if no model has to run."""

    @abstractmethod
    def write(self, result: Result, asked: Asked, dumps: Dumps) -> Reply:
        """Runs in a thread if the result is large. `dumps` writes JSON, arrays included, within the memory limit."""

    def task_of(self, request: HttpRequest, model: str, version: str | None) -> Task[Any]:
        """The task of the version that will answer, for a wire format that depends on it."""
        return request.routes().find(model).choose(version, request.routing_key).task

    def example(self, served: Version, inputs: Any) -> Any:
        """A JSON body that this model answers, or None if it is not for this route. `inputs` is the model's example."""
        return None

    def describe(self, path: str, refer: Refer) -> dict[str, Any]:
        """More fields for its OpenAPI operation. `refer` adds a schema to the document."""
        return {}


@dataclass(frozen=True)
class Protocol:
    name: str
    errors: ErrorFormat
    endpoints: Sequence[Endpoint[Any]] = ()
    routes: APIRouter = field(default_factory=APIRouter)  # those that make no predictions
    open_paths: Sequence[str] = ()  # these need no key; one that ends in a slash stands for all below it
    probe_paths: Sequence[str] = ()  # these need no key either, and are answered even beyond max_connections
    urgent_paths: Sequence[str] = ()  # these are answered even beyond max_connections, but need a key
    prefixes: Sequence[str] = ()  # a path below one that no route has gets its 404 in this protocol's format
