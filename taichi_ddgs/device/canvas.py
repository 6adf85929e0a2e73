"""Presenting packed RGBA frames in a `ti.ui.Window`, through Taichi's internal canvas API."""

import math
from typing import Any

import numpy as np

from taichi_ddgs.device.language import ti


def is_ggui_available() -> bool:
    """Whether this build of Taichi includes `ti.ui`."""
    return ti._lib.core.GGUI_AVAILABLE


def set_canvas_image(window: Any, frame: Any) -> None:
    """Sets the window's image to `frame`, a host or device array of packed RGBA.

    The public `Canvas.set_image` would repack the pixels and copy them through the host, and the `get_field_info` that
    it calls fails on a device array.
    """
    core, is_on_host = ti._lib.core, isinstance(frame, np.ndarray)
    info = core.FieldInfo()
    info.valid, info.dtype, info.shape, info.num_elements = True, ti.u32, frame.shape, math.prod(frame.shape)
    info.field_source = core.FieldSource.HostMappedPtr if is_on_host else core.FieldSource.TaichiNDarray
    info.dev_alloc = core.DeviceAllocation(0, frame.ctypes.data) if is_on_host else frame.arr.device_allocation()
    window.get_canvas().canvas.set_image(info)
