import base64
import io

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps

from tests.support.pictures import picture, saved, scores
from tests.support.server import error_of


@pytest.fixture(scope="module")
def expected(zoo):
    pipeline = transformers.pipeline("image-classification", str(zoo / "resnet"), device="cpu")
    return lambda image, top_k=5: pytest.approx(scores(pipeline(image, top_k=top_k)), abs=1e-5)


def send(server, data, **headers):
    response = server.http.post("/predict/resnet", content=data, headers=headers)
    assert response.status_code == 200, response.text
    return scores(response.json()["predictions"][0])


@pytest.mark.parametrize("size", [(90, 61), (33, 200), (40, 40), (1, 1)])
def test_a_raw_body_gets_the_pipelines_answer(server, expected, size):
    assert send(server, saved(picture(size))) == expected(picture(size))
    assert send(server, saved(picture(size, seed=1))) != expected(picture(size))


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "application/json", "image/jpeg"])
def test_the_content_decides_and_not_the_header(server, expected, content_type):
    assert send(server, saved(picture()), **{"Content-Type": content_type}) == expected(picture())


def test_multipart_takes_several_files_and_parameters_in_the_query(server, expected):
    files = [("file", (f"{seed}.png", saved(picture(seed=seed)))) for seed in (1, 2)]
    answer = server.http.post("/predict?model=resnet&top_k=2", files=files).json()
    assert list(map(scores, answer["predictions"])) == [expected(picture(seed=seed), top_k=2) for seed in (1, 2)]


def test_base64_in_its_usual_spellings(server, expected):
    data = saved(picture())
    plain = base64.b64encode(data).decode()
    spellings = [
        plain,
        f"data:image/png;base64,{plain}",
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    assert list(map(scores, server.predict("resnet", spellings))) == [expected(picture())] * 4


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(9))
def test_a_rotated_photo_is_read_upright(server, expected, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(picture(), kind, exif=exif)
    assert send(server, data) == expected(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_sloppy_metadata_does_not_spoil_a_photo(server, expected):
    assert send(server, saved(picture(), "WEBP", lossless=True, exif=b"Exif\0\0junk")) == expected(picture())


def test_multipart_that_is_cut_short_is_refused(server):
    whole = server.http.build_request("POST", "/predict/resnet", files=[("file", ("a", saved(picture())))] * 2)
    headers = {"Content-Type": whole.headers["Content-Type"]}
    assert "cut short" in error_of(server.http.post(whole.url, content=whole.read()[:-200], headers=headers), 400)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("1", "PNG"), ("P", "GIF"), ("LA", "PNG"), ("RGBA", "WEBP"), ("CMYK", "JPEG"), ("RGB", "BMP")],
)
def test_other_modes_get_the_answer_of_their_rgb_form(server, expected, mode, kind):
    data = saved(picture().convert(mode), kind)
    assert send(server, data) == expected(Image.open(io.BytesIO(data)).convert("RGB"))


def test_sixteen_bit_grey_is_scaled_and_not_clipped(server, expected):
    grey = picture().convert("L")
    assert send(server, saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))) == expected(grey)


def test_a_multi_picture_jpeg_is_read_as_its_first_picture(server, expected):
    data = saved(picture(), "MPO", save_all=True, append_images=[picture(seed=1)])
    assert send(server, data) == expected(Image.open(io.BytesIO(data)).convert("RGB"))


def test_a_thin_strip_is_answered_without_being_enlarged_whole(server, expected):
    assert send(server, saved(Image.new("RGB", (2_000_000, 1), "teal"))) == expected(Image.new("RGB", (9, 9), "teal"))


def test_what_is_not_an_image_is_refused_with_the_cause(server):
    assert "never fetched" in error_of(server.post("resnet", f"{server.url}/cat.png"), 422)
    assert "base64" in error_of(server.post("resnet", "cat.png"), 422)
    assert "not a readable image" in error_of(server.post("resnet", base64.b64encode(b"hello").decode()), 422)
    assert "damaged" in error_of(server.http.post("/predict/resnet", content=saved(picture())[:300]), 422)
    assert "takes JSON" in error_of(server.http.post("/predict/bert", content=saved(picture())), 415)
    huge = saved(Image.new("1", (12_000, 12_000)))
    assert "pixels" in error_of(server.http.post("/predict/resnet", content=huge), 413)
