"""Checks for a display in advance, because Taichi aborts the process when it cannot open a window."""

import ctypes
import os
import sys

from taichi_ddgs.errors import DdgsError

WINDOW_SIZE = 1280, 720


def require_display(remedy: str) -> None:
    """Raises `DdgsError` if there is no X display. `remedy` ends the message."""
    if sys.platform in ("win32", "darwin"):
        return
    display_name = os.environ.get("DISPLAY")
    if not display_name:
        raise DdgsError(f"there is no display to open a window on (DISPLAY is not set); {remedy}")
    x11 = ctypes.CDLL("libX11.so.6")
    x11.XOpenDisplay.restype = ctypes.c_void_p
    # The connection stays open: a server that loses its last client restarts, and refuses the next for a moment.
    if not x11.XOpenDisplay(display_name.encode()):
        raise DdgsError(f"the display {display_name} cannot be opened; {remedy}")
