"""Drives a browser. Each page that it opens must stay free of errors and of outside requests.

The browser is Chromium, or with AIOTUNE_BROWSER=firefox, the system's Firefox. That needs
`playwright<1.64`, as later ones send a WebDriver BiDi command that Firefox 157 does not know.
"""

import contextlib
import os
import shutil

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
FIREFOX = next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))), None)
IS_FIREFOX = os.environ.get("AIOTUNE_BROWSER") == "firefox"
# With no names resolved, Firefox reaches only the addresses that the tests give it.
PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}
TIMEOUT_MS = 30_000


@contextlib.contextmanager
def _playwright():
    """While this is open its thread has an event loop, so no async test may run."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright


@contextlib.contextmanager
def chromium():
    with _playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@contextlib.contextmanager
def firefox():
    assert FIREFOX, "there is no firefox on the PATH"
    with _playwright() as playwright:
        yield playwright.firefox.launch(
            channel="moz-firefox", executable_path=FIREFOX, firefox_user_prefs=PREFERENCES
        )


def browser_fixture():
    import pytest

    @pytest.fixture(scope="module")
    def browser():
        if CHROMIUM is None and not IS_FIREFOX:
            pytest.skip("there is no chromium on the PATH")
        with firefox() if IS_FIREFOX else chromium() as browser:
            yield browser

    return browser


@contextlib.contextmanager
def visit(browser, url, *, within=None, **options):
    """Open `url`. The page may request only addresses that start with `within`, or else `url`."""
    faults = []

    def filter_request(route):
        if route.request.url.startswith(within or url):
            route.continue_()
        else:
            faults.append(f"it asked for {route.request.url}")
            route.abort()

    def on_console(message):
        # A refusal by the service is logged too, and is no fault of the page.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(**{"viewport": {"width": 1280, "height": 900}} | options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.route("**", filter_request)
        page = context.new_page()
        page.on("console", on_console)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.goto(url)
        yield page
        assert page.evaluate("window.hit") is None
        assert page.locator("#page :is(img, script, a, iframe)").count() == 0
    assert not faults, faults


def facts(page, region):
    """Return the headline figures of a region, by their labels."""
    labels = page.locator(f"{region} .facts dt").all_text_contents()
    return dict(
        zip(labels, page.locator(f"{region} .facts .value").all_text_contents(), strict=True)
    )


def rows(page, table=".tasks"):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"{table} tbody tr").evaluate_all(cells)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
