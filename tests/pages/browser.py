"""Chromium with software WebGL. It resolves no host name: the renderer's files are served from npm's packages."""

import io
import re
import shutil
from contextlib import contextmanager

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

from taichi_ddgs.pages.scene_page import CDN_URL
from tests.conftest import skip_or_fail
from tests.node_tools import find_node_package

_ARGUMENTS = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND"]
_TIMEOUT_MS = 180_000


@contextmanager
def launch_chromium():
    executable_path = shutil.which("chromium") or skip_or_fail("no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=_ARGUMENTS, timeout=_TIMEOUT_MS)
        try:
            yield browser
        finally:
            browser.close()


def read_package_file(url):
    """The file that the CDN serves at `url`, from the installed package."""
    name, file_path = re.fullmatch(r"(.+)@[\d.]+/(.+)", url.removeprefix(CDN_URL)).groups()
    return (find_node_package(name) / file_path).read_bytes()


class Tab:
    """A page opened from disk. `read_file` answers its HTTP requests; if it is None, they fail as they do offline."""

    def __init__(self, browser, path, size=(1100, 800), read_file=None, **context_options):
        self.requested_urls, self.errors = [], []
        self.page = browser.new_page(viewport={"width": size[0], "height": size[1]}, **context_options)
        self.page.set_default_timeout(_TIMEOUT_MS)

        def handle_request(route):
            self.requested_urls.append(route.request.url)
            if read_file is None:
                return route.abort()
            headers = {"Access-Control-Allow-Origin": "*"}
            return route.fulfill(body=read_file(route.request.url), content_type="text/javascript", headers=headers)

        self.page.route(re.compile("^https?:"), handle_request)
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.page.goto(path.as_uri())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.page.close()

    def wait_for_state(self):
        """Returns "ready" or "failed"."""
        return self.page.wait_for_selector("body:not([data-state=loading])", state="attached").get_attribute(
            "data-state"
        )

    def capture_image(self):
        """The viewport without the page's controls, as floats from 0 to 1."""
        data = self.page.screenshot(style="header, footer { visibility: hidden }")
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")) / 255
