"""The browser example in headless Chromium. `nox -s browser` runs it."""

import functools
import http.server
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# Records each status that the page shows, with the number of points drawn by then.
WATCH = """new MutationObserver(() => (window.told ??= []).push([
    document.querySelector("#status")?.textContent, document.querySelector("#curve")?.points.length
])).observe(document, { subtree: true, childList: true })"""


@pytest.fixture
def site(tmp_path):
    """The example, set up by its README's commands and served on the loopback address."""
    folder = tmp_path / "browser"
    shutil.copytree(EXAMPLES / "browser", folder, ignore=shutil.ignore_patterns("node_modules"))
    subprocess.run([sys.executable, EXAMPLES / "export_digits.py", folder / "model"], check=True)
    subprocess.run(
        [shutil.which("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, check=True
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_loss_falls_and_is_drawn_live(site, tmp_path):
    from playwright.sync_api import sync_playwright

    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    chromium = os.environ.get("CHROMIUM") or next(filter(None, found), None)
    assert chromium, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        page.add_init_script(WATCH)
        page.goto(site)
        page.locator("#status", has_text=re.compile("Accuracy|Failed")).wait_for(timeout=300_000)
        last, told = page.inner_text("#status"), page.evaluate("window.told")
        page.screenshot(path=tmp_path / "page.png")
    steps = [(float(text.split()[-1]), drawn) for text, drawn in told if "Step" in (text or "")]
    assert [drawn for _, drawn in steps] == list(range(1, 201)), last
    losses = [loss for loss, _ in steps]
    print(f"The loss fell from {losses[0]} to {losses[-1]}. {last}")
    assert losses[0] > 2
    assert max(losses[-10:]) < 0.2
    assert float(last.split()[-1].rstrip("%")) > 95
