"""Finds white spots in a photograph. Stereo and training each decide from their own evidence which are highlights."""

from typing import Any

import numpy as np

from taichi_ddgs.device.buffers import DeviceArray
from taichi_ddgs.device.language import Array, OutputArray, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.images.cache import HEIGHT, WIDTH, ImageCache, ImageRegion, load_pixel, unpack_bytes

_GRID_RESOLUTION = 200
"""Cells along the image's longer side, so that the size of a spot does not depend on the resolution."""
MIN_WHITENESS = 0.8
"""The least value of a spot's weakest channel. A lower one would find pale texture too."""
WHITENESS, CONTRAST, SPARE, SLOT_COUNT = range(4)
"""A cell's slots in the work array. SPARE is the caller's."""


@ti.func
def get_cell_size(region: Vector) -> int:
    """In pixels."""
    return ti.max((ti.max(region[WIDTH], region[HEIGHT]) + _GRID_RESOLUTION // 2) // _GRID_RESOLUTION, 1)


@ti.func
def get_grid_size(region: Vector) -> Any:
    return ti.max(ti.Vector([region[WIDTH], region[HEIGHT]]) // get_cell_size(region), 1)


@ti.func
def get_cell_index(region: Vector, column: int, row: int, slot: int) -> int:
    """Past the edges, the last cell repeats."""
    grid_size = get_grid_size(region)
    x, y = ti.math.clamp(ti.Vector([column, row]), 0, grid_size - 1)
    return (y * grid_size.x + x) * SLOT_COUNT + slot


@ti.func
def measure_spot_contrast(colours: Static, region: Vector, ring_radius: int, work: Static):
    """Sets each cell's CONTRAST to how much whiter it is than a whole ring of cells around it, as no line or corner is.

    Call it at the top level of a kernel, where its loops are parallel. It zeroes SPARE.
    """
    for row, column in ti.ndrange(get_grid_size(region).y, get_grid_size(region).x):
        cell_size, total = get_cell_size(region), 0
        for y in range(row * cell_size, ti.min((row + 1) * cell_size, region[HEIGHT])):
            for x in range(column * cell_size, ti.min((column + 1) * cell_size, region[WIDTH])):
                total += unpack_bytes(load_pixel(colours, region, x, y))[:3].min()
        work[get_cell_index(region, column, row, WHITENESS)] = total / (255 * cell_size**2)
        work[get_cell_index(region, column, row, SPARE)] = 0.0
    for row, column in ti.ndrange(get_grid_size(region).y, get_grid_size(region).x):
        whiteness, contrast = work[get_cell_index(region, column, row, WHITENESS)], 0.0
        if whiteness > MIN_WHITENESS:
            contrast = whiteness
            for k in range((2 * ring_radius + 1) ** 2):
                dx, dy = k % (2 * ring_radius + 1) - ring_radius, k // (2 * ring_radius + 1) - ring_radius
                if (ring_radius - 0.5) ** 2 < dx * dx + dy * dy < (ring_radius + 0.5) ** 2:
                    ring_whiteness = work[get_cell_index(region, column + dx, row + dy, WHITENESS)]
                    contrast = ti.min(contrast, whiteness - ring_whiteness)
                    if contrast <= 0:
                        break
        work[get_cell_index(region, column, row, CONTRAST)] = ti.max(contrast, 0.0)


def compute_spot_contrast(images: ImageCache, view: int, level: int, ring_radius: int) -> np.ndarray:
    """`measure_spot_contrast` for each pixel of an image."""
    region = images.get_region(view, level)
    contrast = np.empty((region[HEIGHT], region[WIDTH]), np.float32)
    _read_spot_contrast(images.colours, region, ring_radius, DeviceArray(ti.f32, SLOT_COUNT * contrast.size), contrast)
    return contrast


@kernel
def _read_spot_contrast(colours: Array, region: ImageRegion, ring_radius: int, work: Array, contrast: OutputArray):
    measure_spot_contrast(colours, region, ring_radius, work)
    for y, x in contrast:
        contrast[y, x] = work[get_cell_index(region, x // get_cell_size(region), y // get_cell_size(region), CONTRAST)]
