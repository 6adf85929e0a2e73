"""Lays out and draws the overlay: the comparison viewports, legends and labels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from taichi_ddgs.camera import Camera
from taichi_ddgs.render.palette import COLOUR_2D, COLOUR_3D, Rgb

from .compositor import Rect
from .overlay_canvas import BACKDROP_COLOUR, PANEL_COLOUR, SECONDARY_COLOUR, TEXT_COLOUR, OverlayCanvas
from .render_options import RenderOptions

_GAP_PIXELS = 12


def layout_comparison(camera: Camera, content_rect: Rect) -> tuple[Rect, Rect]:
    """Viewports for a render and its photograph, in a row or in a column, whichever makes them larger."""
    size, available_size = np.array([camera.width, camera.height]), np.array([content_rect.width, content_rect.height])
    scale, stack_axis = max(
        (((available_size - _GAP_PIXELS * (2 + stack_axis)) / (size * (1 + stack_axis))).min(), tuple(stack_axis))
        for stack_axis in np.eye(2)
    )
    size = np.maximum(size * scale, 1).astype(int)
    stride = (stack_axis * (size + _GAP_PIXELS)).astype(int)
    corner = (content_rect.x, content_rect.y) + (available_size - size - stride) // 2
    return Rect(*corner.tolist(), *size.tolist()), Rect(*(corner + stride).tolist(), *size.tolist())


def create_overlay(size: tuple[int, int], viewport: Rect) -> Image.Image:
    """An RGBA image that is transparent only in `viewport`."""
    overlay = Image.new("RGBA", size, (*BACKDROP_COLOUR, 255))
    overlay.paste((0, 0, 0, 0), (viewport.x, viewport.y, viewport.x + viewport.width, viewport.y + viewport.height))
    return overlay


def draw_label(canvas: OverlayCanvas, x: float, y: float, text: str, align: float = 0.0) -> None:
    width = canvas.measure_text(text) + 22
    canvas.draw_box(x - align * width, y - 14, width, 28, PANEL_COLOUR, 8)
    canvas.draw_text(x - align * width + 11, y, text)


def draw_ramp_legend(
    canvas: OverlayCanvas, right: float, bottom: float, ramp: Sequence[Rgb], start_text: str, end_text: str
) -> None:
    x, y = _draw_legend_box(canvas, right, bottom)
    stops = np.linspace(0, 242, len(ramp))
    for offset in range(242):
        red, green, blue = (round(np.interp(offset, stops, channel)) for channel in zip(*ramp, strict=True))
        canvas.draw_box(x + 14 + offset, y + 14, 1, 12, (red, green, blue), 0)
    canvas.draw_text(x + 14, y + 43, start_text)
    canvas.draw_text(x + 256, y + 43, end_text, align=1)


def _draw_legend_box(canvas: OverlayCanvas, right: float, bottom: float) -> tuple[float, float]:
    """Returns its top left corner."""
    x, y = right - 14 - 270, bottom - 14 - 62
    canvas.draw_box(x, y, 270, 62, PANEL_COLOUR, 8)
    return x, y


def draw_dimension_legend(
    canvas: OverlayCanvas, right: float, bottom: float, options: RenderOptions, dimension_counts: Sequence[int]
) -> None:
    x, y = _draw_legend_box(canvas, right, bottom)
    names = ("2D, planar", "3D, volumetric") if options.scale_ratio is None else ("Would be 2D", "Would stay 3D")
    for row, (name, count, colour) in enumerate(zip(names, dimension_counts, (COLOUR_2D, COLOUR_3D), strict=True)):
        row_y = y + 20 + 22 * row
        canvas.draw_box(x + 14, row_y - 6, 12, 12, colour, 3)
        canvas.draw_text(x + 34, row_y, name)
        canvas.draw_text(x + 212, row_y, f"{count:,}", TEXT_COLOUR, align=1)
        canvas.draw_text(x + 256, row_y, f"{count / max(sum(dimension_counts), 1):.0%}", SECONDARY_COLOUR, align=1)
