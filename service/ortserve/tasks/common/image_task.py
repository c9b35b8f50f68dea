"""What the tasks that take an image share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Cost, Encoded, P, Task
from ortserve.tasks.common.image import example_image, is_large_image, open_input
from ortserve.tasks.common.image_recipe import ImageRecipe


class ImageTask(Task[P]):
    takes_files = True
    can_send_bytes = True
    least_cost = Cost.LIGHT

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self.recipe = ImageRecipe.model_validate(interface.settings)
        self.input_name = interface.graph.inputs[0].name

    def cost(self, values: Sequence[Any], parameters: P) -> Cost:
        return Cost.HEAVY if any(is_large_image(value, self.limits) for value in values) else Cost.LIGHT

    def encode(self, value: Any, parameters: P) -> Encoded:
        return Encoded([self.row_of(open_input(value, self.limits))])

    def row_of(self, image: Image.Image) -> Tensors:
        return {self.input_name: self.recipe.as_bytes(image) if self.sends_bytes else self.recipe.apply(image)}

    def example(self) -> Any:
        return example_image()


def only_output(outputs: list[Tensors]) -> NDArray[Any]:
    """The model's one output, flattened, whatever its name: a user's model may return `[1000, 1, 1]` as `fc_out`."""
    (array,) = outputs[0].values()
    return array.ravel()
