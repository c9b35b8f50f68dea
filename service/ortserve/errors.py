"""Every failure that ortserve can explain. Messages are written for users: the cause, then the fix."""

from collections.abc import Iterable


class OrtserveError(RuntimeError):
    """Shown to the user as it is, without a traceback."""


class ConfigError(OrtserveError):
    """A flag, environment variable or model.yaml is wrong."""


class SourceError(OrtserveError):
    """A model's files cannot be fetched or loaded."""


class StoreError(SourceError):
    """An object store is down, or refuses a request."""


class TableError(OrtserveError):
    """A file of inputs cannot be read as a whole, or lacks the columns that are needed."""


class ConversionError(OrtserveError):
    """A model or call cannot be run on ONNX Runtime so that it gives PyTorch's answer."""


class DeviceError(ConversionError):
    """The provider, device or precision asked for does not work on this machine."""


class RuntimeFailedError(ConversionError):
    """ONNX Runtime or the device failed, perhaps only temporarily."""


class BundleError(OrtserveError):
    """A bundle cannot be read or written."""


class BundleGoneError(BundleError):
    """The bundle has been pruned or replaced since it was last used, or a file that its code reads has changed."""


class NoRoomError(OrtserveError):
    """A model cannot fit within max_model_memory."""


class StoppedError(OrtserveError):
    """A child process was ended from outside, which says nothing about its work."""


class OwnCodeError(OrtserveError):
    """A user's hook or chain has a fault. The message quotes no input, so the log shows it."""


class RequestError(OrtserveError):
    """One request is refused or has failed; the server carries on."""

    input_index: int | None = None  # the position of the input that caused it

    def __str__(self) -> str:
        return super().__str__() if self.input_index is None else f"inputs[{self.input_index}]: {super().__str__()}"


class ClientGoneError(RequestError):
    pass


class MalformedBodyError(RequestError):
    pass


class UnauthorizedError(RequestError):
    pass


class ForbiddenError(RequestError):
    pass


class UnknownModelError(RequestError):
    pass


class TooLargeError(RequestError):
    pass


class UnsupportedBodyError(RequestError):
    pass


class InvalidInputError(RequestError):
    pass


class UnknownFormatError(InvalidInputError):
    """A file is in none of the formats that the model takes."""


class TextTooLongError(InvalidInputError):
    """A text would have been truncated, and the request forbids that."""


class RunError(InvalidInputError):
    """A run raised an error. The input is to blame only if the device still answers other inputs."""

    @property
    def reason(self) -> str:
        return str(self.args[0]).partition(": ")[2]


class OutOfMemoryError(RunError):
    pass


class DeviceFailedError(RequestError):
    def __init__(
        self, message: str = "the model's device has failed, and the model is being reopened; try again shortly"
    ) -> None:
        super().__init__(message)


class OverloadedError(RequestError):
    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class NotReadyError(RequestError):
    pass


class NotLoadedError(NotReadyError):
    """The model would load on demand. Whoever can wait for that catches this, and tries again."""

    def __init__(self, model: str) -> None:
        super().__init__(f"the model {model!r} is not loaded; try again shortly")
        self.model = model


class DeadlineError(RequestError):
    pass


def message_of(error: BaseException) -> str:
    """The whole message of an ortserve error, or the first line of another library's."""
    return str(error) if isinstance(error, OrtserveError) else first_line(error)


def first_line(error: BaseException, limit: int = 400) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:limit]}" if lines else type(error).__name__


def quoted(value: object, limit: int = 60) -> str:
    """A user's value for a message: escaped, so that it stays text in a log, and cut short."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def listed(names: Iterable[str], most: int = 20) -> str:
    """Joins the first `most` names and counts the rest, so that a message stays short with a thousand models."""
    every = list(names)
    return ", ".join(every[:most]) + f" and {len(every) - most:,} more" * (len(every) > most)
