"""Settings for the whole process, from flags and ORTSERVE_* variables."""

from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ortserve.config.device import Backend, DeviceChoice, Precision, ProviderName
from ortserve.config.fields import LOWER, explain
from ortserve.errors import ConfigError


class CacheSettings(BaseSettings):
    """The part that `ORTInferenceModule` shares with the server."""

    model_config = SettingsConfigDict(env_prefix="ORTSERVE_", env_ignore_empty=True, frozen=True)

    cache_dir: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=lambda: platformdirs.user_cache_path("ortserve")
    )


class Settings(CacheSettings):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    model: Annotated[tuple[str, ...], NoDecode] = ()
    provider: ProviderName | None = None
    backend: Backend | None = None
    precision: Precision | None = None
    api_key: SecretStr | None = Field(None, min_length=1)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], LOWER] = "info"
    max_body_bytes: int = Field(64 * 2**20, ge=1)
    max_inputs: int = Field(2048, ge=1)
    max_queue_rows: int = Field(4096, ge=1)

    @field_validator("model", mode="before")
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        listed = names if isinstance(names, str) else ",".join(names)
        return tuple(name.strip() for name in listed.split(",") if name.strip())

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
    return settings
