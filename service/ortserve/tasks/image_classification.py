import base64
import io
from pathlib import Path
from typing import Any

from PIL import Image

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Encoded, Task, View, json_type
from ortserve.tasks.common.image import ImageRecipe, open_upright_rgb
from ortserve.tasks.common.labels import RANKING_OUTPUTS, Labels, RankingParameters
from ortserve.tasks.common.signature import Signature, column


class ImageClassification(Task[RankingParameters]):
    parameters = RankingParameters
    view = View(form="image", result="ranking")
    signature = Signature((column("image"),), RANKING_OUTPUTS, takes="file", gives="objects")
    takes_files = may_block = True

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._recipe = ImageRecipe.model_validate(interface.settings)
        self._labels = Labels.model_validate(interface.settings)

    def encode(self, value: Any, parameters: RankingParameters) -> Encoded:
        if not isinstance(value, str | bytes):
            raise InvalidInputError(f"expected an image as base64 or a data URL, not {json_type(value)}")
        data = _from_base64(value) if isinstance(value, str) else value
        return Encoded([{"pixel_values": self._recipe.apply(open_upright_rgb(data, self.limits.max_image_pixels))}])

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: RankingParameters) -> Any:
        return self._labels.rank(outputs[0]["logits"], parameters.top_k)

    def example(self) -> Any:
        file = io.BytesIO()
        Image.new("RGB", (2, 2), "orange").save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()


def _from_base64(text: str) -> bytes:
    text = "".join(text.split())
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    elif "://" in text[:16]:
        raise InvalidInputError("URLs are never fetched; send the image itself, as base64 or as the request body")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidInputError("not valid base64; send the image's bytes as base64, or as the request body") from None


TASK = ImageClassification
