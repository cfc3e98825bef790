"""examples/browser in headless Chromium, served from a copy on localhost.

Needs `chromium` on the path, `pip install playwright`, and `npm install` in that folder.
"""

import functools
import runpy
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from support import REPOSITORY

EXAMPLE = REPOSITORY / "examples/browser"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    assert (EXAMPLE / "node_modules").is_dir(), f"run `npm install` in {EXAMPLE}"
    folder = tmp_path_factory.mktemp("site")
    made = shutil.ignore_patterns("node_modules", "bundle", "*.onnx")
    shutil.copytree(EXAMPLE, folder, ignore=made, dirs_exist_ok=True)
    (folder / "node_modules").symlink_to(EXAMPLE / "node_modules")
    runpy.run_path(folder / "make_bundle.py", run_name="__main__")
    return folder


@pytest.fixture(scope="session")
def address(site):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium")
    assert program, "install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def page(browser, address):
    """In a new profile. No script may fail, or ask for anything from elsewhere."""
    with browser.new_context(viewport={"width": 860, "height": 640}) as context:
        errors, asked = [], []
        context.set_default_timeout(60_000)
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("request", lambda request: asked.append(request.url))
        context.on("dialog", lambda dialog: dialog.accept())
        page = context.new_page()
        page.goto(address)
        expect(page.locator("#status")).not_to_have_text("Loading…")
        yield page
    assert not errors
    assert all(url.removeprefix("blob:").startswith((address, "data:")) for url in asked)
