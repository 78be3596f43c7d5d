import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# A tab then starts no process, and finds Plotly compiled already.
_ONE_RENDERER = ["--renderer-process-limit=1", "--disable-site-isolation-trials"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Has a profile, whose cache spares each tab the compiling of Plotly."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need chromium on PATH"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("profile"),
            executable_path=program,
            args=_ONE_RENDERER,
            timezone_id="Asia/Tokyo",
            locale="en-US",
        )


@pytest.fixture
def page(browser):
    """A new tab, which is signed out, since a token stays in its own tab."""
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    for tab in browser.pages[1:]:  # the first keeps the window open
        tab.close()
    assert not errors
