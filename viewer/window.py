"""Window back ends: `ti.ui` if Vulkan is available, otherwise the software-rendered `ti.GUI`."""

import contextlib
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from taichi_ddgs.device import hardware, runtime
from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.canvas import is_ggui_available, set_canvas_image
from taichi_ddgs.device.language import ti

from .controls import DELETE_CHARACTER, InputState
from .native_input import WHEEL_DELTA, open_native_input

_MAX_TIME_STEP_SECONDS = 0.25
"""Lower limits camera jumps after a stall such as kernel compilation, but slows flying at low frame rates."""
_KEY_CHARACTERS = {"BackSpace": "\b", "Return": "\r", "Delete": DELETE_CHARACTER}


class Window(ABC):
    """Shows frames of packed RGBA, indexed by column and then by row from the bottom, and reports input."""

    pixel_ratio = 1
    """Pixels per point: above 1 on a high-DPI display."""

    def __init__(self) -> None:
        self._keys_down: set[str] = set()
        self._cursor, self._last_poll_time = np.zeros(2), time.perf_counter()

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @abstractmethod
    def present(self, frame: Any) -> None: ...

    @abstractmethod
    def cancel_close(self) -> None:
        """Makes `is_open` true again after the user asked the window manager to close the window."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _read_events(self) -> list[tuple[str, bool]]:
        """(key, is_down) for each press and release. Only the events of the same key need to be in order."""

    @abstractmethod
    def _read_wheel_and_text(self) -> tuple[float, str]:
        """The `wheel_steps` and `typed_text` of an `InputState`. It is called after `_read_events`."""

    @abstractmethod
    def _get_normalised_cursor(self) -> tuple[float, float]:
        """As fractions of the window's size, from the bottom left corner."""

    def allocate_frame(self) -> Any:
        return np.zeros(self.size, np.uint32)

    def poll(self) -> InputState:
        previous_keys, events = frozenset(self._keys_down), self._read_events()
        for key, is_down in events:
            (self._keys_down.add if is_down else self._keys_down.discard)(key)
        pressed_keys = tuple(key for key, is_down in events if is_down)
        (x, y), now = self._get_normalised_cursor(), time.perf_counter()
        cursor = np.array([x, 1 - y]) * self.size
        drag = cursor - self._cursor if (previous_keys - set(pressed_keys)) & {"LMB", "MMB", "RMB"} else np.zeros(2)
        input_state = InputState(
            pressed_keys,
            previous_keys.union(pressed_keys),
            cursor,
            drag,
            min(now - self._last_poll_time, _MAX_TIME_STEP_SECONDS),
            *self._read_wheel_and_text(),
            released_keys=previous_keys.union(pressed_keys) - self._keys_down,
        )
        self._cursor, self._last_poll_time = cursor, now
        return input_state


class _VulkanWindow(Window):
    def __init__(self, title: str, size: tuple[int, int]) -> None:
        super().__init__()
        self._window = ti.ui.Window(title, size, vsync=False, fps_limit=240)
        self._native_input = open_native_input(title)
        self.pixel_ratio = max(1, round(self.size[0] / size[0]))

    @property
    def size(self) -> tuple[int, int]:
        return self._window.get_window_shape()

    @property
    def is_open(self) -> bool:
        return self._window.running

    def allocate_frame(self) -> Any:
        """The window can read device memory only if the kernels also run on Vulkan."""
        return DeviceArray(ti.u32, self.size) if runtime.start().backend == "vulkan" else super().allocate_frame()

    def present(self, frame: Any) -> None:
        set_canvas_image(self._window, frame)
        self._window.show()

    def cancel_close(self) -> None:
        self._window.running = True

    def close(self) -> None:
        self._native_input.close()
        # Closing writes an imgui.ini into the working directory.
        with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
            self._window.destroy()

    def _read_events(self) -> list[tuple[str, bool]]:
        # `ti.ui` events carry no type, so each type is fetched separately, and `is_pressed` resolves their order.
        pressed_keys, released_keys = (
            [event.key for event in self._window.get_events(event_type)] for event_type in (ti.ui.PRESS, ti.ui.RELEASE)
        )
        keys_up = [
            key for key in {*pressed_keys, *released_keys} if key in released_keys and not self._window.is_pressed(key)
        ]
        return [(key, True) for key in pressed_keys] + [(key, False) for key in keys_up]

    def _read_wheel_and_text(self) -> tuple[float, str]:
        return self._native_input.read()

    def _get_normalised_cursor(self) -> tuple[float, float]:
        return self._window.get_cursor_pos()


class _SoftwareWindow(Window):
    def __init__(self, title: str, size: tuple[int, int]) -> None:
        super().__init__()
        self._gui = ti.GUI(title, size, fast_gui=True)
        self._gui.fps_limit = None
        self._wheel_and_text = 0.0, ""

    @property
    def size(self) -> tuple[int, int]:
        return self._gui.res

    @property
    def is_open(self) -> bool:
        return self._gui.running

    def present(self, frame: Any) -> None:
        rows = np.ascontiguousarray(frame.T[::-1])
        if sys.platform != "darwin":  # on other platforms `ti.GUI` expects BGRA
            rows = rows.byteswap() >> 8
        self._gui.img[:] = rows.ravel()
        self._gui.core.update()

    def cancel_close(self) -> None:
        self._gui.running = True

    def close(self) -> None:
        self._gui.close()

    def _read_events(self) -> list[tuple[str, bool]]:
        self._gui.core.update()  # `ti.GUI` polls the window system only here
        all_events = list(self._gui.get_events())
        events = [event for event in all_events if event.type != ti.GUI.MOTION]
        typed_keys = [_KEY_CHARACTERS.get(event.key, event.key) for event in events if event.type == ti.GUI.PRESS]
        self._wheel_and_text = (
            sum(event.delta[1] for event in all_events) / WHEEL_DELTA,
            "".join(key for key in typed_keys if len(key) == 1),
        )
        return [(event.key.removesuffix("_L").removesuffix("_R"), event.type == ti.GUI.PRESS) for event in events]

    def _read_wheel_and_text(self) -> tuple[float, str]:
        return self._wheel_and_text

    def _get_normalised_cursor(self) -> tuple[float, float]:
        return self._gui.get_cursor_pos()


def open_window(title: str, size: tuple[int, int]) -> Window:
    runtime.start()
    if is_ggui_available() and (sys.platform == "darwin" or hardware.find_device("vulkan") is not None):
        with contextlib.suppress(RuntimeError):
            return _VulkanWindow(title, size)
    return _SoftwareWindow(title, size)
