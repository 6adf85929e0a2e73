"""Converts a frame's channels to display colours, on the device."""

from math import log
from typing import Any

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.device.language import Array, OutputArray, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render.layout import ALPHA, DEPTH, DISTORTION, FLAT, MEDIAN_DEPTH, NORMAL, RGB
from taichi_ddgs.render.palette import BLACK, COLOUR_2D, COLOUR_3D, DEPTH_RAMP, Mode, Rgb
from taichi_ddgs.render.rasteriser import Outputs
from taichi_ddgs.render.renderer import Renderer

_UNLIT, _DIMENSION, _DEPTH, _NORMAL, _LIT = range(5)
_SHADERS = {"dimension": _DIMENSION, "depth": _DEPTH, "normal": _NORMAL, "mesh": _LIT}
_LIGHT_DIRECTION = (-0.36, -0.48, -0.8)
"""Towards the light, in camera coordinates: above, left of and behind the camera."""
_OUTLINE_DEPTH_STEP = 0.03
"""The relative step in depth that gets a full outline. Lower separates closer surfaces, and outlines more noise."""
_OUTLINE_DEVIATIONS = 2.0
"""Standard deviations of a pixel's blended depths that the step must also exceed. Lower outlines soft edges, and the
gaps in translucent regions."""
_DEPTH_GRID_SIZE = 64
"""Depth samples per side of the image. More make the colour ramp's range steadier, and the readback slower."""


def render_image(renderer: Renderer, camera: Camera, mode: Mode = "colour", background: Rgb = BLACK) -> np.ndarray:
    """The scene in the colour, dimension, depth or normal mode, as (height, width, 3) uint8."""
    if mode in ("points", "mesh"):
        raise ValueError(f"mode={mode!r} is available only in the viewer")
    renderer.draw(camera, get_outputs_for_mode(mode))
    return shade_to_host(renderer.rasteriser.image, camera, mode, background)


def get_outputs_for_mode(mode: Mode) -> Outputs:
    return "all" if mode in _SHADERS else "colour"


def shade_to_host(image: Any, camera: Camera, mode: Mode, background: Rgb) -> np.ndarray:
    """The frame in the top left of the device array `image`, as (height, width, 3) uint8."""
    pixels = np.empty((camera.height, camera.width), np.uint32)
    shade_frame(image, pixels, camera, mode, background)
    return np.ascontiguousarray(pixels[..., None].view(np.uint8)[..., :3])


def shade_frame(image: Any, pixels: Any, camera: Camera, mode: Mode, background: Rgb) -> tuple[float, float]:
    """Fills the top left of `pixels` with packed RGBA. In the depth mode, returns the depths at the ramp's ends."""
    near, far = _estimate_depth_range(image, camera) if mode == "depth" else (1.0, 2.0)
    shader = _SHADERS.get(mode, _UNLIT)
    _shade(image, pixels, camera.width, camera.height, shader, ti.Vector(background), log(near), log(far))
    return near, far


def _estimate_depth_range(image: Any, camera: Camera) -> tuple[float, float]:
    samples = np.empty((_DEPTH_GRID_SIZE, _DEPTH_GRID_SIZE), np.float32)
    _sample_depths(image, samples, camera.width, camera.height)
    if not (samples > 0).any():
        return 1.0, 2.0
    near, far = np.percentile(samples[samples > 0], [1, 98]).tolist()
    return near, max(far, 1.001 * near)


@ti.func
def _load_depth(image: Static, y: int, x: int) -> float:
    """The median depth, or the mean where alpha stays below 0.5."""
    median = image[MEDIAN_DEPTH, y, x]
    return ti.select(median > 0, median, image[DEPTH, y, x] / ti.max(image[ALPHA, y, x], 1e-6))


@kernel
def _sample_depths(image: Array, samples: OutputArray, width: int, height: int):
    for row, column in samples:
        y, x = (2 * row + 1) * height // (2 * _DEPTH_GRID_SIZE), (2 * column + 1) * width // (2 * _DEPTH_GRID_SIZE)
        samples[row, column] = ti.select(image[ALPHA, y, x] > 0.1, _load_depth(image, y, x), 0.0)


@ti.func
def _load_vector3(image: Static, first_channel: Static, y: int, x: int) -> Any:
    return ti.Vector([image[first_channel, y, x], image[first_channel + 1, y, x], image[first_channel + 2, y, x]])


@ti.func
def _sample_depth_ramp(position: float) -> Any:
    stop_position = ti.math.clamp(position, 0.0, 1.0) * ti.static(len(DEPTH_RAMP) - 1)
    colour = ti.Vector([0.0, 0.0, 0.0])
    for stop in ti.static(range(len(DEPTH_RAMP))):
        colour += ti.Vector(DEPTH_RAMP[stop]) * ti.max(1 - ti.abs(stop_position - stop), 0.0)
    return colour


@ti.func
def _shade_dimension(colour: Vector, flat_fraction: float, light_cosine: float) -> Any:
    """Hue encodes 2D or 3D. The light wraps around the surface, so that faces turned away from it keep their hue."""
    hue = ti.math.mix(ti.Vector(COLOUR_3D), ti.Vector(COLOUR_2D), flat_fraction)
    brightness = ti.sqrt(ti.math.clamp(colour.dot(ti.Vector([0.3, 0.59, 0.11])), 0.0, 255.0) / 255)
    highlight = 0.2 * ti.max(light_cosine, 0.0) ** 6
    return hue * (0.7 + 0.38 * light_cosine) * (0.86 + 0.18 * brightness) + highlight * (255 - hue)


@ti.func
def _load_inverse_depth(image: Static, y: int, x: int) -> float:
    """Zero where the scene is less than half opaque."""
    return ti.select(image[ALPHA, y, x] > 0.5, image[ALPHA, y, x] / ti.max(image[DEPTH, y, x], 1e-30), 0.0)


@ti.func
def _compute_outline(image: Static, y: int, x: int, width: int, height: int) -> float:
    """From 0 to 1 behind an occluding edge. It is the second difference of inverse depth, which is 0 on a plane."""
    outline, centre = 0.0, _load_inverse_depth(image, y, x)
    if centre > 0 and 2 <= x < width - 2 and 2 <= y < height - 2:
        for dy, dx in ti.static(((0, 2), (2, 0))):
            neighbour_sum = _load_inverse_depth(image, y - dy, x - dx) + _load_inverse_depth(image, y + dy, x + dx)
            outline += ti.max(neighbour_sum / centre - 2, 0.0)
        relative_deviation = ti.sqrt(ti.max(image[DISTORTION, y, x], 0.0)) / ti.max(image[DEPTH, y, x], 1e-30)
        outline /= _OUTLINE_DEPTH_STEP + _OUTLINE_DEVIATIONS * relative_deviation
    return ti.min(outline, 1.0)


@kernel
def _shade(
    image: Array,
    pixels: OutputArray,
    width: int,
    height: int,
    shader: int,
    background: ti.math.vec3,
    log_near: float,
    log_far: float,
):
    for y, x in ti.ndrange(height, width):
        alpha = image[ALPHA, y, x]
        colour = 255 * _load_vector3(image, RGB, y, x)
        if shader != _UNLIT and alpha > 0:
            normal = _load_vector3(image, NORMAL, y, x).normalized(1e-12)
            light_cosine = normal.dot(ti.Vector(_LIGHT_DIRECTION))
            if shader == _DIMENSION:
                colour = alpha * _shade_dimension(colour / alpha, image[FLAT, y, x] / alpha, light_cosine)
                colour *= 1 - 0.55 * _compute_outline(image, y, x, width, height)
            elif shader == _DEPTH:
                colour = alpha * _sample_depth_ramp(
                    (ti.log(ti.max(_load_depth(image, y, x), 1e-30)) - log_near) / (log_far - log_near)
                )
            elif shader == _NORMAL:
                colour = alpha * 127.5 * (1 + normal * ti.Vector([1, -1, -1]))
            else:
                colour *= 0.3 + 0.7 * ti.max(light_cosine, 0.0)
        rgb8 = ti.cast(ti.math.clamp(colour + (1 - alpha) * background + 0.5, 0.0, 255.0), ti.u32)
        pixels[y, x] = rgb8[0] | (rgb8[1] << 8) | (rgb8[2] << 16) | ti.u32(0xFF000000)
