"""Each task as named tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from ortserve.api.json_body import parse_json
from ortserve.api.v2.wire import BYTES
from ortserve.bundle.manifest import InputSpec, Manifest
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, MalformedBodyError
from ortserve.tasks.image import is_image

OPTIONAL_INPUT = "text_pair"


def _strings(*names: str) -> tuple[InputSpec, ...]:
    return tuple(InputSpec(name=name, dtype=BYTES, shape=(1,)) for name in names)


def _spec(name: str, dtype: str, size: int = 1) -> InputSpec:
    return InputSpec(name=name, dtype=dtype, shape=(size,))


_RANKED = (_spec("label", BYTES, -1), _spec("score", "float32", -1))
_SPAN = (*_strings("answer"), _spec("score", "float32"), _spec("start", "int64"), _spec("end", "int64"))
_BY_TASK = {
    "text-classification": (_strings("text", OPTIONAL_INPUT), _RANKED),
    "image-classification": (_strings("image"), _RANKED),
    "question-answering": (_strings("question", "context"), _SPAN),
    "token-classification": (_strings("text"), _strings("entities")),
    "hooks": (_strings("input"), _strings("output")),
}


@dataclass(frozen=True)
class Signature:
    """Shapes are those of one row."""

    kind: str  # the task, or "hooks"
    inputs: tuple[InputSpec, ...]
    outputs: tuple[InputSpec, ...]

    @classmethod
    def of(cls, manifest: Manifest) -> "Signature":
        kind = "hooks" if manifest.hooks else manifest.task
        if kind in _BY_TASK:
            return cls(kind, *_BY_TASK[kind])
        outputs = tuple(InputSpec(name=spec.name, dtype=spec.dtype, shape=spec.shape) for spec in manifest.outputs)
        return cls(kind, manifest.inputs if kind == "tensor" else _strings("text"), outputs)

    def is_optional(self, name: str) -> bool:
        return name == OPTIONAL_INPUT and self.kind == "text-classification"

    def to_inputs(self, tensors: dict[str, Any], settings: Settings) -> list[Any]:
        """As /predict takes them."""
        counts = {len(tensor) for tensor in tensors.values()}
        if len(counts) > 1:
            raise InvalidInputError("the inputs must have the same first dimension, which is the batch")
        for spec in self.inputs if self.kind == "tensor" else ():
            if tensors[spec.name].ndim != 1 + len(spec.shape):
                given = list(tensors[spec.name].shape)
                raise InvalidInputError(
                    f"{spec.name} has shape {given}, but must have {[-1, *spec.shape]}, batch first"
                )
        rows = [
            {name: self._value(name, tensor, index, settings) for name, tensor in tensors.items()}
            for index in range(counts.pop())
        ]
        return rows if len(self.inputs) > 1 or self.kind == "tensor" else [row[self.inputs[0].name] for row in rows]

    def _value(self, name: str, tensor: Any, index: int, settings: Settings) -> Any:
        if self.kind == "tensor":
            return tensor[index, ...]
        element = tensor[index]
        if isinstance(element, bytes):
            if self.kind == "image-classification" and is_image(element):
                return element
            try:
                element = element.decode()
            except UnicodeDecodeError:
                wanted = "an image" if self.kind == "image-classification" else "UTF-8 text"
                raise InvalidInputError(f"{name}[{index}] is not {wanted}") from None
        try:
            return parse_json(element.encode(), settings) if self.kind == "hooks" else element
        except MalformedBodyError:
            raise InvalidInputError(f"{name}[{index}] must be JSON, since the model has hooks") from None

    def to_tensor(self, spec: InputSpec, predictions: list[Any]) -> NDArray[Any]:
        if self.outputs is _RANKED:
            rows = [[each[spec.name] for each in ranked] for ranked in predictions]
        elif self.outputs is _SPAN:
            rows = [[answer[spec.name]] for answer in predictions]
        elif spec.dtype == BYTES:
            rows = [[orjson.dumps(each, option=orjson.OPT_SERIALIZE_NUMPY).decode()] for each in predictions]
        else:
            rows = [each[spec.name] for each in predictions] if len(self.outputs) > 1 else predictions
            if len(set(map(np.shape, rows))) > 1:
                raise InvalidInputError(f"the rows' {spec.name} differ in shape; send them in separate requests")
        return np.array(rows, spec.dtype)
