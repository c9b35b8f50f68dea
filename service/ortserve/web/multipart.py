"""The parts of a multipart body."""

from typing import NamedTuple

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from ortserve.config.server import Settings
from ortserve.errors import MalformedBodyError, TooLargeError
from ortserve.tasks.common.image import is_image
from ortserve.web.protocol import HttpRequest

_USUAL_PARTS = 32  # one file with its options, which a low max_inputs must not refuse


class Part(NamedTuple):
    name: str
    content: bytes
    is_file: bool


def is_form(request: HttpRequest) -> bool:
    """Some clients declare multipart/form-data but send a bare image, which does not count as a form."""
    return request.header(b"content-type").lower().startswith("multipart/form-data") and not is_image(request.body)


def read_form(request: HttpRequest, settings: Settings) -> list[Part]:
    body = request.body
    found = list[Field | File]()
    request.memory.grow(2 * len(body))

    def on_part(part: Field | File) -> None:
        if len(found) >= max(settings.max_inputs, _USUAL_PARTS):
            raise TooLargeError(f"the form has more parts than max_inputs ({settings.max_inputs}); split the request")
        found.append(part)

    boundary = parse_options_header(request.header(b"content-type"))[1].get(b"boundary", b"")
    try:
        # The body is in memory already, and the disk may be read-only.
        parser = FormParser(
            "multipart/form-data",
            on_part,
            on_part,
            boundary=boundary or None,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise MalformedBodyError(f"the multipart body is malformed: {str(error)[:200]}") from None
    if b"--%s--" % boundary not in body:
        raise MalformedBodyError("the multipart body is cut short")
    return [Part((x.field_name or b"").decode(errors="replace"), _content(x), isinstance(x, File)) for x in found]


def _content(part: Field | File) -> bytes:
    if isinstance(part, Field):
        return part.value or b""
    part.file_object.seek(0)
    return part.file_object.read()
