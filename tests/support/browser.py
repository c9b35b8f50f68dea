"""Headless Chromium, for the console and /docs."""

import re
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Fails its test after a script error, a breach of the page's own policy, or a request to another host."""
    page, problems = browser.new_page(permissions=["clipboard-read"], ignore_https_errors=True), []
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
    page.locator("#curl", has_text=f"/predict/{model}'").wait_for()
    for label, text in fields.items():
        page.get_by_role("textbox", name=re.compile(f"^{label}")).fill(text)
    page.get_by_role("button", name="Predict", exact=True).click()
    return page.locator("#result")


def copied(page, button="Copy"):
    page.get_by_role("button", name=button, exact=True).click()
    return page.evaluate("navigator.clipboard.readText()")
