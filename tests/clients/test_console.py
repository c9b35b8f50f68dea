"""The console and /docs, in headless Chromium."""

import base64
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.browser import copied, predict
from tests.support.networks import DENSE, MANY_ROWS, write
from tests.support.server import COMMAND, running, serving, wait_until

MARKUP = '🙂 the <img src=x> dog\'s "$HOME" was 🙂 a bad film'


def shell(command, **variables):
    return subprocess.run("bash", input=command, env=os.environ | variables, capture_output=True, text=True, timeout=60)


def tile(page, title):
    return page.locator("#live > div", has_text=title).locator("strong")


def test_scores_are_bars_and_the_copied_curl_line_works(page, server):
    expected = server.predict("bert", MARKUP)
    bars = predict(page, server, "bert", Text=MARKUP).locator(".bar")
    expect(bars).to_have_text([f"{each['label']}{each['score']:.1%}" for each in expected[0]])
    assert json.loads(shell(copied(page)).stdout)["predictions"] == expected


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
    expect(page.locator("#facts")).to_contain_text(re.compile(r"ONNX Runtime on the CPU, FP32.*PyTorch.* within \d"))
    expect(page.locator("#tuner .winner")).to_contain_text(server.status("bert")["tuning"]["candidates"][0]["verdict"])
    wait_until(lambda: server.predict("bert", "good") and tile(page, "Batch size").inner_text() == "1")
    assert all(float(tile(page, title).inner_text()) > 0 for title in ("Answers/s", "Answer time"))


def test_the_winner_with_a_second_pass_is_told_from_the_same_without(page, tmp_path, cache):
    write(tmp_path / "m", DENSE, "precision: int8\naccuracy: {same_label: 0.998}", MANY_ROWS)
    with serving(tmp_path / "m", prepared=True, cache=cache) as server:
        page.goto(server.url)
        expect(page.locator("#tuner .winner")).to_contain_text(re.compile("INT8, with a second pass.*chosen"))
        expect(page.locator("#facts")).to_contain_text(re.compile("rows run again in FP32.*scores within"))


@pytest.mark.slow
def test_the_key_and_a_prediction_by_keyboard_on_a_narrow_screen(page, tmp_path, cache):
    model = tiny.save_scaler(tmp_path / "a <i> & é.onnx")
    with serving(model, "--api-key", "sesame", "--provider", "cpu", cache=cache) as locked:
        page.set_viewport_size({"width": 320, "height": 700})
        page.goto(locked.url)
        for key, outcome in (("wrong", "That key is wrong"), ("sesame", "${ORTSERVE_API_KEY")):
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
            expect(page.locator("body")).to_contain_text(outcome)
        expect(page.locator("#name")).to_have_text(model.stem)
        page.keyboard.press("Tab")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#result")).to_contain_text("[[2, 2, 2]]")
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
        command = copied(page)
        assert "sesame" not in page.locator("body").inner_text() + command
        assert "set it to your API key" in shell(command).stderr
        for done in (shell(command, ORTSERVE_API_KEY="sesame"), shell(copied(page, "Copy with my key"))):
            assert json.loads(done.stdout)["predictions"] == [[2, 2, 2]]


@pytest.mark.slow
def test_versions_are_shown_with_their_traffic_and_comparison(page, tmp_path, cache):
    for name, factor in (("old", 2), ("new", -2)):
        tiny.save_scaler(tmp_path / f"m/{name}.onnx", factor)
    config = "source: old.onnx\nversions: {v1: {}, v2: {source: new.onnx, shadow: 1}}"
    with serving(tiny.write_model(tmp_path / "m", config), "--provider", "cpu", prepared=True, cache=cache) as server:
        server.predict("m", [[0, 0, 0], [0, 0, 0], [0, 0, 0], [1, 2, 3]])
        page.goto(server.url)
        expect(page.locator("#comparisons td")).to_contain_text(
            ["v2 against v1", "Running", "75.0%", "4", "0", "ms against"]
        )
        expect(page.locator("#served-versions td")).to_contain_text(["v1", "100.0%", "v2", "0.0%, and shadows 100.0%"])
        answers, _, errors = (page.locator("#served-versions tr").nth(2).locator("td").nth(n) for n in (3, 4, 5))
        wait_until(
            lambda: server.http.post("/predict?version=v2", json={"inputs": [[1]]}) and errors.inner_text() == "100.0%"
        )
        expect(answers).to_have_text("0")


def test_the_digits_example_is_a_seven_and_the_tensors_are_named(page, server):
    expect(predict(page, server, "digits").locator(".headline")).to_contain_text("is at index 7")
    expect(page.locator("#fields")).to_contain_text(re.compile(r"x: float32 \[64\], and gives \w+: float32 \[10\]"))


def test_json_is_judged_and_shown_exactly(page, server):
    expect(predict(page, server, "double", Inputs="[[1,2,,3]]")).to_contain_text("line 1 column 7")
    expect(predict(page, server, "double", Inputs="[\n[1,2,,3]]")).to_contain_text("line 2 column 6")
    expect(predict(page, server, "echo", Inputs=f"[[{2**53 + 1}, -{2**62}]]")).to_contain_text(
        f"[[{2**53 + 1}, -{2**62}]]"
    )


def test_a_reranker_orders_documents_and_an_embedder_compares_texts(page, server):
    texts = ["a good film", "the dog", "we"]
    scores = [x[0]["score"] for x in server.predict("ranker", [{"text": "a dog", "text_pair": each} for each in texts])]
    bars = predict(page, server, "ranker", Query="a dog", Documents="\n\n".join(texts)).locator(".bar")
    expect(bars).to_contain_text([text for _, text in sorted(zip(scores, texts, strict=True), reverse=True)])
    vectors = np.array(server.predict("embedder", texts))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cells = predict(page, server, "embedder", Texts="\n".join(texts)).locator(".shaded")
    expect(cells).to_have_text([f"{each:.2f}" for each in (vectors @ vectors.T).ravel()])


@pytest.mark.slow
def test_weak_matches_have_ranks_and_scores_that_differ(page, server):
    scores = [1.2e-5, 1.20004e-5, 3e-4, 0.00041]
    answer = {"version": "1", "truncated": [], "predictions": [[{"label": "LABEL_0", "score": x}] for x in scores]}
    page.route("**/predict/ranker", lambda route: route.fulfill(json=answer))
    bars = predict(page, server, "ranker", Documents="a\nb\nc\nd").locator(".bar")
    expect(bars).to_have_text(["1. d0.000410000", "2. c0.000300000", "3. b1.20004e-5", "4. a1.20000e-5"])
    expect(predict(page, server, "ranker", Documents=" ")).to_have_text("Give at least one document to rank.")


@pytest.mark.slow
@pytest.mark.parametrize("lines", [3, 35])
def test_every_embedded_text_has_its_score_in_view(page, server, lines):
    page.set_viewport_size({"width": 320, "height": 700})
    texts = ["https://example.org/" + "x" * 200, *("good " * count + "film" for count in range(lines - 1))]
    result = predict(page, server, "embedder", Texts="\n".join(texts))
    scores = result.locator(".bar > :last-child, td:last-child .shaded")
    expect(scores).to_have_count(lines)
    assert scores.evaluate_all("all => Math.max(...all.map(x => x.getBoundingClientRect().right))") <= 320


def test_on_a_narrow_screen_an_answer_is_stated_first_and_labels_stay_whole(page, server):
    page.set_viewport_size({"width": 320, "height": 700})
    asked = {"question": "a", "context": "the meal was good and the film was bad " * 200}
    result = predict(page, server, "answerer", Question=asked["question"], Context=asked["context"])
    expect(result.locator(".headline")).to_have_text(server.predict("answerer", asked)[0]["answer"])
    assert result.bounding_box()["height"] < 500
    label = predict(page, server, "ranker", Documents="Uncharacteristically").locator(".bar > span").first
    expect(label).to_have_text("1. Uncharacteristically")
    assert label.bounding_box()["height"] < 30
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


@pytest.mark.slow
def test_the_command_for_a_large_tensor_runs(page, tmp_path, cache):
    graph = "g (float[N, 60000] x) => (float[N, 1] y) <int64[1] a = {1}> { y = ReduceMax(x, a) }"
    with serving(tiny.save_onnx(tmp_path / "m.onnx", graph), "--provider", "cpu", prepared=True, cache=cache) as server:
        predict(page, server, "m")
        for command in (copied(page), server.wait_for_log("curl .*")[0]):
            assert (len(command) < 300, json.loads(shell(command).stdout)["predictions"]) == (True, [[1]])
        page.get_by_role("textbox").evaluate("area => { area.value = area.value.replace('1', '7') }")
        assert json.loads(shell(copied(page)).stdout)["predictions"] == [[7]]


@pytest.mark.slow
def test_a_slow_failing_paused_or_restarted_server_is_shown_as_it_is(page, tmp_path, cache):
    hooks = "import time\nEXAMPLE = 0\n\ndef encode(seconds):\n    time.sleep(seconds)\n    return [seconds, 0, 0]"
    model = tiny.write_model(
        tiny.save_scaler(tmp_path / "m/m.onnx").parent, "source: m.onnx\nprovider: cpu", hooks=hooks
    )
    field, edited = page.get_by_role("textbox"), page.locator("#edited")
    with serving(tmp_path, "--watch", prepared=True, cache=cache) as server:
        page.goto(server.url)
        page.get_by_role("button", name="Predict").click()
        expect(result := page.locator("#result")).to_contain_text("[[0, 0, 0]]")
        field.fill("[1]")
        expect(edited).to_contain_text("The input has changed")
        page.get_by_role("button", name="Predict").click()
        assert (result.inner_text(), edited.is_hidden()) == ("Waiting for the answer…", True)
        expect(result).to_contain_text("[[2, 0, 0]]")

        def mostly_refused():
            with ThreadPoolExecutor(10) as pool:
                list(pool.map(lambda each: server.post("m", each), [1, *["bad"] * 9]))
            shown = page.locator("#details").inner_text()
            return re.search(r"Answer time, ms\s+1,\d{3}\s.*[89]\d\.\d% refused as invalid", shown, re.DOTALL)

        wait_until(mostly_refused)

        server.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#notice")).to_contain_text("does not answer. What you see is from")
            expect(tile(page, "Answers/s")).to_have_text("\N{EN DASH}")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#notice")).to_be_hidden()

        field.fill("[0.25] and more")
        tiny.write_model(tmp_path / "a", "source: ../m/m.onnx\nprovider: cpu\ndefault: true")
        expect(page.get_by_role("link", name="a", exact=True)).to_be_visible(timeout=120_000)
        tiny.write_model(model, "source: gone.onnx")
        expect(page.locator("#state.warning")).to_contain_text(re.compile("The old version .* still serves.*gone.onnx"))
    expect(page.locator("#notice")).to_contain_text("does not answer")
    tiny.write_model(model, "source: m.onnx\nprovider: cpu")
    with running([*COMMAND, "serve", tmp_path, "--port", server.url.rpartition(":")[2]], cache=cache):
        expect(page.locator("#notice")).to_be_hidden()
        expect(page.locator("#details")).to_be_visible()
        assert (page.locator("#name").inner_text(), field.input_value()) == ("m", "[0.25] and more")


@pytest.mark.parametrize("path", ["/predict/{model}", "/predict/digits", "/v2/models/{model}/infer"])
@pytest.mark.slow
def test_an_example_in_docs_runs_as_it_is_offered(page, server, path):
    page.goto(f"{server.url}/docs")
    page.locator(f'.opblock-summary-path[data-path="{path}"]').click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
