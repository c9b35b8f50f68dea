"""The console as an operator sees it: keys, refusals, reloads, versions, memory and many models."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.pictures import picture, saved
from tests.support.server import COMMAND, error_of, running, serving, wait_until

pytestmark = pytest.mark.slow

ROWS = {"inputs": [[1, 2, 3]]}
KEYS = "ops: {key: operations-key-0123, control: true}\nsearch: {key: search-team-key-0123, models: [m]}"
OPS = {"Authorization": "Bearer operations-key-0123"}
SEARCH = {"Authorization": "Bearer search-team-key-0123"}
VERSIONS = "source: old.onnx\nversions: {v1: {}, v2: {source: new.onnx, %s}}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    tiny.save_scaler(folder / "m/old.onnx")
    tiny.save_scaler(folder / "m/new.onnx", -2)
    tiny.write_model(folder / "m", VERSIONS % "shadow: 1, batching: {max_size: 5}")
    for name, more in (("other", ""), ("rare", "load: on-demand")):
        tiny.write_model(folder / name, f"source: ../m/old.onnx\n{more}")
    return folder


@pytest.fixture(scope="module")
def served(folder, cache, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    flags = ("--provider", "cpu", "--watch", "--keys-file", keys, "--max-model-memory", "2GB")
    with serving(folder, *flags, prepared=True, cache=cache) as server:
        server.http.headers.update(OPS)
        yield server


def unlock(page, server, model):
    page.goto(f"{server.url}/#{model}")
    page.get_by_label("API key").fill(OPS["Authorization"].split()[1])
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text(model)


def cell(page, table, title):
    return page.locator(f'#{table} td[data-title="{title}"]')


def test_requests_that_reach_no_model_are_shown_as_refused(page, served):
    bad = [
        {"json": ROWS | {"model": "m", "input": 1}},
        {"content": b'{"inputs": '},
        {"json": ROWS | {"model": "m"}, "headers": {"Authorization": ""}},
        {"json": ROWS | {"model": "n"}},
    ]

    def half_are_refused():
        for request in bad:
            assert served.http.post("/predict", json=ROWS | {"model": "other"}).is_success
            assert served.http.post("/predict", **request).is_client_error
        return re.search(r"Refused or failed\s+(49|50)\.\d%", page.locator("#server-live").inner_text())

    unlock(page, served, "other")
    wait_until(half_are_refused)
    expect(page.locator("#server-causes")).to_contain_text(re.compile("invalid.*valid key.*unknown model"))
    expect(page.locator("#refused-early")).to_contain_text("refused before they reached any model")


def test_usage_is_shown_by_caller(page, served):
    assert served.http.post("/predict/m", json={"inputs": [[1, 2, 3]] * 7}, headers=SEARCH).is_success
    unlock(page, served, "m")
    row = page.locator("#usage tr", has_text="search")
    expect(row.locator('[data-title="Inputs"]')).to_have_text("7")
    expect(row).to_contain_text("m (7)")


def test_an_unloaded_model_is_loaded_only_by_its_button(page, served):
    unlock(page, served, "rare")
    expect(page.get_by_role("link", name="rare (unloaded)")).to_be_visible()
    expect(page.locator("#server-live strong").first).to_have_text(re.compile(r"\d"))  # which takes two polls
    assert served.status("rare")["state"] == "unloaded"
    page.get_by_role("button", name="Load it now").click()
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#result")).to_contain_text("[[2, 2, 2]]")
    expect(page.locator("#facts")).to_contain_text(re.compile("MB on CPU.*On demand"))
    expect(page.locator("#memory")).to_contain_text(re.compile(r"CPU.* MB of [\d.]+ GB.*rare"))


def test_focus_and_a_selection_outlast_a_refresh(page, served):
    unlock(page, served, "m")
    (link := page.get_by_role("link", name="other", exact=True)).focus()
    cell(page, "served-versions", "Runs on").first.evaluate("node => getSelection().selectAllChildren(node)")
    compared = cell(page, "comparisons", "Inputs")
    before = compared.inner_text()
    wait_until(lambda: served.predict("m", ROWS["inputs"]) and compared.inner_text() != before)
    assert page.evaluate("String(getSelection())") == served.status("m")["runs_on"]
    expect(link).to_be_focused()


def test_each_version_has_its_own_facts(page, served):
    unlock(page, served, "m")
    expect(page.locator("#facts")).to_contain_text("Versionv1")
    page.locator("#facts-version").select_option("v2")
    expect(page.locator("#facts")).to_contain_text(re.compile("Up to 5 rows.*Versionv2"))
    tuning = served.http.get("/models/m?version=v2").json()["tuning"]
    expect(cell(page, "tuner", "Candidate")).to_have_text([each["title"] for each in tuning["candidates"]])


def test_every_figure_is_on_a_phones_screen(page, served):
    page.set_viewport_size({"width": 320, "height": 700})
    unlock(page, served, "m")
    expect(cell(page, "comparisons", "Median latency")).to_be_visible()
    assert page.locator("td").evaluate_all("all => Math.max(...all.map(x => x.getBoundingClientRect().right))") <= 320


def test_a_shadow_that_has_ended_is_marked(page, served, folder):
    unlock(page, served, "m")
    expect(cell(page, "comparisons", "State")).to_have_text("Running")
    tiny.write_model(folder / "m", VERSIONS % "batching: {max_size: 5}")
    expect(cell(page, "comparisons", "State")).to_have_text("Ended")
    skipped = served.http.get("/models/m/comparison").json()["v2"]["skipped"]
    expect(cell(page, "comparisons", "Skipped requests")).to_have_text(f"{skipped:,}")


def test_the_examples_in_docs_come_with_the_key(page, served):
    page.goto(f"{served.url}/docs")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".modal-ux input").fill(OPS["Authorization"].split()[1])
    page.locator(".modal-ux button.authorize").click()
    page.locator(".modal-ux .btn-done").click()
    page.locator('.opblock-summary-path[data-path="/predict/other"]').click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")


def test_a_failed_reload_marks_its_model_in_the_list(page, served, folder):
    unlock(page, served, "m")
    tiny.write_model(folder / "other", "source: gone.onnx")
    expect(page.get_by_role("link", name="other (reload failed)")).to_be_visible()


def test_a_preview_needs_the_key(served):
    photo = saved(picture((90, 61)))
    assert served.http.post("/preview", content=photo).json()["width"] == 90
    assert "key" in error_of(served.http.post("/preview", content=photo, headers={"Authorization": ""}), 401)


def test_the_key_form_gives_way_when_the_server_no_longer_needs_a_key(page, folder, cache):
    arguments = (folder / "m/old.onnx", "--provider", "cpu")
    with serving(*arguments, "--api-key", "sesame", prepared=True, cache=cache) as locked:
        page.goto(locked.url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_have_text("That key is wrong.")
    with running([*COMMAND, "serve", *arguments, "--port", locked.url.rpartition(":")[2]], cache=cache):
        expect(page.locator("#curl")).to_contain_text(re.compile(r"/predict/old' -d"))
        expect(page.locator("#notice")).to_be_hidden()
        expect(page.get_by_label("API key")).to_be_hidden()


def test_a_thousand_models_can_be_searched(page, served):
    listing = served.http.get("/models").json()
    unloaded = {"state": "unloaded", "versions": {}, "error": None}
    listing["models"] = [unloaded | {"name": f"shop-{number:03}"} for number in range(1000)]
    listing["models"][900] |= {"state": "failed", "error": "no such file"}
    listing["warnings"] = [{"message": "the <b>disk</b> is nearly full", "last_seen": "2026-01-01T00:00:00Z"}]
    page.route("**/models", lambda route: route.fulfill(json=listing))
    page.goto(f"{served.url}/#shop-500")
    links = page.locator("#models a")
    expect(links).to_have_count(30)
    expect(links).to_contain_text(["shop-500", "shop-900 (failed)"])
    expect(page.locator("#listed")).to_have_text("Showing 30 of 1,000 models: 999 unloaded, 1 failed.")
    expect(page.locator("#log")).to_contain_text("the <b>disk</b> is nearly full")
    page.get_by_label("Filter the models").fill("-777")
    expect(links).to_have_text(["shop-777 (unloaded)"])
    links.click()
    expect(page.locator("#name")).to_have_text("shop-777")
