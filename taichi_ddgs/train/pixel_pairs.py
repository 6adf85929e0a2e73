"""A rendered pixel beside the photograph's, as the losses compare them."""

from typing import Any

from taichi_ddgs.device.language import Array, Static, Vector, is_gpu, logical_and, logical_or, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.rng import sample_uniform
from taichi_ddgs.images.cache import IGNORED, ImageRegion, load_pixel, unpack_bytes
from taichi_ddgs.render.layout import RGB

SAMPLE_COUNT = 2048
"""Pixels for a statistic of a whole image. It estimates PSNR to about 0.2 dB."""
SAMPLES_PER_THREAD = 16
VIGNETTING = 3
"""The column of a view's gains after those of the three channels."""


@ti.func
def get_image_size(region: Vector) -> Any:
    """Width and height."""
    return region[1:]


@ti.func
def load_gain(gains: Static, view_index: int, channel: int) -> Any:
    """For `load_pixel_pair`: the gain at the image's centre, and its relative change in the corners."""
    return ti.Vector([gains[view_index, channel], gains[view_index, VIGNETTING]])


@ti.func
def load_pixel_pair(image: Static, colours: Static, region: Vector, gain: Vector, channel: int, x: int, y: int) -> Any:
    """The rendered value, the photograph's, and the derivative of the first by `image`.

    The two are equal where the pixel is ignored, or both are saturated.
    """
    packed = load_pixel(colours, region, x, y)
    size = ti.cast(get_image_size(region), ti.f32)
    slope = gain[0] * (1 + gain[1] / size.norm_sqr() * (2 * ti.Vector([x, y]) + 1 - size).norm_sqr())
    rendered, target = slope * image[RGB + channel, y, x], ((packed >> 8 * channel) & 255) / 255
    is_masked = logical_or(unpack_bytes(packed)[3] == IGNORED, logical_and(rendered > 1, target > 0.999))
    return ti.select(is_masked, target, rendered), target, ti.select(is_masked, 0.0, slope)


@ti.func
def sample_pixel(region: Vector, seed: int, sample_index: int) -> Any:
    size = get_image_size(region)
    return ti.min(ti.cast(sample_uniform(seed, sample_index, 2) * size, ti.i32), size - 1)


@kernel
def estimate_squared_error(
    image: Array, colours: Array, region: ImageRegion, gains: Array, view_index: int, seed: int, errors: Array
):
    """Sets `errors[view_index]` to the mean over a sample of pixels."""
    for _ in range(1):
        errors[view_index] = 0.0
    ti.loop_config(serialize=ti.static(not is_gpu()))  # a fixed order of summation
    for thread in range(SAMPLE_COUNT // SAMPLES_PER_THREAD):
        total = 0.0
        for sample_index in range(thread * SAMPLES_PER_THREAD, (thread + 1) * SAMPLES_PER_THREAD):
            x, y = sample_pixel(region, seed, sample_index)
            for c in ti.static(range(3)):
                rendered, target, _slope = load_pixel_pair(
                    image, colours, region, load_gain(gains, view_index, c), c, x, y
                )
                total += (rendered - target) ** 2
        errors[view_index] += total / (3 * SAMPLE_COUNT)
