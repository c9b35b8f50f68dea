"""YOLO files, masks, and the image processors of transformers."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ortserve
from ortserve.builder.sample_media import probe_images
from ortserve.builder.tasks._images import recipe_like
from ortserve.tasks.common.letterbox import Letterbox
from ortserve.tasks.image_segmentation import best_labels
from tests.support import tiny
from tests.support.pictures import picture, saved
from tests.support.yolo import save_yolo

pytestmark = pytest.mark.usefixtures("own_cache")

SIZES = ((320, 240), (61, 90), (50, 50), (333, 41))
PADDED = {"size": {"max_height": 64, "max_width": 80}, "do_pad": True, "pad_size": {"height": 64, "width": 80}}


def resized(values, size):
    return torch.nn.functional.interpolate(torch.tensor(values)[None].float(), size, mode="bilinear")[0].numpy()


@pytest.mark.parametrize("kind", ["v8", "v5", "ranked"])
def test_a_yolo_file_gives_boxes_in_the_upright_photos_pixels(tmp_path, kind):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    photos = [saved(Image.new("RGB", (640, 320), "red")), saved(Image.new("RGB", (320, 640), "red"), exif=sideways)]
    cat = {"xmin": 120, "ymin": 80, "xmax": 280, "ymax": 200}
    expected = [
        ("cat", 0.9, cat),
        ("dog", 0.7, cat | {"xmin": 130, "xmax": 290}),
        ("cat", 0.6, {"xmin": 500, "ymin": 90, "xmax": 640, "ymax": 320}),
    ]
    with ortserve.load(save_yolo(tmp_path / "best.onnx", kind), provider="cpu") as model:
        assert model._runner.version.execution.nodes["cpu"]
        for found in model.predict(photos):
            assert [(each["label"], round(each["score"], 4), each["box"]) for each in found] == expected
        assert len(model.predict(photos[0], threshold=0.25)[0]) == 4
        assert model.predict(saved(Image.new("RGB", (9, 9), "blue"))) == [[]]


def test_a_yolo_file_with_hooks_still_takes_tensors(tmp_path):
    save_yolo(tmp_path / "best.onnx")
    with ortserve.load(tiny.write_model(tmp_path, "source: best.onnx\nprovider: cpu", hooks="decode = len")) as model:
        assert model.predict([np.zeros((3, 64, 64), np.float32)]) == [6]


@pytest.mark.parametrize(("size", "inner", "corner"), [((700, 331), (30, 64), (17, 0)), ((9, 20), (64, 29), (0, 17))])
def test_a_letterbox_is_resized_without_smoothing(size, inner, corner):
    photo = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    expected = np.full((3, 64, 64), 114.0)
    expected[:, corner[0] :, corner[1] :][:, : inner[0], : inner[1]] = resized(photo.transpose(2, 0, 1), inner)
    np.testing.assert_allclose(Letterbox((64, 64), size[::-1]).pixels(Image.fromarray(photo)), expected, atol=0.52)


@given(st.lists(st.integers(1, 9), min_size=3, max_size=3), st.tuples(st.integers(1, 40), st.integers(1, 40)))
def test_each_pixel_gets_the_label_that_is_best_after_resizing(shape, size):
    scores = np.random.default_rng(0).standard_normal(shape, np.float32)
    large = resized(scores, size)
    np.testing.assert_allclose(
        np.take_along_axis(large, best_labels(scores, *size)[None], 0)[0], large.max(0), atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("EfficientNet", "MobileViT", "Perceiver", "Segformer", "DPT", "Levit", "PoolFormer")),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
        ("TextNet", {"size": {"shortest_edge": 50}}),
        ("Donut", {"size": {"height": 100, "width": 75}}),
        ("Segformer", {"do_resize": False}),
        *((name, PADDED) for name in ("Detr", "ConditionalDetr", "DeformableDetr", "RTDetr", "Yolos")),
        ("Detr", {"size": PADDED["size"]}),
    ],
)
def test_stock_processors_give_the_same_pixels(name, options):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**options)
    recipe = recipe_like(processor, probe_images(None), may_pad=True)
    for image in map(picture, SIZES):
        np.testing.assert_allclose(recipe.apply(image), processor(image)["pixel_values"][0], atol=1e-5)


def masks_of(prediction):
    return {x["label"]: np.asarray(Image.open(io.BytesIO(base64.b64decode(x["mask"])))) for x in prediction}


@pytest.mark.parametrize(
    ("last", "labels", "expected"),
    [
        ("Identity(pixels)", ["red", "green", "blue"], ("red", "blue")),
        ("Conv(pixels, blueness)", ["sea"], ("background", "sea")),
        ("Sigmoid(logit)", None, ("0", "1")),
    ],
)
def test_your_own_segmenter_gives_masks_of_the_photos_size(tmp_path, last, labels, expected):
    nodes = f"""blueness = Constant<value = float[1, 3, 1, 1] {{-4, 0, 4}}>()  logit = Conv(pixels, blueness)
        y = {last}"""
    file = tiny.save_onnx(tmp_path / "m.onnx", f"g (float[N, 3, H, W] pixels) => (float[N, C, H, W] y) {{ {nodes} }}")
    photo = Image.new("RGB", (120, 40), "red")
    photo.paste("blue", (30, 0, 120, 40))
    keys = {"image": {"resize": 20, "mean": [0.5] * 3, "std": [0.5] * 3}, "labels": labels, "provider": "cpu"}
    with ortserve.load(file, task="image-segmentation", **keys) as model:
        masks = masks_of(model.predict(saved(photo))[0])
    is_left = np.broadcast_to(np.arange(120) < 30, (40, 120))
    np.testing.assert_equal(masks, dict(zip(expected, (is_left * 255, ~is_left * 255), strict=True)))
