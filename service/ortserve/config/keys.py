"""The file of `--keys-file`. No message quotes it, since any line may hold a key."""

import re
from typing import Annotated, Any

import yaml
from pydantic import Field, SecretStr, ValidationError, field_validator, model_validator

from ortserve.config.fields import AS_LIST, YAML_BLANKS, Section
from ortserve.config.word_loader import WordLoader
from ortserve.errors import ConfigError

MOST_CALLERS = 10_000
_NAME = re.compile(r"\w[\w .@+-]{0,63}")  # it goes into logs and metrics
_EXAMPLE = 'a line for each caller, such as `search-team: {key: "...", models: [embeddings]}`'


class CallerConfig(Section):
    key: SecretStr
    models: Annotated[tuple[str, ...], AS_LIST] | None = None  # all, by default
    inputs_per_second: float | None = Field(None, gt=0, allow_inf_nan=False)
    control: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_would_widen_it(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not {str(key).lower() for key in given} <= cls.model_fields.keys():
            raise ValueError(f"expected only the fields {', '.join(cls.model_fields)}")
        if any(str(key).lower() == "models" and value in YAML_BLANKS for key, value in given.items()):
            raise ValueError("`models` is empty; write [] for none, or leave it out for all")
        return given

    @field_validator("key")
    @classmethod
    def _require_sendable(cls, key: SecretStr) -> SecretStr:
        if not re.fullmatch(r"[ -~]+", text := key.get_secret_value().strip()):
            raise ValueError("it must be one line of ASCII, to fit in a header")
        return SecretStr(text)


def parse_keys(content: bytes) -> dict[str, CallerConfig]:
    """The callers, by name. An empty file is refused, since it is probably half written; `{}` means no callers."""
    try:
        written = yaml.load(content, WordLoader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(
            f"line {error.problem_mark.line + 1 if error.problem_mark else 1} is not valid YAML"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError("it is not valid YAML in UTF-8, or has a name twice") from None
    if not isinstance(written, dict):
        raise ConfigError(f"expected {_EXAMPLE}")
    if len(written) > MOST_CALLERS:
        raise ConfigError(f"it has more than {MOST_CALLERS:,} callers")
    callers = {}
    owners: dict[str, str] = {}
    for number, (name, fields) in enumerate(written.items(), 1):
        if not (_NAME.fullmatch(name) and isinstance(fields, dict)):
            raise ConfigError(
                f"caller {number}: expected {_EXAMPLE}, with a name of up to 64 letters, digits and .@+-_"
            )
        try:
            caller = callers[name] = CallerConfig.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, (name, *problem["loc"][:1])))
            raise ConfigError(f"{place}: {problem['msg'].removeprefix('Value error, ')}") from None
        if (owner := owners.setdefault(caller.key.get_secret_value(), name)) != name:
            raise ConfigError(f"{owner} and {name} have the same key")
    return callers
