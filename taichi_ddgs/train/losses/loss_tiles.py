"""The tiles that image losses work on. A workgroup holds one, row by row, with a halo of pixels around it."""

from typing import Any

from taichi_ddgs.device.language import Static, Vector, is_gpu, ti
from taichi_ddgs.device.workgroup import count_lane_items, get_workgroup_size

_WARP_SIZE = 32
_WARP_COUNT = 4

# A thread's range of cells, as `get_thread_range` gives it.
FIRST_ROW, ROW_COUNT, FIRST_COLUMN, END_COLUMN = range(4)


def get_tile_shape(halo: int) -> tuple[int, int, int, int]:
    """A tile's row stride with its halo, its row count without, its cell count with, and its workgroup's size."""
    stride, row_count = (_WARP_SIZE, 8) if is_gpu() else (64, 2 * halo + 10)  # compile time is quadratic in the area
    return stride, row_count, stride * (row_count + 2 * halo), get_workgroup_size(_WARP_COUNT * _WARP_SIZE)


@ti.func
def _get_grid_size(image_size: Vector, halo: Static) -> Any:
    stride, row_count = ti.static(get_tile_shape(halo)[:2])
    return (image_size - 1) // ti.Vector([stride - 2 * halo, row_count]) + 1


@ti.func
def count_tiles(image_size: Vector, halo: Static) -> int:
    return _get_grid_size(image_size, halo).x * _get_grid_size(image_size, halo).y


@ti.func
def get_tile_origin(tile_index: int, image_size: Vector, halo: Static) -> Any:
    """The pixel in the tile's first cell, which is part of the halo."""
    stride, row_count = ti.static(get_tile_shape(halo)[:2])
    grid_width = _get_grid_size(image_size, halo).x
    return ti.Vector([tile_index % grid_width * (stride - 2 * halo), tile_index // grid_width * row_count]) - halo


@ti.func
def get_thread_range(lane: int, origin: Vector, image_size: Vector, halo: Static, inset: Static, border: Static) -> Any:
    """A thread's share of the cells that lie `inset` within the tile's edge and `border` within the image's."""
    stride, row_count, _cell_count, lane_count = ti.static(get_tile_shape(halo))
    low = ti.max(border - origin, inset)
    high = ti.min(image_size - border - origin, ti.Vector([stride, row_count + 2 * halo]) - inset)
    if ti.static(is_gpu()):
        low.x, high.x = ti.max(low.x, lane & (_WARP_SIZE - 1)), ti.min(high.x, (lane & (_WARP_SIZE - 1)) + 1)
    own_row_count = count_lane_items(high.y - low.y, lane >> 5, ti.static(max(lane_count // _WARP_SIZE, 1)))
    return ti.Vector([low.y + (lane >> 5), own_row_count, low.x & 255, ti.max(high.x, 0) & 255])


@ti.func
def get_thread_row(thread_range: Vector, iteration: int) -> int:
    """The masks, here and above, tell LLVM that no index overflows, without which it would not vectorise."""
    return (thread_range[FIRST_ROW] + iteration * ti.static(_WARP_COUNT if is_gpu() else 1)) & 63
