"""Queries and documents, which a retrieval model may read differently."""

from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.tasks.common.prompts import PromptParameters
from ortserve.tasks.common.text import TextEncoder
from ortserve.tasks.common.values import TextParameters

InputType = Literal["query", "document"]
INPUT_TYPES: tuple[InputType, ...] = get_args(InputType)


class SideParameters(TextParameters):
    input_type: InputType | None = Field(None, description="Whether the texts are queries or documents of a search.")


class EmbeddingParameters(SideParameters, PromptParameters):
    """With both, `prompt_name` replaces only the side's prompt, as in sentence-transformers."""


def side_settings(interface: Interface, side: InputType) -> dict[str, Any]:
    """The settings for queries or for documents. The setting `sides` holds only each side's overrides."""
    return {**interface.settings, **interface.settings.get("sides", {}).get(side, {})}


class Sides:
    """An encoder for each `input_type`, and for None. A side's default prompt is the one of its name."""

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        plain = TextEncoder(interface, folder, limits)
        self._encoders: dict[InputType | None, TextEncoder] = {None: plain}
        for name in INPUT_TYPES:
            settings = side_settings(interface, name)
            if name in settings.get("prompts", ()):
                own = interface.model_copy(update={"settings": settings | {"prompt": settings["prompts"][name]}})
                self._encoders[name] = TextEncoder(own, folder, limits, like=plain)

    def __getitem__(self, input_type: InputType | None) -> TextEncoder:
        if input_type not in self._encoders:
            raise InvalidInputError(
                f"input_type: this bundle was built without the model's {input_type} prompt; build it again"
            )
        return self._encoders[input_type]
