"""Models whose processors pad or normalise twice, and segmentation, against transformers' pipelines."""

import base64
import io

import numpy as np
import pytest
import transformers
from PIL import Image

import ortserve
from tests.support import media
from tests.support.pictures import picture, saved, scores

pytestmark = pytest.mark.usefixtures("own_cache")

IMAGES = [picture((200, 75), 1), picture((61, 130), 2)]


def both(folder, task, **parameters):
    with ortserve.load(folder, provider="cpu") as model:
        assert model._runner.version.execution.nodes["cpu"]
        ours = model.predict(list(map(saved, IMAGES)), **parameters)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pipeline = transformers.pipeline(task, str(folder), image_processor=processor)
    return zip(ours, [pipeline(image, **parameters) for image in IMAGES], strict=True)


def test_efficientnet(tmp_path):
    for ours, theirs in both(media.efficientnet(tmp_path), "image-classification"):
        assert scores(ours) == pytest.approx(scores(theirs), abs=1e-4)


def test_detr_with_max_height_and_pad_size(tmp_path):
    for ours, theirs in both(media.padded_detr(tmp_path), "object-detection", threshold=0.0):
        assert len(ours) == 6
        for one, other in zip(ours, theirs, strict=True):
            assert one == other | {
                "score": pytest.approx(other["score"], abs=1e-4),
                "box": pytest.approx(other["box"], abs=1),
            }


def test_segformer(tmp_path):
    for ours, theirs in both(media.segformer(tmp_path), "image-segmentation"):
        assert [each["label"] for each in ours] == [each["label"] for each in theirs]
        assert len(ours) > 1
        for one, other in zip(ours, theirs, strict=True):
            mask = Image.open(io.BytesIO(base64.b64decode(one["mask"])))
            assert np.mean(np.asarray(mask) != np.asarray(other["mask"])) < 1e-3
