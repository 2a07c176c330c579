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
OFFLINE = ["--disable-quic", "--disable-background-networking"]
# Records each status that the page shows, with the number of points drawn by then.
WATCH = """new MutationObserver(() => (window.told ??= []).push([
    document.querySelector("#status")?.textContent, document.querySelector("#curve")?.points.length
])).observe(document, { subtree: true, childList: true })"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The example, set up by its README's commands and served on the loopback address."""
    folder = tmp_path_factory.mktemp("site") / "browser"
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


def visit(address, flags, screenshot):
    """The page's device, its losses, and its accuracy in percent."""
    from playwright.sync_api import sync_playwright

    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    chromium = os.environ.get("CHROMIUM") or next(filter(None, found), None)
    assert chromium, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE + flags).new_page()
        page.add_init_script(WATCH)
        page.goto(address)
        page.locator("#status", has_text=re.compile("Accuracy|Failed")).wait_for(timeout=900_000)
        last, told = page.inner_text("#status"), page.evaluate("window.told")
        device = page.inner_text("#device")
        page.screenshot(path=screenshot)
    assert "Accuracy" in last
    steps = [(float(text.split()[-1]), drawn) for text, drawn in told if "Step" in (text or "")]
    assert [drawn for _, drawn in steps] == list(range(1, len(steps) + 1))
    losses = [loss for loss, _ in steps]
    print(f"On {device}, the loss fell from {losses[0]} to {losses[-1]}. {last}")
    return device, losses, float(last.split()[-1].rstrip("%"))


def test_the_loss_falls_and_is_drawn_live(site, tmp_path):
    device, losses, accuracy = visit(site, ["--disable-gpu"], tmp_path / "page.png")
    assert (device, len(losses)) == ("the CPU", 200)
    assert losses[0] > 2
    assert max(losses[-10:]) < 0.2
    assert accuracy > 95


def test_it_trains_on_webgpu_where_there_is_one(site, tmp_path):
    """Chromium's software driver is slow, so the run is short."""
    flags = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
    device, losses, accuracy = visit(f"{site}/?steps=20&batch=16", flags, tmp_path / "page.png")
    assert (device, len(losses)) == ("WebGPU", 20)
    assert sum(losses[-5:]) < 0.6 * sum(losses[:5])
    assert accuracy > 50
