"""POST /v1/audio/transcriptions."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from ortserve.errors import InvalidInputError, UnsupportedBodyError, quoted
from ortserve.pipeline.call import Call, Result
from ortserve.tasks.common.base import Capability
from ortserve.web.errors import PLAIN_TEXT, Reply
from ortserve.web.json_body import unsupported, validated
from ortserve.web.multipart import is_form, read_form
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, Refer

_HINTS = ("language", "prompt", "temperature", "keywords[]", "chunking_strategy")  # a CTC model has no use for them


class TranscriptionRequest(BaseModel, extra="forbid"):
    file: bytes = Field(json_schema_extra={"format": "binary"})
    model: str | None = Field(None, description="Optional when one speech recognition model is served.")
    response_format: str = Field("json", description="json or text.")
    stream: Annotated[bool, unsupported(b"false", b"False")] = Field(False, description="Not supported.")
    version: str | None = Field(None, description="Pins one of the model's versions. This field is ortserve's own.")


class Transcriptions(Endpoint[str]):
    """The text of a recording, from a speech recognition model. Hints such as `language` and `prompt` are ignored."""

    paths = ("/v1/audio/transcriptions",)

    def read(self, request: HttpRequest) -> tuple[Call, str]:
        if not is_form(request):
            raise UnsupportedBodyError(
                "send a multipart form with the recording as `file`, as `curl -F file=@a.wav` does"
            )
        parts = [part for part in read_form(request, self.settings) if not part.name.startswith(_HINTS)]
        if sum(part.name == "file" for part in parts) > 1:
            raise InvalidInputError("file: send one recording in each request")
        if any(part.name.startswith("timestamp_granularities") for part in parts):
            raise InvalidInputError("timestamp_granularities: a transcript has no timestamps here; leave it out")
        asked = validated(TranscriptionRequest, {part.name: part.content for part in parts})
        if asked.response_format not in ("json", "text"):
            raise InvalidInputError(
                f"response_format: expected json or text, not {quoted(asked.response_format)}; there are no timestamps"
            )
        call = Call([asked.file], asked.model, request.version(asked.version), Capability.TRANSCRIBE, has_files=True)
        return call, asked.response_format

    def write(self, result: Result, asked: str, dumps: Dumps) -> Reply:
        text = result.predictions[0]["text"]
        return Reply(text.encode(), content_type=PLAIN_TEXT) if asked == "text" else Reply(dumps({"text": text}))

    def describe(self, path: str, refer: Refer) -> dict[str, Any]:
        content = {"multipart/form-data": {"schema": refer(TranscriptionRequest)}}
        return {"requestBody": {"required": True, "content": content}}
