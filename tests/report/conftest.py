"""Headless Chromium for the tests of reports."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import byrote


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-background-networking"])


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens a report in a 400-pixel viewport, and asserts that it fits.

    The teardown asserts that no page made a request or logged an error during the test.
    """
    pages, requests, messages = [], [], []
    page_url = (tmp_path / "out/report.html").as_uri()

    def open_report(result, **page_options):
        byrote.save_result(result, tmp_path / "out", overwrite=True)
        pages.append(page := browser.new_page(viewport={"width": 400, "height": 800}, offline=True, **page_options))
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error.message))
        page.goto(page_url)
        page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        return page

    yield open_report
    for page in pages:
        page.close()
    assert ([url for url in requests if not url.startswith("data:")], messages) == ([page_url] * len(pages), [])
