"""model.yaml."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, ValidationError, model_validator

from ortserve.config.device import DeviceChoice
from ortserve.config.fields import AS_LIST, LOWER, Section, explain, one_of
from ortserve.config.own_images import ImageConfig, listed_labels
from ortserve.config.versions import RolloutConfig, Share, named_versions, traffic_shares
from ortserve.config.word_loader import WordLoader
from ortserve.errors import ConfigError
from ortserve.plugins import plugin_names

FORMAT = 1
WHOLE_ADVICE = "if the first axis is the model's own, set `batching: {enabled: false}` in model.yaml"


def _as_keyword(word: Any) -> str:
    return str(word).strip().lower().replace("_", "-")


TaskName = Annotated[str, one_of(lambda: plugin_names("ortserve.tasks")), BeforeValidator(_as_keyword)]
DType = Annotated[
    Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"],
    LOWER,
]

Pooling = Annotated[Literal["cls", "mean"], LOWER]
WhenLoaded = Annotated[Literal["at-start", "on-demand"], BeforeValidator(_as_keyword)]
Names = Annotated[tuple[str, ...], AS_LIST]


def _check_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError(f"a size is positive, or -1 where it varies, not {size}")
    return size


def _check_format(number: int) -> int:
    if number != FORMAT:
        raise ValueError(f"this ortserve reads format {FORMAT}, not {number}; upgrade ortserve")
    return number


Shape = tuple[Annotated[int, AfterValidator(_check_size)], ...]


def _file_or_labels(written: Any) -> Any:
    return written if isinstance(written, str) else listed_labels(written)


def _require_one_string(written: Any) -> Any:
    if not isinstance(written, str):
        raise ValueError("write a text, or JSON between single quotes, as in example: '[1, 2, 3]'")
    return written


class InputConfig(Section):
    dtype: DType = "float32"
    shape: Shape | None = None  # required only for a Python source
    max_shape: Shape | None = None


class GenerationConfig(Section):
    """Replaces what an encoder-decoder was saved with. The names are transformers'."""

    max_new_tokens: int | None = Field(None, ge=1)
    min_new_tokens: int | None = Field(None, ge=0)
    num_beams: int | None = Field(None, ge=1)
    length_penalty: float | None = Field(None, allow_inf_nan=False)
    no_repeat_ngram_size: int | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, gt=0, allow_inf_nan=False)
    forced_bos_token_id: int | None = Field(None, ge=0)
    do_sample: bool | None = None


class BatchingConfig(Section):
    enabled: bool = True  # if not, the first axis is the model's own, and each request's tensors run whole
    max_size: int | None = Field(None, ge=1)
    max_wait_ms: float = Field(0, ge=0, le=60_000)


class AccuracyConfig(Section):
    same_label: float = Field(0.99, ge=0, le=1)
    cosine: float = Field(0.99, ge=0, le=1)
    max_score_error: float | None = Field(None, gt=0, allow_inf_nan=False)
    allow_chance: bool = False  # serves a model that is no better than guessing on its labelled `samples`


class BucketsConfig(Section):
    batch: tuple[PositiveInt, ...] = Field((1, 4), min_length=1)
    length: tuple[PositiveInt, ...] = (32, 128)


class LoadConfig(DeviceChoice):
    """The keys that say what is loaded, and how it runs. Each version may have its own."""

    source: str = ""
    task: TaskName | None = None
    revision: str = "main"
    trust_remote_code: bool = False
    fallbacks: tuple[DeviceChoice, ...] = ()
    samples: str | None = None
    example: Annotated[str | None, BeforeValidator(_require_one_string)] = None
    prompts: dict[str, str] = Field(default_factory=dict)
    default_prompt: str | None = None
    max_length: int | None = Field(None, ge=8)
    pooling: Pooling | None = None
    ignore_language_model: bool = False
    generation: GenerationConfig | None = None
    batching: BatchingConfig = BatchingConfig()
    accuracy: AccuracyConfig = AccuracyConfig()
    buckets: BucketsConfig | None = None
    tf32: bool = False
    weights: str | None = None
    weights_key: str | None = None
    files: Names = ()
    uses: Names = ()
    labels: Annotated[str | tuple[str, ...] | None, BeforeValidator(_file_or_labels)] = None
    image: ImageConfig | None = None
    inputs: dict[str, InputConfig] | None = None
    outputs: Names = ()

    def device_choices(self, flags: DeviceChoice) -> list[DeviceChoice]:
        """The devices to try, best first, after flags and environment variables have overridden the config."""
        choices: dict[tuple[str, str, str], DeviceChoice] = {}
        for written in (self, *self.fallbacks):
            choice = written.overridden_by(flags)
            choices.setdefault((choice.implied_provider, choice.backend or "CPU", choice.implied_precision), choice)
        return list(choices.values())


class VersionConfig(LoadConfig):
    traffic: Share | None = None
    shadow: Share = 0


class ModelConfig(LoadConfig):
    format: Annotated[int, AfterValidator(_check_format)] = FORMAT
    default: bool = False
    optional: bool = False
    load: WhenLoaded | None = None
    versions: Annotated[dict[str, VersionConfig], BeforeValidator(named_versions)] = Field(default_factory=dict)
    rollout: RolloutConfig | None = None
    allow_mixed_vectors: bool = False

    @model_validator(mode="after")
    def _check_versions(self) -> Self:
        for name, version in self.all_versions.items():
            if not (version.source or self.source):
                key = f"versions.{name}.source" if name else "source"
                raise ValueError(f"{key}: Field required; name the model's file, folder or hub id there")
            if (version.uses or self.uses) and (self.rollout or version.shadow):
                raise ValueError("a chain can have neither `rollout` nor `shadow`; set them on the models that it uses")
        if self.load == "on-demand" and self.rollout:
            raise ValueError("`rollout` compares an edit with the loaded model, so it needs `load: at-start`")
        _ = self.traffic
        return self

    def loads_on_demand(self, flag: WhenLoaded | None) -> bool:
        """`flag` is the default for a model without `load`. A chain never loads on demand, since it has no weights."""
        return (self.load or flag) == "on-demand" and not (self.rollout or self.members)

    @property
    def all_versions(self) -> dict[str, VersionConfig]:
        """A model without `versions` has one, whose name is empty."""
        return self.versions or {"": VersionConfig()}

    @property
    def traffic(self) -> dict[str, float]:
        """The share of unpinned requests, for each version that takes any."""
        return traffic_shares({name: version.traffic for name, version in self.all_versions.items()})

    @property
    def members(self) -> list[str]:
        """The models that any version of a chain calls."""
        return [*dict.fromkeys(name for each in self.all_versions.values() for name in each.uses or self.uses)]

    def of_version(self, name: str) -> "ModelConfig":
        """One version's config. It has only the keys for loading, so it stays equal when just the traffic changes."""
        keys = set(LoadConfig.model_fields)
        version = self.all_versions[name]
        defaults = self.model_dump(include=keys)
        own = version.model_dump(include=keys & version.model_fields_set)
        return ModelConfig.model_validate(defaults | own | self.overridden_by(version).model_dump())


def read_model_config(path: Path, completed: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> ModelConfig:
    """If the file names no source, its keys go through `completed`, which adds those that its folder implies."""
    try:
        with path.open("rb") as file:
            written = yaml.load(file, WordLoader)
        if not isinstance(written, dict):
            raise ConfigError(f"{path}: expected `key: value` lines, at least `source: <hub id or file>`")
        if {"source", "versions"}.isdisjoint(str(key).lower() for key in written):
            written = completed(written)
        return ModelConfig.model_validate(written)
    except (OSError, yaml.YAMLError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark and r"'\t'" in str(error.problem):
            raise ConfigError(
                f"{path}: line {error.problem_mark.line + 1} has a tab, which YAML does not allow; use spaces"
            ) from error
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from error
    except ValidationError as error:
        raise ConfigError(f"{path}: {explain(error)}") from error
