"""POST /preview: a photo as the models see it. Browsers cannot show every format, and leave some of them sideways."""

import base64
import io
from typing import NoReturn

import orjson

from ortserve.pipeline.call import Result
from ortserve.tasks.common.image import open_upright_rgb
from ortserve.web.errors import Reply
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest

_LONGEST_SIDE = 1280


class Preview(Endpoint[None]):
    """For the console: the upright size of the image in the body, and a small copy of it as a data URL."""

    paths = ()
    unlisted_paths = ("/preview",)

    def is_quick(self, request: HttpRequest) -> bool:
        return False  # a small file may be a huge image

    def read(self, request: HttpRequest) -> Reply:
        image = open_upright_rgb(request.body, self.settings.max_image_pixels)
        width, height = image.size
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        image.info.clear()  # Pillow would copy a comment of any length, and fail on a long one
        image.save(file := io.BytesIO(), "JPEG", quality=88)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        request.memory.grow(len(url))
        return Reply(orjson.dumps({"width": width, "height": height, "url": url}))

    def write(self, result: Result, asked: None, dumps: Dumps) -> NoReturn:
        raise NotImplementedError
