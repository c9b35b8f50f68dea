"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import zlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from ortserve.errors import InvalidInputError, UnsupportedBodyError
from ortserve.pipeline.call import Call, Result
from ortserve.protocols.openai.subtitles import as_srt, as_vtt
from ortserve.tasks.common.base import Capability
from ortserve.tasks.speech.transcript import MOST_PROMPT_CHARS, Recording, Timed
from ortserve.web.errors import PLAIN_TEXT, Reply
from ortserve.web.json_body import unsupported, validated
from ortserve.web.multipart import is_form, read_form
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, Refer, truncated_header

_IGNORED = ("keywords[]", "chunking_strategy")
_GRANULARITIES = "timestamp_granularities"
_AS_TEXT = BeforeValidator(lambda part: part.decode() if isinstance(part, bytes) else part)


class TranscriptionRequest(BaseModel, extra="forbid"):
    file: bytes = Field(json_schema_extra={"format": "binary"})
    model: str | None = Field(None, description="Optional when one speech recognition model is served.")
    response_format: Annotated[Literal["json", "text", "verbose_json", "srt", "vtt"], _AS_TEXT] = "json"
    timestamp_granularities: list[Annotated[Literal["segment", "word"], _AS_TEXT]] = Field(
        [], description="For verbose_json; by default, segments."
    )
    language: str | None = Field(None, max_length=100, description="Such as `de`. By default Whisper detects it.")
    prompt: str | None = Field(None, max_length=MOST_PROMPT_CHARS, description="Shows Whisper how to spell names.")
    temperature: float = Field(0, description="Whisper takes only 0.")
    stream: Annotated[bool, unsupported(b"false", b"False")] = Field(False, description="Not supported.")
    version: str | None = Field(None, description="Pins one of the model's versions. This field is ortserve's own.")


class Transcriptions(Endpoint[tuple[str, list[str]]]):
    """The text of a recording, or its subtitles. A CTC model ignores `language`, `prompt` and `temperature`."""

    paths = ("/v1/audio/transcriptions",)
    _task = "transcribe"
    _needs = Capability.TRANSCRIBE

    def read(self, request: HttpRequest) -> tuple[Call, tuple[str, list[str]]]:
        asked = self._fields(request)
        if asked.timestamp_granularities and asked.response_format != "verbose_json":
            raise InvalidInputError(f"{_GRANULARITIES}: it needs response_format=verbose_json")
        is_timed = asked.response_format not in ("json", "text")
        wanted: list[str] = [*asked.timestamp_granularities] or (["segment"] if is_timed else [])
        recording = Recording(
            asked.file,
            wants_segments="segment" in wanted,
            wants_words="word" in wanted,
            translate=self._task == "translate",
            language=asked.language,
            prompt=asked.prompt,
            temperature=asked.temperature,
        )
        call = Call([recording], asked.model, request.version(asked.version), self._needs, has_files=True)
        return call, (asked.response_format, wanted)

    def write(self, result: Result, asked: tuple[str, list[str]], dumps: Dumps) -> Reply:
        response_format, wanted = asked
        (transcript,) = result.predictions
        headers = truncated_header(result)
        match response_format:
            case "text":
                return Reply(transcript["text"].encode(), content_type=PLAIN_TEXT, headers=headers)
            case "srt":
                return Reply(as_srt(transcript["segments"]).encode(), content_type=PLAIN_TEXT, headers=headers)
            case "vtt":
                return Reply(
                    as_vtt(transcript["segments"]).encode(), content_type=b"text/vtt; charset=utf-8", headers=headers
                )
            case "json":
                return Reply(dumps({"text": transcript["text"]}), headers=headers)
        verbose = {"task": self._task, **{key: transcript[key] for key in ("language", "duration", "text")}}
        if "segment" in wanted:
            verbose["segments"] = [_segment(number, each) for number, each in enumerate(transcript["segments"])]
        if "word" in wanted:
            verbose["words"] = [{"word": x["text"], "start": x["start"], "end": x["end"]} for x in transcript["words"]]
        return Reply(dumps(verbose), headers=headers)

    def describe(self, path: str, refer: Refer) -> dict[str, Any]:
        content = {"multipart/form-data": {"schema": refer(TranscriptionRequest)}}
        return {"requestBody": {"required": True, "content": content}}

    def _fields(self, request: HttpRequest) -> TranscriptionRequest:
        if not is_form(request):
            raise UnsupportedBodyError(
                "send a multipart form with the recording as `file`, as `curl -F file=@a.wav` does"
            )
        parts = [part for part in read_form(request, self.settings) if not part.name.startswith(_IGNORED)]
        if sum(part.name == "file" for part in parts) > 1:
            raise InvalidInputError("file: send one recording in each request")
        given = [part for part in parts if part.content or part.name == "file"]  # a form sends its empty fields too
        listed = [part.content for part in given if part.name.removesuffix("[]") == _GRANULARITIES]
        single = {part.name: part.content for part in given if part.name.removesuffix("[]") != _GRANULARITIES}
        return validated(TranscriptionRequest, single | {_GRANULARITIES: listed})


class Translations(Transcriptions):
    """The same in English, whatever is spoken. It needs a multilingual Whisper."""

    paths = ("/v1/audio/translations",)
    _task = "translate"
    _needs = Capability.TRANSLATE_SPEECH


def _segment(number: int, segment: Timed) -> dict[str, Any]:
    text = segment["text"].encode()
    return {"id": number, **segment, "temperature": 0.0, "compression_ratio": len(text) / len(zlib.compress(text))}
