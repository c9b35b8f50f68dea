"""One vector for an image: the model's pooled output. As in transformers, it is not normalised."""

import math
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Encoded, Parameters, View
from ortserve.tasks.common.image_task import ImageTask, only_output
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.vectors import VectorTask


class ImageEmbedding(ImageTask[Parameters], VectorTask[Parameters]):
    view = View(form="image", result="vector", compares_inputs=True)

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        vectors = tuple(column("embedding", "float32", math.prod(each.shape)) for each in interface.graph.outputs)
        self.signature = Signature((column("image"),), vectors, takes="file", gives="arrays")

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: Parameters) -> Any:
        return only_output(outputs)


TASK = ImageEmbedding
