import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.page.relay import relay_to
from tests.page.visitor import RECORD_EXCHANGES, Visitor

PATIENCE_MS = 60_000
# Chromium's own lines about what a test has refused to the page.
STATUS_REPORT = "Failed to load resource: the server responded with a status of"
REPORTS = {
    "clipboard": "Permissions policy violation: The Clipboard API has been blocked",
    "network": "Failed to load resource: net::",
}


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "The page's tests need chromium on PATH."
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser, toy_server):
    """Opens the page. Any console error, exception, dialog or request to another host fails the test."""
    contexts, problems = [], []

    def open_page(url=toy_server.url, *, routes=None, refused=(), paced=False, **options):
        """`refused` lists the HTTP statuses that the test means to cause, or keys of `REPORTS`."""
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(RECORD_EXCHANGES)
        page = context.new_page()
        expected = tuple(REPORTS.get(what, f"{STATUS_REPORT} {what}") for what in refused)
        local = ("http://127.0.0.1:", "http://localhost:", "blob:")
        page.on("console", lambda m: m.type != "error" or m.text.startswith(expected) or problems.append(m.text))
        page.on("request", lambda request: request.url.startswith(local) or problems.append(request.url))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        for pattern, handler in (routes or {}).items():
            page.route(pattern, handler)
        page.goto(url)
        if not paced:
            page.evaluate("document.getElementById('real-time').checked = true")
        return Visitor(page)

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture
def visitor(visit):
    return visit()


@pytest.fixture
def relay(toy_server):
    with relay_to(toy_server.url) as relay:
        yield relay
