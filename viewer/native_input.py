"""Reads the mouse wheel and typed text from the operating system, because `ti.ui` reports neither."""

import ctypes
import os
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_long, c_size_t, c_ssize_t, c_uint, c_ulong, c_void_p
from typing import Any

from .controls import DELETE_CHARACTER

WHEEL_DELTA = 120
"""One notch of the wheel, in the units of Windows and of `ti.GUI`."""
_TRACKPAD_POINTS_PER_STEP = 10
"""Higher makes zooming with a trackpad slower and more precise."""


class NativeInput:
    """Accumulates the input of a window of this thread. This base class receives none."""

    def __init__(self) -> None:
        self._wheel_steps, self._typed_text = 0.0, ""

    def read(self) -> tuple[float, str]:
        """The wheel's steps away from the user and the characters typed, since the previous call."""
        result, self._wheel_steps, self._typed_text = (self._wheel_steps, self._typed_text), 0.0, ""
        return result

    def close(self) -> None:
        """Stops listening. It must precede the destruction of the window."""


def open_native_input(window_title: str) -> NativeInput:
    if sys.platform == "win32":
        return _WindowsInput()
    return _CocoaInput() if sys.platform == "darwin" else _X11Input(window_title)


class _XInputEvent(ctypes.Structure):
    """`XKeyEvent` and `XButtonEvent`, which have the same layout, padded to the size of an `XEvent`."""

    _fields_ = (
        ("type", c_int),
        ("serial", c_ulong),
        ("send_event", c_int),
        ("display", c_void_p),
        ("windows_and_time", c_ulong * 4),
        ("coordinates", c_int * 4),
        ("state", c_uint),
        ("button_or_keycode", c_uint),
        ("padding", c_long * 24),
    )


class _X11Input(NativeInput):
    """A second connection to the X server, which listens only to this process's window.

    Only one client may select a window's button presses, so the wheel's buttons are grabbed instead. The grab is on an
    invisible child window, where it cannot conflict with a window manager's. Other events propagate to the parent.
    """

    _KEY_PRESS, _BUTTON_PRESS, _KEY_PRESS_MASK, _BUTTON_PRESS_MASK = 2, 4, 1, 4
    _INPUT_ONLY, _ANY_MODIFIER, _GRAB_MODE_ASYNC, _MAX_WINDOW_SIZE = 2, 1 << 15, 1, 32767
    _WHEEL_UP_BUTTON, _WHEEL_DOWN_BUTTON = 4, 5
    _ErrorHandler = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)

    def __init__(self, window_title: str) -> None:
        super().__init__()
        x11 = self._x11 = ctypes.CDLL("libX11.so.6")
        x11.XOpenDisplay.restype = x11.XSetErrorHandler.restype = c_void_p
        x11.XDefaultRootWindow.restype = x11.XInternAtom.restype = x11.XCreateWindow.restype = c_ulong
        self._display = c_void_p(x11.XOpenDisplay(None))
        if not self._display:
            return
        # The default handler exits the process, and another client's window may be destroyed during the search.
        ignore_error = self._ErrorHandler(lambda _display, _error: 0)
        previous_handler = c_void_p(x11.XSetErrorHandler(ignore_error))
        try:
            if window := self._find_window(window_title):
                self._select_events(window)
            x11.XSync(self._display, False)
        finally:
            x11.XSetErrorHandler(previous_handler)

    def read(self) -> tuple[float, str]:
        event, text = _XInputEvent(), ctypes.create_string_buffer(8)
        while self._display and self._x11.XPending(self._display):
            self._x11.XNextEvent(self._display, byref(event))
            if event.type == self._BUTTON_PRESS:
                button = event.button_or_keycode
                self._wheel_steps += (button == self._WHEEL_UP_BUTTON) - (button == self._WHEEL_DOWN_BUTTON)
            elif event.type == self._KEY_PRESS:
                length = self._x11.XLookupString(byref(event), text, len(text), None, None)
                self._typed_text += text.raw[:length].decode("ascii", "ignore")
        return super().read()

    def close(self) -> None:
        if self._display:
            self._x11.XCloseDisplay(self._display)
            self._display = c_void_p()

    def _select_events(self, window: c_ulong) -> None:
        x11, display, size, mode = self._x11, self._display, self._MAX_WINDOW_SIZE, self._GRAB_MODE_ASYNC
        x11.XSelectInput(display, window, c_long(self._KEY_PRESS_MASK))
        child = c_ulong(x11.XCreateWindow(display, window, 0, 0, size, size, 0, 0, self._INPUT_ONLY, None, None, None))
        for button in (self._WHEEL_UP_BUTTON, self._WHEEL_DOWN_BUTTON):
            x11.XGrabButton(
                display, button, self._ANY_MODIFIER, child, False, self._BUTTON_PRESS_MASK, mode, mode, None, None
            )
        x11.XMapWindow(display, child)

    def _find_window(self, title: str) -> c_ulong | None:
        """A breadth-first search, because a window manager nests windows in its frames."""
        windows = [c_ulong(self._x11.XDefaultRootWindow(self._display))]
        for window in windows:
            if self._read_property(window, b"_NET_WM_PID") == bytes(c_ulong(os.getpid())):
                # Taichi appends the frame rate to the title.
                if self._read_property(window, b"_NET_WM_NAME").startswith(title.encode()):
                    return window
            children, child_count = POINTER(c_ulong)(), c_uint()
            self._x11.XQueryTree(
                self._display, window, byref(c_ulong()), byref(c_ulong()), byref(children), byref(child_count)
            )
            windows += map(c_ulong, children[: child_count.value])
            self._x11.XFree(children)
        return None

    def _read_property(self, window: c_ulong, name: bytes) -> bytes:
        atom = c_ulong(self._x11.XInternAtom(self._display, c_char_p(name), False))
        item_bits, item_count, data = c_int(), c_ulong(), c_void_p()
        outputs = map(byref, (c_ulong(), item_bits, item_count, c_ulong(), data))
        self._x11.XGetWindowProperty(self._display, window, atom, c_long(0), c_long(1024), False, None, *outputs)
        # Xlib returns each 32-bit item in a long.
        item_size = ctypes.sizeof(c_long) if item_bits.value == 32 else item_bits.value // 8
        value = ctypes.string_at(data, item_count.value * item_size) if data else b""
        self._x11.XFree(data)
        return value


class _WindowsMessage(ctypes.Structure):
    """The leading fields of `MSG`."""

    _fields_ = (("window", c_void_p), ("message", c_uint), ("w_param", c_size_t))


class _WindowsInput(NativeInput):
    """A hook that observes the messages that this thread removes from its queue."""

    _WH_GETMESSAGE, _PM_REMOVE, _VK_DELETE = 3, 1, 0x2E
    _WM_KEYDOWN, _WM_CHAR, _WM_MOUSEWHEEL = 0x100, 0x102, 0x20A

    def __init__(self) -> None:
        super().__init__()
        windows_ctypes: Any = ctypes  # its type stubs omit the names that exist only on Windows
        user32 = self._user32 = windows_ctypes.WinDLL("user32")
        user32.SetWindowsHookExW.restype, user32.CallNextHookEx.restype = c_void_p, c_ssize_t
        hook_type = windows_ctypes.WINFUNCTYPE(c_ssize_t, c_int, c_size_t, POINTER(_WindowsMessage))
        self._callback = hook_type(self._handle_message)
        thread_id = windows_ctypes.WinDLL("kernel32").GetCurrentThreadId()
        self._hook = c_void_p(user32.SetWindowsHookExW(self._WH_GETMESSAGE, self._callback, None, thread_id))

    def close(self) -> None:
        self._user32.UnhookWindowsHookEx(self._hook)

    def _handle_message(self, code: int, flags: int, pointer: Any) -> int:
        if code >= 0 and flags & self._PM_REMOVE:
            message, parameter = pointer.contents.message, pointer.contents.w_param
            if message == self._WM_MOUSEWHEEL:
                self._wheel_steps += ctypes.c_int16(parameter >> 16).value / WHEEL_DELTA
            elif message == self._WM_CHAR:
                self._typed_text += chr(parameter)
            elif message == self._WM_KEYDOWN and parameter == self._VK_DELETE:
                self._typed_text += DELETE_CHARACTER
        return self._user32.CallNextHookEx(None, code, c_size_t(flags), pointer)


class _CocoaInput(NativeInput):
    """A monitor of the events that this application dispatches."""

    _ASCII_CONTROLS = str.maketrans({"\x7f": "\b", "\uf728": DELETE_CHARACTER, "\x03": "\r"})
    """Cocoa's characters for Backspace, Delete and the keypad's Enter."""

    def __init__(self) -> None:
        import AppKit

        super().__init__()
        self._app_kit = AppKit
        self._monitor = AppKit.NSEvent.addLocalMonitorForEventsMatchingMask_handler_(
            AppKit.NSEventMaskScrollWheel | AppKit.NSEventMaskKeyDown, self._handle_event
        )

    def close(self) -> None:
        self._app_kit.NSEvent.removeMonitor_(self._monitor)

    def _handle_event(self, event: Any) -> Any:
        if event.type() == self._app_kit.NSEventTypeScrollWheel:
            units_per_step = _TRACKPAD_POINTS_PER_STEP if event.hasPreciseScrollingDeltas() else 1
            self._wheel_steps += event.scrollingDeltaY() / units_per_step
        else:
            self._typed_text += str(event.characters()).translate(self._ASCII_CONTROLS)
        return event
