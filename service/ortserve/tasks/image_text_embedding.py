"""Vectors of length 1 for images and texts, in one space, as CLIP and SigLIP give them; or zero-shot labels."""

import base64
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Capability, Cost, Encoded, View
from ortserve.tasks.common.image import example_image, is_image
from ortserve.tasks.common.image_task import ImageTask
from ortserve.tasks.common.labels import RANKING_OUTPUTS
from ortserve.tasks.common.scoring import sigmoid, softmax
from ortserve.tasks.common.sides import SideParameters
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder, require_text
from ortserve.tasks.common.vectors import VectorTask
from ortserve.tasks.common.zero_shot import ZeroShotParameters

TEXT_GRAPH = "text"
_TEMPLATE = "This is a photo of {}."
_REMEMBERED_LABELS = 10_000
_MANY_LABELS = 100


class ImageTextParameters(ZeroShotParameters, SideParameters):
    """These models read queries and documents alike, but Cohere's clients always say which they send."""


@dataclass(frozen=True)
class _Labelling:
    labels: list[Any]  # the vector of each, or None if it has yet to run
    image: NDArray[Any]  # its vector


class ImageTextEmbedding(ImageTask[ImageTextParameters], VectorTask[ImageTextParameters]):
    parameters = ImageTextParameters
    view = View(form="image-or-text", result="vector", takes_labels=True, compares_inputs=True)
    capabilities = frozenset({Capability.EMBED})

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        of_text = interface.model_copy(update={"graphs": {TEXT_GRAPH: interface.graphs[TEXT_GRAPH]}})
        self.encoder = TextEncoder(of_text, folder, limits)
        self._settings = interface.settings
        self._remembered = LRUCache[str, NDArray[Any]](_REMEMBERED_LABELS)
        self._lock = threading.Lock()
        self.signature = Signature(
            (column("image"), column("text")),
            (column("embedding", "float32", -1), *RANKING_OUTPUTS),
            takes="file",
            gives="vector or objects",
            optional=frozenset({"image", "text"}),
        )

    def cost(self, values: Sequence[Any], parameters: ImageTextParameters) -> Cost:
        if parameters.candidate_labels and sum(each is None for each in self._known(parameters)) > _MANY_LABELS:
            return Cost.HEAVY
        return super().cost(
            [content for kind, content in map(_kind_and_content, values) if kind == "image"], parameters
        )

    def encode(self, value: Any, parameters: ImageTextParameters) -> Encoded:
        kind, content = _kind_and_content(value)
        if kind == "text":
            if parameters.candidate_labels:
                raise InvalidInputError("candidate_labels are for images, and this is a text")
            return self._encode_text(require_text(content))
        encoded = super().encode(content, parameters)
        if parameters.candidate_labels and parameters.multi_label and self._settings["logit_bias"] is None:
            raise InvalidInputError("this model only ranks labels against each other; multi_label needs SigLIP")
        return encoded

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: ImageTextParameters) -> Any:
        """After the image, the labels that are not remembered run as a second step."""
        if not parameters.candidate_labels:
            return outputs[0]["embedding"]
        sentences = parameters.sentences(_TEMPLATE)
        if labelling := encoded.notes:
            new = (output["embedding"] for output in outputs)
            labels = [next(new) if vector is None else vector for vector in labelling.labels]
            with self._lock:
                self._remembered.update(zip(sentences, labels, strict=True))
        else:
            labelling = _Labelling(self._known(parameters), outputs[0]["embedding"])
            labels = labelling.labels
            if missing := [sentence for sentence, vector in zip(sentences, labels, strict=True) if vector is None]:
                return Encoded(list(map(self._label_row, missing)), notes=labelling, graph=TEXT_GRAPH)
        logits = np.array(labels) @ labelling.image * self._settings["logit_scale"]
        bias = self._settings["logit_bias"]
        return parameters.ranking(softmax(logits) if bias is None else sigmoid(logits.astype(float) + bias))

    def example(self) -> Any:
        return {"image": example_image()}

    def _known(self, parameters: ImageTextParameters) -> list[NDArray[Any] | None]:
        with self._lock:
            return list(map(self._remembered.get, parameters.sentences(_TEMPLATE)))

    def _label_row(self, sentence: str) -> Tensors:
        encoded = self._encode_text(sentence)
        if encoded.truncated:
            raise InvalidInputError(f"{quoted(sentence)} is longer than the model's {self.encoder.max_length} tokens")
        return encoded.rows[0]

    def _encode_text(self, text: str) -> Encoded:
        encoded = replace(self.encoder.encode(text), graph=TEXT_GRAPH)
        pad_id = self._settings["always_pads_with"]
        if pad_id is not None:  # SigLIP was trained on texts padded to full length, and reads the last token
            (row,) = encoded.rows
            for name, array in row.items():
                width = (0, self.encoder.max_length - len(array))
                row[name] = np.pad(array, width, constant_values=pad_id if name == "input_ids" else 0)
        return encoded


def _kind_and_content(value: Any) -> tuple[str, Any]:
    if isinstance(value, dict):
        if len(value) != 1 or value.keys().isdisjoint(("image", "text")):
            raise InvalidInputError('expected either {"image": ...} or {"text": ...}')
        return next(iter(value.items()))
    return "text" if isinstance(value, str) and not _is_encoded_image(value) else "image", value


def _is_encoded_image(text: str) -> bool:
    with suppress(ValueError):
        return text[:11].lower() == "data:image/" or is_image(base64.b64decode(text[:32], b"-_", validate=True))
    return False


TASK = ImageTextEmbedding
