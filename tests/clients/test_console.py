"""The console and /docs, in headless Chromium."""

import base64
import json
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import tiny
from tests.support.server import serving, wait_until
from tests.test_precision import DENSE, MANY_ROWS, write

MARKUP = '🙂 the <img src=x> dog\'s "$HOME" was 🙂 a bad film'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Fails its test after a script error, a breach of the page's own policy, or a request to another host."""
    page, problems = browser.new_page(permissions=["clipboard-read"]), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    page.route(
        re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: (problems.append(route.request.url), route.abort())
    )
    yield page
    page.close()
    assert not problems


def predict(page, server, model, **fields):
    page.goto(f"{server.url}/#{model}")
    expect(page.locator("#curl")).to_contain_text(f"/predict/{model}'")
    for label, text in fields.items():
        page.get_by_role("textbox", name=re.compile(f"^{label}")).fill(text)
    page.get_by_role("button", name="Predict").click()
    return page.locator("#result")


def test_scores_are_bars_and_the_copied_curl_line_works(page, server):
    expected = server.predict("bert", MARKUP)
    bars = predict(page, server, "bert", Text=MARKUP).locator(".bar")
    expect(bars).to_have_text([f"{each['label']}{each['score']:.1%}" for each in expected[0]])
    page.get_by_role("button", name="Copy").click()
    line = page.evaluate("navigator.clipboard.readText()")
    assert json.loads(subprocess.run(line, shell=True, capture_output=True).stdout)["predictions"] == expected


def test_entities_and_answers_are_highlighted_as_text(page, server):
    entities = server.predict("tagger", MARKUP)[0]
    assert "<b>" in [each["label"] for each in entities]
    result = predict(page, server, "tagger", Text=MARKUP)
    expect(result.locator("mark span")).to_have_text([each["word"] for each in entities])
    expect(result.locator("mark small")).to_contain_text([each["label"] for each in entities])
    assert not result.locator("img, b").count()
    answer = server.predict("answerer", {"question": "a", "context": MARKUP})[0]["answer"]
    expect(predict(page, server, "answerer", Question="a", Context=MARKUP).locator("mark span")).to_have_text(answer)


def test_a_dropped_photo(page, server):
    photo = server.status("resnet")["example"]
    page.goto(f"{server.url}/#resnet")
    make = (
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.png')); return d }"
    )
    page.locator(".drop").dispatch_event(
        "drop", {"dataTransfer": page.evaluate_handle(make, list(base64.b64decode(photo)))}
    )
    expect(page.locator(".bar")).to_contain_text([each["label"] for each in server.predict("resnet", photo)[0]])
    expect(page.locator("#curl")).to_contain_text("--data-binary '@a.png'")


def test_tensors_embeddings_hooks_and_errors(page, server):
    expect(predict(page, server, "double", Inputs="[[1, 2, 3]]")).to_contain_text("[[2, 4, 6]]")
    expect(predict(page, server, "double", Inputs="[[1]]")).to_contain_text("must have [3]")
    expect(predict(page, server, "embedder")).to_contain_text("12 dimensions")
    expect(predict(page, server, "hooked")).to_contain_text('"girth": 12')
    page.get_by_role("link", name="headless (failed)").click()
    expect(page.locator("#state")).to_contain_text("no weights for classifier")


def test_the_default_models_facts_and_live_figures(page, server):
    page.goto(server.url)
    expect(page.locator("#facts")).to_contain_text(re.compile(r"cpu CPU fp32.*PyTorch.* within \d"))
    expect(page.locator("#tuner .winner")).to_contain_text(server.status("bert")["tuning"]["candidates"][0]["verdict"])
    figures = page.locator("#live strong")
    wait_until(lambda: server.predict("bert", "good") and figures.nth(2).inner_text() == "1")
    assert all(float(figures.nth(index).inner_text()) > 0 for index in (0, 1))


def test_the_winner_with_a_second_pass_is_told_from_the_same_without(page, tmp_path, cache):
    write(tmp_path / "m", DENSE, "precision: int8\naccuracy: {same_label: 0.998}", MANY_ROWS)
    with serving(tmp_path / "m", prepared=True, cache=cache) as server:
        page.goto(server.url)
        expect(page.locator("#tuner .winner")).to_contain_text(re.compile("int8 with a second pass.*chosen"))
        expect(page.locator("#facts")).to_contain_text(re.compile("rows run again in fp32.*scores within"))


def test_the_key_and_a_prediction_by_keyboard_on_a_narrow_screen(page, tmp_path, cache):
    model = tiny.save_scaler(tmp_path / "a <i> & é.onnx")
    with serving(model, "--api-key", "sesame", "--provider", "cpu", cache=cache) as locked:
        page.set_viewport_size({"width": 340, "height": 700})
        page.goto(locked.url)
        for key, outcome in (("wrong", "That key is wrong"), ("sesame", "$ORTSERVE_API_KEY")):
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
            expect(page.locator("body")).to_contain_text(outcome)
        expect(page.locator("#name")).to_have_text(model.stem)
        page.keyboard.press("Tab")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#result")).to_contain_text("[[2, 2, 2]]")
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        assert "sesame" not in page.locator("body").inner_text()


def test_versions_are_shown_with_their_traffic_and_comparison(page, tmp_path, cache):
    for name, factor in (("old", 2), ("new", -2)):
        tiny.save_scaler(tmp_path / f"m/{name}.onnx", factor)
    config = "source: old.onnx\nversions: {v1: {}, v2: {source: new.onnx, shadow: 1}}"
    with serving(tiny.write_model(tmp_path / "m", config), "--provider", "cpu", prepared=True, cache=cache) as server:
        server.predict("m", [[0, 0, 0], [0, 0, 0], [0, 0, 0], [1, 2, 3]])
        page.goto(server.url)
        expect(page.locator("#comparisons td")).to_contain_text(["v2 against v1", "75.0%", "4", "0", "ms against"])
        expect(page.locator("#served-versions td")).to_contain_text(["v1", "100.0%", "v2", "0.0%, and shadows 100.0%"])
        answers, _, errors = (page.locator("#served-versions tr").nth(2).locator("td").nth(n) for n in (3, 4, 5))
        wait_until(
            lambda: (
                server.http.post("/predict?version=v2", json={"inputs": [[1]]})
                and errors.inner_text() not in "0\N{EN DASH}"
            )
        )
        expect(answers).to_have_text("0")


def test_docs_need_no_other_host(page, server):
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/v1/embeddings")).to_be_visible()
