import pytest

from support.browser import WIDE, sign_in
from support.processes import need

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    # Here, as the tests without a browser should not wait for it.
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a sidecar's page. No script may fail or log, and nothing may be loaded from elsewhere."""
    faults = []
    with browser.new_context(viewport=WIDE) as context:
        context.set_default_timeout(60_000)

        def open_page(sidecar, fragment="", token=None):
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(error.stack))
            page.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
            page.on("request", lambda request: request.url.startswith(sidecar.url) or faults.append(request.url))
            page.on("response", lambda reply: reply.status == 500 and faults.append(reply.url))
            page.goto(sidecar.url + fragment)
            if token:
                sign_in(page, token)
            return page

        yield open_page
    assert faults == []
