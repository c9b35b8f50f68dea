"""TorchServe's inference API, with the responses of its built-in handlers. A request is one input."""

import codecs
import re
from typing import Any
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from ortserve.errors import InvalidInputError, MalformedBodyError
from ortserve.pipeline.call import Call, Result
from ortserve.service import Service
from ortserve.statuses import BAD_VALUE_IS_400
from ortserve.tasks import all_parameters
from ortserve.tasks.common.base import Capability, Task
from ortserve.web.errors import PLAIN_TEXT, ErrorFormat, Reply
from ortserve.web.file_replies import file_reply
from ortserve.web.json_body import parse_json
from ortserve.web.multipart import is_form, read_form
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, Protocol, truncated_header

_INPUT_FIELDS = ("data", "body")  # of a form, in the order in which TorchServe's handlers look for them
_FORM = re.compile(rb"(data|body)=|[A-Za-z_][\w.-]{0,40}=[^\s=]\S*\Z")  # not plain text, nor base64 ending in =
_MOST_FORM_FIELDS = 32
_EXCEPTIONS = {
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    500: "InternalServerException",
    **dict.fromkeys((429, 503, 504), "ServiceUnavailableException"),
}


class Predictions(Endpoint[Task[Any]]):
    """One file, text or JSON value: as the body, or as the field `data` of a form. PUT works too."""

    paths = ("/predictions/{model}",)
    unlisted_paths = ("/predictions/{model}/{version}",)
    methods = ("POST", "PUT")

    def read(self, request: HttpRequest) -> tuple[Call, Task[Any]]:
        model = request.path_parameters["model"]
        task = self.task_of(request, model, version := _version(request, model))
        fields = self._fields(request)
        name = next((each for each in _INPUT_FIELDS if each in fields), None)
        if name or len(fields) == 1:
            value = self._value(fields[name] if name else fields.popitem()[1], task, request)
        else:  # such as a question and its context
            value = {key: _text_or_file(content) for key, content in fields.items()}
        known = all_parameters().keys() | task.parameters.model_fields.keys()
        query = {key: values for key, values in request.query().items() if key in known}
        if Capability.CLASSIFY_TEXT in task.capabilities and "candidate_labels" not in query:
            query.setdefault("top_k", [str(len(task.interface.settings["labels"]))])
        return Call([value], model, version, text_parameters=query), task

    def write(self, result: Result, asked: Task[Any], dumps: Dumps) -> Reply:
        (prediction,) = result.predictions
        if reply := file_reply(result.predictions):
            return reply
        if isinstance(prediction, str):
            return Reply(prediction.encode(), content_type=PLAIN_TEXT)
        if Capability.DETECT in asked.capabilities:
            found = sorted(prediction, key=lambda each: -each["score"])
            prediction = [{x["label"]: list(map(float, x["box"].values())), "score": x["score"]} for x in found]
        elif result.signature.gives in ("objects", "vector or objects") and isinstance(prediction, list):
            prediction = _scores_by_label(prediction, asked)
        return Reply(dumps(prediction), headers=truncated_header(result))

    def _fields(self, request: HttpRequest) -> dict[str, bytes]:
        if is_form(request):
            pairs = [(part.name, part.content) for part in read_form(request, self.settings)]
        # `curl -d` gives any body this type, so the content must look like a form too.
        elif "urlencoded" in request.header(b"content-type").lower() and _FORM.match(request.body):
            request.memory.grow(2 * len(request.body))
            fields = [field.partition(b"=") for field in request.body.split(b"&", _MOST_FORM_FIELDS)]
            pairs = [(name.decode("latin-1"), unquote_to_bytes(x.replace(b"+", b" "))) for name, _, x in fields]
        else:
            pairs = [("body", request.body)]
        if len(dict(pairs)) < len(pairs):
            raise InvalidInputError("the form repeats a field; send one input in each request, or use /predict")
        return dict(pairs)

    def _value(self, content: bytes, task: Task[Any], request: HttpRequest) -> Any:
        if not content:
            raise MalformedBodyError("the body is empty; send a file, a text or JSON")
        value = _text_or_file(content)
        if isinstance(value, bytes):
            if not task.takes_files:
                raise InvalidInputError("the body is not UTF-8 text, and this model takes no files")
            return value
        text = content.removeprefix(codecs.BOM_UTF8).strip()
        is_declared = "json" in request.header(b"content-type").lower()
        # A text may start with a bracket, as in "[MASK] is red", but hardly with the start of an object.
        starts = (b"{", b"[") if task.signature.takes == "json" else (b'{"', b'{ "', b"{\n", b"{\r")
        if is_declared or task.signature.takes == "numbers" or text.startswith(starts):
            return parse_json(text, self.settings, request.memory)
        return value


def _version(request: HttpRequest, model: str) -> str | None:
    """TorchServe's versions look like `2.0`, and a model that states none is `1.0`."""
    version = request.version()
    named = request.routes().find(model).entry.config.versions
    if version is None or version in named:
        return version
    whole = version.removesuffix(".0")
    return whole if whole in named else None if whole == "1" and not named else version


def _text_or_file(content: bytes) -> str | bytes:
    """UTF-8 text without its trailing line ends, or else the bytes unchanged."""
    try:
        return content if b"\0" in content else content.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        return content


def _scores_by_label(ranking: list[dict[str, Any]], task: Task[Any]) -> dict[str, float]:
    """Best first, except that a text classifier's scores are in the order of its labels."""
    scores: dict[str, float] = {}
    for each in ranking:
        scores.setdefault(each["label"], each["score"])  # ImageNet has two labels twice
    own_order = task.interface.settings["labels"] if Capability.CLASSIFY_TEXT in task.capabilities else ()
    return {label: scores[label] for label in own_order if label in scores} | scores


def _error_body(status: int, code: str, message: str) -> dict[str, Any]:
    return {"code": status, "type": _EXCEPTIONS.get(status, "BadRequestException"), "message": message}


def protocol(service: Service) -> Protocol:
    router = APIRouter(tags=["TorchServe"])

    @router.get("/ping")
    async def ping() -> JSONResponse:
        """200 when /health/ready is, and otherwise 500."""
        is_ready = not service.routes().why_not_ready
        return JSONResponse({"status": "Healthy" if is_ready else "Unhealthy"}, 200 if is_ready else 500)

    errors = ErrorFormat(_error_body, BAD_VALUE_IS_400)
    return Protocol(
        "TorchServe", errors, [Predictions(service)], router, probe_paths=("/ping",), prefixes=("/predictions",)
    )
