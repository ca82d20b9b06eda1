"""Headless Chromium, restricted to the loopback address."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from .calls import TEST_TIMEOUT
from .programs import find_program

LOOPBACK_ONLY_FLAGS = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=TEST_TIMEOUT * 1000)


@contextmanager
def launch_chromium():
    """Start Chromium, and yield its Playwright Browser."""
    chromium_path = find_program("chromium", "chromium-browser", "google-chrome")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium_path, args=LOOPBACK_ONLY_FLAGS) as browser,
    ):
        yield browser
