"""The gradient of the colour losses on a CPU, in one pass over the image.

A thread takes one channel of one tile, and streams its rows through ring buffers. After loading row y, it
differentiates the windows of row y - HALO, and then has all that the gradient of row y - 2·HALO depends on.
"""

from typing import Any

from taichi_ddgs.device.language import Array, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.workgroup import WorkgroupArray
from taichi_ddgs.images.cache import ImageRegion
from taichi_ddgs.render.layout import RGB
from taichi_ddgs.train.losses.photometric_terms import (
    HALO,
    SSIM_WEIGHT,
    WINDOW,
    WINDOW_LENGTH,
    Weights,
    compute_local_gradient,
    compute_moments,
    differentiate_ssim,
    sum_window,
)
from taichi_ddgs.train.pixel_pairs import get_image_size, load_gain, load_pixel_pair

_MARGIN = 2 * HALO
_MAX_TILE_WIDTH, _MAX_TILE_HEIGHT = 168, 160
"""In pixels. Larger tiles recompute less of their margins; smaller ones fit the cache and occupy more threads."""
_ROW_LENGTH = 208
"""A tile's width with its margins, and padding for reads past the end by a last whole SIMD vector."""
_ERROR_ROW_COUNT = 16
"""The ring of errors is longer than the others, which hold one window, since the Laplacian reads two more rows."""


@ti.func
def _get_row_offset(ring: Static, y: int) -> int:
    return (y % ti.static(ring.shape[0] // _ROW_LENGTH) & 31) * _ROW_LENGTH


@ti.func
def _pad_length(length: int) -> int:
    """Whole SIMD vectors need no scalar remainder loop. The mask proves to LLVM that no index overflows."""
    return (length + 7) & 0xF8


@ti.func
def _count_tiles(size: Vector) -> Any:
    return (size - 1) // ti.Vector([_MAX_TILE_WIDTH, _MAX_TILE_HEIGHT]) + 1


@ti.func
def _allocate_rings(count: Static) -> Any:
    """Separate arrays, since the time to compile one is quadratic in its length."""
    return [WorkgroupArray(WINDOW_LENGTH * _ROW_LENGTH) for _ in ti.static(range(count))]


@ti.func
def _filter_columns(rings: Static, y: int, length: int, sums: Static):
    """Applies the window vertically about row y. Rotating the weights, not the rows, keeps the addresses constant."""
    repeated_window, first = ti.Vector(2 * WINDOW), (HALO - y) % WINDOW_LENGTH
    weights = [repeated_window[first + row] for row in ti.static(range(WINDOW_LENGTH))]
    for column in range(_pad_length(length)):
        for plane in ti.static(range(len(rings))):
            total = 0.0
            for row in ti.static(range(WINDOW_LENGTH)):
                total += weights[row] * rings[plane][row * _ROW_LENGTH + column]
            sums[plane * _ROW_LENGTH + column] = total


@ti.func
def _filter_rows(sums: Static, plane_count: Static, length: int, unit_stride: int, means: Static):
    """The window of column x of `means` starts at column x of `sums`."""
    for column in range(_pad_length(length)):
        indices = [(column + k * unit_stride) for k in ti.static(range(WINDOW_LENGTH))]
        for first in ti.static(range(0, plane_count * _ROW_LENGTH, _ROW_LENGTH)):
            means[first + column] = sum_window([sums[first + indices[k]] for k in ti.static(range(WINDOW_LENGTH))])


@kernel
def differentiate_colour_losses(
    image: Array, colours: Array, region: ImageRegion, gains: Array, view_index: int, weights: Weights, gradient: Array
):
    ti.loop_config(block_dim=1)
    for task in range(3 * _count_tiles(get_image_size(region)).x * _count_tiles(get_image_size(region)).y):
        size, channel = get_image_size(region), task % 3
        tile_counts = _count_tiles(size)
        tile_size = (size - 1) // tile_counts + 1
        left, top = ti.Vector([task // 3 % tile_counts.x, task // 3 // tile_counts.x]) * tile_size
        width, bottom = ti.min(tile_size.x, size.x - left), ti.min(top + tile_size.y, size.y)
        gain, element_weight = load_gain(gains, view_index, channel), 1 / (3 * size.x * size.y)
        # If LLVM knew that this is 1, it would carry a sliding window from pixel to pixel, and not vectorise.
        unit_stride = ti.min(size.x, 1) & 1
        moments, derivatives = _allocate_rings(4), _allocate_rings(3)
        errors, slopes = WorkgroupArray(_ERROR_ROW_COUNT * _ROW_LENGTH), _allocate_rings(1)[0]
        loaded, results = WorkgroupArray(3 * _ROW_LENGTH), WorkgroupArray(_ROW_LENGTH)
        sums, means = WorkgroupArray(4 * _ROW_LENGTH), WorkgroupArray(4 * _ROW_LENGTH)
        for k in range(4 * _ROW_LENGTH):
            sums[k] = 0.0
        for y in range(top - _MARGIN, bottom + _MARGIN):
            # Column 0 of `derivatives` is pixel left - HALO, and that of the other rings is left - _MARGIN.
            for k in range(3 * _ROW_LENGTH):
                loaded[k] = 0.0
            if 0 <= y < size.y:
                end_column = ti.min(width + _MARGIN, size.x - left) + _MARGIN
                for column in range(ti.max(_MARGIN - left, 0) & 255, end_column & 255):
                    values = load_pixel_pair(image, colours, region, gain, channel, left - _MARGIN + column, y)
                    for k in ti.static(range(3)):
                        loaded[k * _ROW_LENGTH + column] = values[k]
            for column in range(_pad_length(width + 2 * _MARGIN)):
                rendered, target, slope = [loaded[k * _ROW_LENGTH + column] for k in ti.static(range(3))]
                values, index = compute_moments(rendered, target), _get_row_offset(slopes, y) + column
                for k in ti.static(range(4)):
                    moments[k][index] = values[k]
                slopes[index], errors[_get_row_offset(errors, y) + column] = slope, rendered - target
            if y >= top:
                _filter_columns(moments, y - HALO, width + 2 * _MARGIN, sums)
                _filter_rows(sums, 4, width + _MARGIN, unit_stride, means)
                inside_width = ti.select(0 <= y - HALO < size.y, size.x, 0)
                for column in range(_pad_length(width + _MARGIN)):
                    window_means = [means[k * _ROW_LENGTH + column] for k in ti.static(range(4))]
                    terms = differentiate_ssim(window_means, weights[SSIM_WEIGHT])
                    is_inside = ti.cast(left - HALO + column, ti.u32) < ti.cast(inside_width, ti.u32)
                    for k in ti.static(range(3)):
                        derivatives[k][_get_row_offset(slopes, y - HALO) + column] = ti.select(is_inside, terms[k], 0.0)
            if y >= top + _MARGIN:
                _filter_columns(derivatives, y - _MARGIN, width + _MARGIN, sums)
                _filter_rows(sums, 3, width, unit_stride, means)
                rows = ti.Vector(
                    [_get_row_offset(errors, y - _MARGIN + dy) + _MARGIN for dy in ti.static(range(-2, 3))]
                )
                for column in range(_pad_length(width)):
                    index = _get_row_offset(slopes, y - _MARGIN) + _MARGIN + column
                    rendered, target, slope = moments[0][index], moments[1][index], slopes[index]
                    total = compute_local_gradient(errors, rows, column, unit_stride, weights) + means[column]
                    total += rendered * means[_ROW_LENGTH + column] + target * means[2 * _ROW_LENGTH + column]
                    results[column] = total * slope * element_weight
                for column in range(width):
                    gradient[RGB + channel, y - _MARGIN, left + column] = results[column]
