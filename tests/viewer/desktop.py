"""A private Xvfb server, processes with a window on it, and key and mouse events sent through xdotool."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageGrab

from tests.conftest import skip_or_fail

TIMEOUT_SECONDS = 180
"""Long enough for kernel compilation on a loaded machine. Higher delays the report of a failure."""


@contextmanager
def start_desktop():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        skip_or_fail("Xvfb and xdotool are needed")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1400x900x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield Desktop(f":{int(server.stdout.readline())}")
        finally:
            server.terminate()


class Desktop:
    def __init__(self, display):
        self.display = display
        self.environment = os.environ | {"DISPLAY": display, "PYTHONPATH": str(Path(__file__).parents[2])}

    def xdotool(self, *arguments):
        command = ["xdotool", *map(str, arguments)]
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        ).stdout

    @contextmanager
    def launch(self, code, arguments, title, working_directory, **extra_environment):
        """Runs the Python `code` in `working_directory`, and waits for its window with `title`."""
        command = [sys.executable, "-c", code, *map(str, arguments)]
        with subprocess.Popen(command, cwd=working_directory, env=self.environment | extra_environment) as process:
            try:
                yield WindowedProcess(self, process, title, working_directory)
            finally:
                process.kill()


class WindowedProcess:
    def __init__(self, desktop, process, title, working_directory):
        self.desktop, self.process, self.title, self.working_directory = desktop, process, title, working_directory
        self.xdotool = desktop.xdotool
        self.id = self.wait_until(self.find_windows)[0]

    def find_windows(self):
        return self.xdotool("search", "--onlyvisible", "--name", self.title).split()

    def wait_until(self, condition, on_retry=None):
        """Polls until `condition()` is true, calling `on_retry` each time that it is not."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (result := condition()):
            assert self.process.poll() is None, f"the process exited with status {self.process.returncode}"
            assert time.monotonic() < deadline, (
                f"timed out after {TIMEOUT_SECONDS} s; see {self.working_directory.parent}"
            )
            if on_retry:
                on_retry()
            time.sleep(0.1)
        return result

    def capture_image(self):
        geometry = {
            name: int(value)
            for name, value in (
                line.split("=") for line in self.xdotool("getwindowgeometry", "--shell", self.id).split()
            )
        }
        assert geometry, "the window no longer exists"
        bounds = geometry["X"], geometry["Y"], geometry["X"] + geometry["WIDTH"], geometry["Y"] + geometry["HEIGHT"]
        return np.asarray(ImageGrab.grab(bounds, xdisplay=self.desktop.display))

    def wait_for_image(self, condition, on_retry=None):
        """Returns the first image of the window that satisfies `condition`."""
        try:
            return self.wait_until(lambda: condition(image := self.capture_image()) and [image], on_retry)[0]
        except AssertionError:
            if self.process.poll() is None:
                Image.fromarray(self.capture_image()).save(self.working_directory.parent / "last-image.png")
            raise

    def move_cursor(self, x, y):
        self.xdotool("mousemove", "--window", self.id, round(x), round(y))

    def drag(self, button, start, end, condition):
        """Alternates between `end` and `start`, because a busy process may poll the press after the cursor moved."""
        positions = cycle([end] * 5 + [start] * 5)
        self.move_cursor(*start)
        self.xdotool("mousedown", button)
        try:
            return self.wait_for_image(condition, lambda: self.move_cursor(*next(positions)))
        finally:
            self.xdotool("mouseup", button)

    def hold_key(self, key, condition):
        self.xdotool("keydown", key)
        try:
            return self.wait_for_image(condition)
        finally:
            self.xdotool("keyup", key)
