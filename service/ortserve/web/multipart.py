"""The files of a multipart body."""

from python_multipart.multipart import Field, File, FormParser, parse_options_header

from ortserve.errors import InvalidInputError, MalformedBodyError, TooLargeError, quoted


def read_files(content_type: str, body: bytes, most_files: int) -> list[bytes]:
    files: list[File] = []

    def on_field(field: Field) -> None:
        name = (field.field_name or b"").decode(errors="replace")
        raise InvalidInputError(f"the form field {quoted(name)} is not a file; model and parameters go in the query")

    def on_file(file: File) -> None:
        if len(files) == most_files:
            raise TooLargeError(f"there are more files than max_inputs ({most_files}); split the request")
        files.append(file)

    boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
    try:
        # The body is in memory already, and the disk may be read-only.
        parser = FormParser(
            "multipart/form-data",
            on_field,
            on_file,
            boundary=boundary or None,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise MalformedBodyError(f"the multipart body is malformed: {str(error)[:200]}") from None
    if b"--%s--" % boundary not in body:
        raise MalformedBodyError("the multipart body is cut short")
    for file in files:
        file.file_object.seek(0)
    return [file.file_object.read() for file in files]
