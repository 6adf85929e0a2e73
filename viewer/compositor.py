"""Composites a window's frame on the device: the scene, scaled to its viewport, under the overlay."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import Array, OutputArray, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render.shading import shade_frame

from .render_options import RenderOptions


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Compositor:
    def __init__(self) -> None:
        self._scene: Any = DeviceArray(ti.u32, (1, 1))
        self._scene_size = 1, 1
        self._overlay: Any = DeviceArray(ti.u32, (1, 1))
        self.depth_range = 1.0, 2.0

    def set_scene(self, image: Any, camera: Camera, options: RenderOptions) -> None:
        """Shades `image`, the channels rendered from `camera`, into packed RGBA."""
        shape = tuple(map(max, self._scene.shape, (camera.height, camera.width)))
        if shape != self._scene.shape:
            self._scene = DeviceArray(ti.u32, shape)
        self._scene_size = camera.width, camera.height
        self.depth_range = shade_frame(image, self._scene, camera, options.shading_mode, options.background)

    def set_overlay(self, overlay: Image.Image) -> None:
        """Uploads `overlay`, an RGBA image of the window's size."""
        if self._overlay.shape != overlay.size:
            self._overlay = DeviceArray(ti.u32, overlay.size)
        column_major_bytes = overlay.transpose(Image.Transpose.ROTATE_270).tobytes()
        self._overlay.from_numpy(np.frombuffer(column_major_bytes, np.uint32).reshape(overlay.size))

    def composite(self, frame: Any, viewport: Rect) -> None:
        _composite(self._scene, ti.Vector(self._scene_size), ti.Vector(viewport), self._overlay, frame)


@ti.func
def _lerp_packed(a: ti.u32, b: ti.u32, weight: ti.u32) -> ti.u32:
    """Interpolates packed RGBA colours, two channels per multiplication. `weight` is that of `b`, in 1/256."""
    mask = ti.u32(0x00FF00FF)
    red_blue = (a & mask) * (256 - weight) + (b & mask) * weight
    green_alpha = ((a >> 8) & mask) * (256 - weight) + ((b >> 8) & mask) * weight
    return ((red_blue >> 8) & mask) | (green_alpha & ~mask)


@ti.func
def _locate_bilinear_taps(coordinate: int, scale: float, size: int) -> Any:
    """The two scene pixels around a viewport `coordinate`, and the weight of the second, in 1/256."""
    fixed_point = ti.min(ti.max(ti.cast((coordinate + 0.5) * scale * 256 - 127.5, ti.i32), 0), 256 * (size - 1))
    return fixed_point >> 8, (fixed_point + 255) >> 8, ti.cast(fixed_point & 255, ti.u32)


@kernel
def _composite(scene: Array, size: ti.math.ivec2, viewport: ti.math.ivec4, overlay: Array, frame: OutputArray):
    # A CPU thread processes a column segment, so that it computes the horizontal taps once.
    rows_per_thread = ti.static(1 if is_gpu() else 256)
    for x, segment in ti.ndrange(frame.shape[0], (frame.shape[1] + rows_per_thread - 1) // rows_per_thread):
        height, scale = frame.shape[1], size / viewport.zw
        left, right, weight_x = _locate_bilinear_taps(x - viewport.x, scale.x, size.x)
        for row in range(segment * rows_per_thread, ti.min((segment + 1) * rows_per_thread, height)):
            colour = overlay[x, row]
            alpha = colour >> 24
            if alpha < 255:
                top, bottom, weight_y = _locate_bilinear_taps(height - 1 - row - viewport.y, scale.y, size.y)
                upper = _lerp_packed(scene[top, left], scene[top, right], weight_x)
                lower = _lerp_packed(scene[bottom, left], scene[bottom, right], weight_x)
                colour = _lerp_packed(_lerp_packed(upper, lower, weight_y), colour, alpha)
            frame[x, row] = colour | ti.u32(0xFF000000)
