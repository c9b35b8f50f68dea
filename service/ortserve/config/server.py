"""Settings for the whole process, from flags and ORTSERVE_* variables."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    PlainValidator,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ortserve.config.device import Backend, DeviceChoice, Precision, ProviderName
from ortserve.config.discovery import Selection
from ortserve.config.fields import LOWER, explain
from ortserve.config.model import TaskName, WhenLoaded
from ortserve.errors import ConfigError, quoted

Duration = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Words = tuple[str, ...]  # a flag that may be repeated, or values between commas
# Kubernetes writes 512Mi.
Size = Annotated[ByteSize, BeforeValidator(lambda size: re.sub(r"i$", "iB", str(size).strip()))]
_LEAST_MODEL_MEMORY = 10**6
_MOST_WORKERS = 64
_DEFAULT_PORT = re.compile(r"^(http://.+):80$|^(https://.+):443$")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@+-]{0,127}", name):  # it goes into URLs, logs and the name of a folder
        raise ValueError(f"a name has up to 128 letters, digits and ._@+-, unlike {quoted(name)}")
    return name


def _read_workers(written: Any) -> int | str:
    if (word := str(written).strip().lower()) == "auto":
        return word
    if not re.fullmatch(r"[0-9]{1,3}", word) or not 1 <= int(word) <= _MOST_WORKERS:
        raise ValueError(f"expected auto or a number from 1 to {_MOST_WORKERS}, not {quoted(written)}")
    if int(word) > 1 and sys.platform != "linux":
        raise ValueError("more than one worker needs Linux")
    return int(word)


def _tidy_root_path(path: str) -> str:
    if not re.fullmatch(r"[\w./~@-]*", path, re.ASCII):
        raise ValueError(f"expected a path such as /models/v1, not {quoted(path)}")
    return f"/{path.strip('/')}".rstrip("/")


def _tidy_origins(origins: Words) -> Words:
    """Writes each origin as browsers send it: in lower case, without a default port or a last slash."""
    tidy = tuple(_DEFAULT_PORT.sub(r"\1\2", origin.lower().rstrip("/")) for origin in origins)
    for origin in tidy:
        if not re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+", origin):
            raise ValueError(f"expected * or an origin such as https://app.example.org, not {quoted(origin)}")
    return tidy


def host_name(host: str) -> str:
    """A `Host` header or an address, in lower case and without its port, its brackets or a last dot."""
    if host.startswith("["):
        return host[1:].partition("]")[0].lower()
    return (host.partition(":")[0] if host.count(":") == 1 else host).lower().removesuffix(".")


def _tidy_hosts(hosts: Words) -> Words:
    """Reduces each to a bare host name, since people also paste a URL or add the port."""
    names = tuple(host_name(host.rpartition("://")[2].partition("/")[0]) for host in hosts)
    for host, name in zip(hosts, names, strict=True):
        if not re.fullmatch(r"\*|[\w:][\w.:-]*", name, re.ASCII):
            raise ValueError(f"expected * or a whole name in ASCII, such as ml.example.org, not {quoted(host)}")
    return names


class CacheSettings(BaseSettings):
    """The part that `ORTInferenceModule` shares with the server."""

    model_config = SettingsConfigDict(env_prefix="ORTSERVE_", env_ignore_empty=True, frozen=True)

    cache_dir: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=lambda: platformdirs.user_cache_path("ortserve")
    )


class InputLimits(BaseModel):
    """The limits that tasks enforce, on one input."""

    max_text_chars: PositiveInt = 1_000_000
    max_image_pixels: PositiveInt = 120_000_000
    max_audio_seconds: Duration = 4 * 3600


class Settings(CacheSettings, InputLimits):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    grpc_port: int | None = Field(None, ge=0, le=65535)
    metrics_port: int | None = Field(None, ge=0, le=65535)
    model: Annotated[Words, NoDecode] = ()
    name: Annotated[str, AfterValidator(_check_name)] | None = None
    task: TaskName | None = None
    provider: ProviderName | None = None
    backend: Backend | None = None
    precision: Precision | None = None
    workers: Annotated[int | Literal["auto"], PlainValidator(_read_workers)] = "auto"
    watch: bool = False
    watch_seconds: Duration = 1
    store_seconds: Duration = 3
    allow_control: bool = False
    drain_seconds: float = Field(0, ge=0, allow_inf_nan=False)
    stuck_seconds: Duration = 120
    load_seconds: Duration = 3600
    load: WhenLoaded | None = None
    max_model_memory: Size | None = None
    idle_seconds: Duration | None = None

    root_path: Annotated[str, AfterValidator(_tidy_root_path)] = ""
    cors_origin: Annotated[Words, NoDecode, AfterValidator(_tidy_origins)] = ()
    allowed_host: Annotated[Words, NoDecode, AfterValidator(_tidy_hosts)] = ()
    trusted_proxy: Annotated[Words, NoDecode] = ("127.0.0.1", "::1")

    api_key: SecretStr | None = Field(None, min_length=1)
    api_key_file: FilePath | None = None
    keys_file: FilePath | None = None
    ssl_certfile: FilePath | None = None
    ssl_keyfile: FilePath | None = None

    log_level: Annotated[Literal["debug", "info", "warning", "error"], LOWER] = "info"
    log_format: Annotated[Literal["text", "json"], LOWER] = "text"
    log_requests: bool | None = None

    timeout_ms: Duration = 60_000
    upload_seconds: Duration = 60
    max_body_bytes: PositiveInt = 64 * 2**20
    max_inputs: PositiveInt = 2048
    max_json_depth: int = Field(32, ge=1, le=1000)
    max_json_values: PositiveInt = 5_000_000
    max_queue_seconds: Duration | None = None  # by default, the task's
    max_queue_bytes: PositiveInt = 512 * 2**20
    max_run_bytes: PositiveInt = 2**30
    max_connections: PositiveInt = 10_000

    @field_validator("port", "grpc_port", "metrics_port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any, info: ValidationInfo) -> Any:
        """Kubernetes sets ORTSERVE_PORT=tcp://... in every pod beside a Service named ortserve."""
        return cls.model_fields[str(info.field_name)].default if str(port).startswith("tcp://") else port

    @field_validator("model", "cors_origin", "allowed_host", "trusted_proxy", mode="before")
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        listed = names if isinstance(names, str) else ",".join(names)
        return tuple(name.strip() for name in listed.split(",") if name.strip())

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.api_key_file or self.keys_file)

    @property
    def logs_requests(self) -> bool:
        return self.log_format == "json" if self.log_requests is None else self.log_requests

    def selection(self, targets: Sequence[str]) -> Selection:
        return Selection(targets, self.model, self.name, self.task)

    @property
    def device(self) -> DeviceChoice:
        return DeviceChoice(provider=self.provider, backend=self.backend, precision=self.precision)


def load_settings(**flags: Any) -> Settings:
    """Flags that are None were not given, and leave the choice to the environment."""
    given = {name: value for name, value in flags.items() if value is not None}

    def spelled(field: str) -> str:
        return f"--{field.replace('_', '-')}" if field in given else f"ORTSERVE_{field.upper()}"

    try:
        settings = Settings(**given)
        _ = settings.device
    except ValidationError as error:
        raise ConfigError(explain(error, spelled)) from error
    if settings.grpc_port == settings.port != 0:
        raise ConfigError(f"{spelled('grpc_port')} must differ from the port for HTTP, which is {settings.port}")
    if settings.metrics_port and settings.metrics_port in (settings.port, settings.grpc_port):
        raise ConfigError(f"{spelled('metrics_port')} must differ from the ports for HTTP and gRPC")
    if settings.max_model_memory is not None and settings.max_model_memory < _LEAST_MODEL_MEMORY:
        raise ConfigError(f"{spelled('max_model_memory')} needs a unit, as in 2GB or 512MB")
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise ConfigError(f"{spelled('ssl_keyfile')} needs --ssl-certfile")
    if settings.api_key and settings.api_key_file:
        raise ConfigError(f"give either {spelled('api_key')} or {spelled('api_key_file')}")
    if settings.allow_control and not settings.needs_key:
        raise ConfigError(
            f"{spelled('allow_control')} needs --api-key, --api-key-file or --keys-file, or anyone could unload a model"
        )
    if file := settings.api_key_file:
        try:
            key = file.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"{spelled('api_key_file')}: {file} must be a readable UTF-8 file") from error
    elif settings.api_key:
        key = settings.api_key.get_secret_value()
    else:
        return settings
    if len(key.strip().splitlines()) != 1:
        raise ConfigError(f"{spelled('api_key_file' if file else 'api_key')} must hold one key, on one line")
    return settings.model_copy(update={"api_key": SecretStr(key.strip())})
