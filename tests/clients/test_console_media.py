"""The console with photos, recordings and chains. Photos are also tried in Firefox."""

import base64
import io
import itertools
import re

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import media, tiny
from tests.support.browser import predict
from tests.support.firefox import running_firefox
from tests.support.pictures import picture, saved
from tests.support.server import error_of, serving, wait_until
from tests.support.yolo import save_yolo

pytestmark = pytest.mark.slow

CHAIN = """
import io, pydantic
from PIL import Image
EXAMPLE = "nothing"

class Parameters(pydantic.BaseModel):
    side: int = 4
    tags: list[str] = []

async def predict(value, models, *, parameters):
    found = (await models["yolo"].predict([value]))[0] if isinstance(value, bytes) else []
    Image.new("RGB", (parameters.side, 2)).save(file := io.BytesIO(), "PNG")
    return {"found": len(found), "tags": parameters.tags, "picture": file.getvalue()}
"""
# Each of the result's nodes that the selector matches: its text, its colour, and its place in shares of the photo.
NODES = """[...document.querySelectorAll("#result %s")].map((node) => {
    const [own, photo] = [node, document.querySelector(".photo img")].map((each) => each.getBoundingClientRect());
    const across = [own.left, own.right].map((x) => (x - photo.left) / photo.width);
    const down = [own.top, own.bottom].map((y) => (y - photo.top) / photo.height);
    const style = getComputedStyle(node);
    return {text: node.textContent, colour: style.backgroundColor, visibility: style.visibility, across, down};
})"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("media")
    save_yolo(folder / "yolo.onnx")
    media.segformer(folder / "segformer")
    media.transcriber(folder / "transcriber")
    tiny.write_model(folder / "chain", "source: chain.py:predict\nuses: [yolo]", chain=CHAIN)
    with serving(folder, "--provider", "cpu", prepared=True, cache=cache) as server:
        yield server


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with running_firefox(tmp_path_factory.mktemp("firefox")) as tab:
        yield tab


@pytest.fixture(params=["page", "firefox"], ids=["chromium", "firefox"])
def tab(request):
    return request.getfixturevalue(request.param)


def text_of(tab, selector):
    return tab.evaluate(f"document.querySelector('{selector}').textContent")


def result_text(tab):
    wait_until(lambda: (text := text_of(tab, "#result")) and "Waiting" not in text)
    return text_of(tab, "#result")


def upload(tab, server, model, file, content):
    file.write_bytes(content)
    tab.goto("about:blank")
    tab.goto(f"{server.url}/#{model}")
    wait_until(lambda: f"/predict/{model}" in text_of(tab, "#curl"))
    tab.set_input_files("input[type=file]", file)
    return result_text(tab)


def drawn(tab, selector):
    """The pixels of an image or a canvas."""
    url = tab.evaluate(f"(node => node.src ?? node.toDataURL())(document.querySelector('{selector}'))")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))), int)


def upright_photo():
    photo = Image.new("RGB", (1600, 800), "blue")
    photo.paste("red", (0, 0, 800, 400))
    return photo


def stored_sideways(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(upright_photo().transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def heic():
    pillow_heif.from_pillow(upright_photo()).save(file := io.BytesIO(), enc_params={"preset": "ultrafast"})
    return file.getvalue()


@pytest.mark.parametrize("kind", ["HEIC", "TIFF", "WEBP", "JPEG"])
def test_boxes_lie_on_the_upright_photo(tab, served, tmp_path, kind):
    content = heic() if kind == "HEIC" else stored_sideways(kind)
    (objects,) = served.http.post("/predict/yolo", content=content).json()["predictions"]
    upload(tab, served, "yolo", tmp_path / f"photo.{kind}", content)
    assert np.abs(drawn(tab, ".photo img") - np.asarray(upright_photo().resize((1280, 640)))).mean() < 3
    places = [[*each["across"], *each["down"]] for each in tab.evaluate(NODES % ".boxes div")]
    expected = [[each["box"][edge] for edge in ("xmin", "xmax", "ymin", "ymax")] for each in objects]
    assert len(objects) == 3
    np.testing.assert_allclose(places[::-1], np.divide(expected, [1600, 1600, 800, 800]), atol=0.01)


def test_the_labels_of_overlapping_boxes_can_be_told_apart(tab, served, tmp_path):
    upload(tab, served, "yolo", tmp_path / "a.png", saved(upright_photo()))
    wait_until(lambda: tab.evaluate("document.querySelector('.boxes small').style.top"))
    labels = tab.evaluate(NODES % ".boxes small")
    assert [(each["text"], each["visibility"]) for each in labels] == [(x, "visible") for x in ("cat", "dog", "cat")]
    for one, other in itertools.combinations(labels, 2):
        assert any(one[way][1] <= other[way][0] or other[way][1] <= one[way][0] for way in ("across", "down"))
        assert one["colour"] != other["colour"]
    assert [each["text"] for each in tab.evaluate(NODES % ".bar")] == ["cat90.0%", "dog70.0%", "cat60.0%"]
    assert [each["colour"] for each in tab.evaluate(NODES % ".fill")] == [each["colour"] for each in labels]


def test_masks_cover_the_photo_in_their_labels_colours(tab, served, tmp_path):
    content = saved(picture((300, 200)))
    (segments,) = served.http.post("/predict/segformer", content=content).json()["predictions"]
    masks = {x["label"]: np.asarray(Image.open(io.BytesIO(base64.b64decode(x["mask"])))) > 0 for x in segments}
    largest_first = sorted(masks.items(), key=lambda each: -each[1].mean())
    assert len(masks) > 1
    upload(tab, served, "segformer", tmp_path / "a.png", content)
    assert [x["text"] for x in tab.evaluate(NODES % ".bar > :first-child")] == [label for label, _ in largest_first]
    overlay = drawn(tab, ".photo canvas")
    for (_, mask), fill in zip(largest_first, tab.evaluate(NODES % ".fill"), strict=True):
        assert {"rgb({}, {}, {})".format(*pixel) for pixel in np.unique(overlay[mask], axis=0)} == {fill["colour"]}
    (canvas,) = tab.evaluate(NODES % "canvas")
    assert [*canvas["across"], *canvas["down"]] == pytest.approx([0, 1, 0, 1], abs=0.01)


@pytest.mark.parametrize("content", [rb"{\rtf1 a}", b"[12:00] started", b""], ids=["rtf", "log", "empty"])
def test_another_kind_of_file_is_not_a_readable_image(tab, served, tmp_path, content):
    assert "not a readable image" in upload(tab, served, "yolo", tmp_path / "a", content)


def test_a_file_that_was_renamed_cannot_be_read(tab, served, tmp_path):
    assert "cat" in upload(tab, served, "yolo", tmp_path / "a.png", saved(upright_photo()))
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    tab.evaluate("document.querySelector('#try').requestSubmit()")
    assert "a.png cannot be read" in result_text(tab)


def test_a_dropped_folder_cannot_be_read(page, served, tmp_path):
    page.goto(f"{served.url}/#yolo")
    page.locator(".drop").wait_for()
    zone = page.locator(".drop").bounding_box()
    drag = {
        "x": zone["x"] + 8,
        "y": zone["y"] + 8,
        "data": {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1},
    }
    devtools = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", drag | {"type": step})
    expect(page.locator("#result")).to_contain_text("cannot be read. It may be a folder")


def test_a_raw_body_that_only_starts_like_json_is_a_file(served):
    for content, headers in ((rb"{\rtf1 a}", {}), (b"[12:00] started", {"Content-Type": "application/octet-stream"})):
        assert "not a readable image" in error_of(
            served.http.post("/predict/yolo", content=content, headers=headers), 415
        )
    assert "not valid JSON" in error_of(served.http.post("/predict/yolo", content=b"{inputs: 1}"), 400)


def test_the_transcript_follows_the_player(page, served, tmp_path):
    upload(page, served, "transcriber", tmp_path / "a.wav", media.sound_file(media.speech(2)))
    line = page.locator(".transcript button").last
    line.click()
    expect(line).to_have_attribute("aria-current", "true")


def test_a_sound_that_the_browser_cannot_play_is_explained(page, served, tmp_path):
    upload(page, served, "transcriber", tmp_path / "a.m4a", media.sound_file(media.speech(1), "ipod", "alac"))
    expect(page.get_by_text("This browser cannot play")).to_be_visible()
    expect(page.locator("audio")).to_be_hidden()
    expect(page.locator(".transcript button").first).to_be_disabled()


def test_a_chain_takes_a_file_and_shows_its_steps(page, served, tmp_path):
    assert '"found": 3' in upload(page, served, "chain", tmp_path / "a.png", saved(upright_photo()))
    expect(page.locator(".steps td")).to_have_text(
        ["yolo", served.status("yolo")["version"], "1", "1", re.compile("ms")]
    )
    page.locator("#facts").get_by_role("link", name="yolo").click()
    expect(page.locator("#name")).to_have_text("yolo")


def test_a_chain_takes_json_and_its_own_parameters(page, served):
    expect(predict(page, served, "chain")).to_contain_text("The chain called no model")
    page.get_by_text("Parameters", exact=True).click()
    result = predict(page, served, "chain", side="7", tags='["a", "b"]')
    expect(result).to_contain_text('"tags": ["a", "b"]')
    expect(result.get_by_alt_text("A picture in the answer")).to_have_js_property("naturalWidth", 7)
    expect(page.locator("#curl")).to_contain_text("/predict/chain?side=7")
