"""Tile binning: builds, for each tile of the image, the list of splats that intersect it."""

from itertools import pairwise
from typing import Any

from taichi_ddgs.device.buffers import DeviceArray, allocate_counters
from taichi_ddgs.device.language import Array, Static, Vector, get_config, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.workgroup import count_lane_items, get_workgroup_size
from taichi_ddgs.render.cells import TILE_HEIGHT, TILE_WIDTH
from taichi_ddgs.render.footprint import (
    CUTOFF,
    ELLIPSE,
    EMPTY,
    HALF_HEIGHT,
    HALF_WIDTH,
    SHAPE,
    SLOPE,
    UNBOUNDED,
    compute_column_range,
    compute_footprint,
    compute_row_range,
    may_overlap_rectangle,
)
from taichi_ddgs.render.layout import CENTRE, FOCAL, LOW_PASS, PRINCIPAL, SORT_BY_DISTANCE, Z, load_splat, slice_vector

# `tiles` has one row per tile. Its list is rows [START, END) of `intersections`, and blending stopped at BLEND_END.
START, END, BLEND_END = range(3)
# `intersections` has one row per tile and splat. After sorting, blending overwrites SORT_KEY with a coverage mask for
# the backward pass. On a CPU, rows are twice as long, with scratch columns from SCRATCH on.
SORT_KEY, SPLAT_INDEX, SCRATCH = range(3)
# `bin_offsets` holds, for each group of splats and each tile, the offsets in the tile's list of the group's first
# intersection and of its next one.
_FIRST, _NEXT = range(2)
# `status` holds this frame's number of allocated blocks and of large splats, and the greatest number of blocks that a
# frame required when it overflowed `intersections`.
BLOCK_COUNT, LARGE_SPLAT_COUNT, REQUIRED_CAPACITY, STATUS_LENGTH = range(4)
BLOCK_LENGTH = 16
"""Intersections per allocation block. Padding wastes memory, but lets a counter exact to 2²⁴ address any buffer."""

TileRange: Any = ti.types.vector(6, ti.i32)
"""The image's size, the half-open range of tiles, in row-major order, that one pass draws, and their rows."""
WIDTH, HEIGHT, FIRST_TILE, END_TILE, FIRST_ROW, LAST_ROW = range(6)


def get_tile_size() -> tuple[int, int]:
    """(width, height) in pixels. Small tiles keep a GPU occupied. A CPU skips uncovered cells, so its tiles fill L1."""
    return (8, 8) if is_gpu() else (TILE_WIDTH, TILE_HEIGHT)


def count_tiles(width: int, height: int) -> int:
    return -(-width // get_tile_size()[0]) * -(-height // get_tile_size()[1])


def split_tiles(width: int, height: int, pass_count: int) -> list[tuple[int, ...]]:
    """The `TileRange` of each pass, for at most `pass_count` passes."""
    tile_count, row_length = count_tiles(width, height), count_tiles(width, 1)
    bounds = sorted({tile_count * k // pass_count for k in range(pass_count + 1)})
    return [
        (width, height, first, end, first // row_length, (end - 1) // row_length) for first, end in pairwise(bounds)
    ]


def allocate_intersections(length: int) -> Any:
    return DeviceArray(ti.i32, (-(-length // BLOCK_LENGTH) * BLOCK_LENGTH, SCRATCH if is_gpu() else 2 * SCRATCH))


def allocate_tile_arrays(tile_count: int) -> tuple[Any, Any]:
    """`tiles` and `bin_offsets`. A CPU bins groups of splats separately, without atomics, in splat order."""
    group_count = 1 if is_gpu() else min(4 * get_config().cpu_max_num_threads, 128)
    return DeviceArray(ti.i32, (tile_count, 3)), allocate_counters((group_count, tile_count, 2))


@ti.func
def _get_tile_coordinate(pixel_coordinate: int, axis: Static) -> int:
    return pixel_coordinate >> ti.static(get_tile_size()[axis].bit_length() - 1)


@ti.func
def _compute_sort_key(buffers: Static, splat_index: int) -> int:
    """An integer with the same order as the centre's depth, or as its distance from the camera."""
    value = buffers.splats[splat_index, Z]
    if buffers.uniforms[None][SORT_BY_DISTANCE] != 0:
        uniforms = buffers.uniforms[None]
        centre = ti.Vector([buffers.splats[splat_index, CENTRE], buffers.splats[splat_index, CENTRE + 1]])
        slope = (centre - slice_vector(uniforms, PRINCIPAL, 2)) / slice_vector(uniforms, FOCAL, 2)
        value = ti.abs(value) * ti.sqrt(1 + slope.norm_sqr())
    bits = ti.bit_cast(value, ti.i32)
    return ti.select(bits < 0, bits ^ 0x7FFFFFFF, bits)


@ti.func
def get_tile_origin(tile: int, width: int) -> Any:
    tiles_per_row = _get_tile_coordinate(width - 1, 0) + 1
    row = ti.raw_div(tile, tiles_per_row)
    return ti.Vector([tile - row * tiles_per_row, row]) * ti.Vector(ti.static(get_tile_size()))


@ti.func
def _bin_splat(
    buffers: Static,
    splat_index: int,
    tile_range: Vector,
    lane: int,
    lane_count: Static,
    tiles: Static,
    bin_offsets: Static,
    group: int,
    intersections: Static,
    should_write: Static,
):
    """Counts a splat in each tile that it overlaps, or writes it there if `should_write`, on `lane_count` threads.

    Counting uses a wider margin (in pixels) than writing, so that a difference in rounding cannot overflow a list.
    """
    width, height = ti.static(get_tile_size())
    margin, row_lane_count, column_lane_count = ti.static(
        0.01 if should_write else 0.03, max(lane_count // 8, 1), min(lane_count, 8)
    )
    footprint = buffers.footprints[splat_index]
    key = _compute_sort_key(buffers, splat_index) if ti.static(should_write) else 0
    tiles_per_row = _get_tile_coordinate(tile_range[WIDTH] - 1, 0) + 1
    top, bottom = tile_range[FIRST_ROW], tile_range[LAST_ROW]
    columns = ti.select(
        footprint[SHAPE] == ELLIPSE,
        compute_column_range(footprint, tile_range[WIDTH]),
        ti.Vector([0, tile_range[WIDTH]]),
    )
    first_column = _get_tile_coordinate(columns[0], 0)
    column_count = ti.select(columns[1] > columns[0], _get_tile_coordinate(columns[1] - 1, 0) + 1 - first_column, 0)
    for column_step in range(count_lane_items(column_count, lane & (column_lane_count - 1), column_lane_count)):
        column = first_column + (lane & (column_lane_count - 1)) + column_step * column_lane_count
        rows = ti.Vector([0, tile_range[HEIGHT]])
        if footprint[SHAPE] == ELLIPSE:
            rows = compute_row_range(footprint, column * width, width, tile_range[HEIGHT], margin)
        first_row = ti.max(_get_tile_coordinate(rows[0], 1), top)
        last_row = ti.min(_get_tile_coordinate(rows[1] - 1, 1), bottom)
        row_count = ti.select(rows[1] > rows[0], last_row + 1 - first_row, 0)
        for row_step in range(count_lane_items(row_count, lane >> 3, row_lane_count)):
            row = first_row + (lane >> 3) + row_step * row_lane_count
            tile = row * tiles_per_row + column
            overlaps = tile >= tile_range[FIRST_TILE] and tile < tile_range[END_TILE]
            if overlaps and footprint[SHAPE] == UNBOUNDED:
                half_size = ti.Vector([width / 2, height / 2])
                tile_centre = (2 * ti.Vector([column, row]) + 1) * half_size
                padding = 50 * margin + ti.sqrt(footprint[CUTOFF] * buffers.uniforms[None][LOW_PASS])
                overlaps = may_overlap_rectangle(
                    load_splat(buffers.splats, splat_index), footprint[CUTOFF], tile_centre, half_size + padding
                )
            if overlaps:
                output_index = 0
                if ti.static(is_gpu()):
                    output_index = int(ti.atomic_add(bin_offsets[group, tile, _NEXT], 1))
                else:
                    output_index = bin_offsets[group, tile, _NEXT]
                    bin_offsets[group, tile, _NEXT] = output_index + 1
                if ti.static(should_write):
                    output_index += tiles[tile, START]
                    intersections[output_index, SORT_KEY], intersections[output_index, SPLAT_INDEX] = key, splat_index


@ti.func
def _is_large(footprint: Vector) -> bool:
    """Whether a GPU bins the splat with a warp. Above about 25 tiles, a single thread would delay its whole warp."""
    area = (footprint[HALF_WIDTH] + 4) * (footprint[HALF_HEIGHT] + 4 + 4 * ti.abs(footprint[SLOPE]))
    return ti.static(is_gpu()) and (footprint[SHAPE] == UNBOUNDED or area > 400)


@ti.func
def _count_workers(buffers: Static, bin_offsets: Static) -> int:
    return buffers.count[None] if ti.static(is_gpu()) else bin_offsets.shape[0]


@ti.func
def _get_worker_range(buffers: Static, bin_offsets: Static, worker: int) -> Any:
    """A worker's group and its range of splats: one on a GPU, and the whole group on a CPU."""
    if ti.static(is_gpu()):
        return 0, worker, worker + 1
    else:
        group_size = buffers.count[None] // bin_offsets.shape[0] + 1
        return worker, worker * group_size, ti.min((worker + 1) * group_size, buffers.count[None])


@kernel
def bin_splats(
    buffers: Static, tile_range: TileRange, tiles: Array, bin_offsets: Array, intersections: Array, status: Array
):
    """Fills each tile's list. On overflow it leaves them all empty, and sets `status[REQUIRED_CAPACITY]`."""
    for tile in range(tile_range[FIRST_TILE], tile_range[END_TILE]):
        for group in range(bin_offsets.shape[0]):
            bin_offsets[group, tile, _NEXT] = 0
        if tile == tile_range[FIRST_TILE]:
            status[BLOCK_COUNT], status[LARGE_SPLAT_COUNT] = 0, 0
    ti.loop_config(block_dim=ti.static(get_workgroup_size(128)))
    for worker in range(_count_workers(buffers, bin_offsets)):
        group, first, end = _get_worker_range(buffers, bin_offsets, worker)
        for splat_index in range(first, end):
            if buffers.is_visible[splat_index]:
                footprint = compute_footprint(load_splat(buffers.splats, splat_index), buffers.uniforms[None][LOW_PASS])
                buffers.footprints[splat_index] = footprint
                if footprint[SHAPE] == EMPTY:
                    buffers.is_visible[splat_index] = 0
                elif _is_large(footprint):
                    buffers.large_indices[int(ti.atomic_add(status[LARGE_SPLAT_COUNT], 1))] = splat_index
                    buffers.is_visible[splat_index] = 2  # visible, but binned by a warp
        for splat_index in range(first, end):
            if buffers.is_visible[splat_index] == 1:
                _bin_splat(buffers, splat_index, tile_range, 0, 1, tiles, bin_offsets, group, intersections, False)
    if ti.static(is_gpu()):
        for j in range(32 * int(status[LARGE_SPLAT_COUNT])):
            large_index = buffers.large_indices[j >> 5]
            _bin_splat(buffers, large_index, tile_range, j & 31, 32, tiles, bin_offsets, 0, intersections, False)
    for tile in range(tile_range[FIRST_TILE], tile_range[END_TILE]):
        length = 0
        for group in range(bin_offsets.shape[0]):
            group_length = int(bin_offsets[group, tile, _NEXT])
            bin_offsets[group, tile, _FIRST], bin_offsets[group, tile, _NEXT] = length, length
            length += group_length
        # Lists may be stored in any order, so one atomic addition replaces a prefix sum.
        block_count = (length + BLOCK_LENGTH - 1) // BLOCK_LENGTH
        first_block = int(ti.atomic_add(status[BLOCK_COUNT], block_count))
        tiles[tile, START] = first_block * BLOCK_LENGTH
        if first_block + block_count > intersections.shape[0] // BLOCK_LENGTH:
            ti.atomic_max(status[REQUIRED_CAPACITY], first_block + block_count)
    ti.loop_config(block_dim=ti.static(get_workgroup_size(128)))
    for worker in range(ti.select(status[REQUIRED_CAPACITY] == 0, _count_workers(buffers, bin_offsets), 0)):
        group, first, end = _get_worker_range(buffers, bin_offsets, worker)
        for splat_index in range(first, end):
            if buffers.is_visible[splat_index] == 1:
                _bin_splat(buffers, splat_index, tile_range, 0, 1, tiles, bin_offsets, group, intersections, True)
    if ti.static(is_gpu()):
        for j in range(ti.select(status[REQUIRED_CAPACITY] == 0, 32 * int(status[LARGE_SPLAT_COUNT]), 0)):
            large_index = buffers.large_indices[j >> 5]
            _bin_splat(buffers, large_index, tile_range, j & 31, 32, tiles, bin_offsets, 0, intersections, True)
    for tile in range(tile_range[FIRST_TILE], tile_range[END_TILE]):
        # Compact the list: counting's wider margin leaves gaps between groups.
        start = tiles[tile, START]
        end = start + int(bin_offsets[0, tile, _NEXT])
        for group in range(1, bin_offsets.shape[0]):
            for j in range(start + int(bin_offsets[group, tile, _FIRST]), start + int(bin_offsets[group, tile, _NEXT])):
                intersections[end, SORT_KEY] = intersections[j, SORT_KEY]
                intersections[end, SPLAT_INDEX] = intersections[j, SPLAT_INDEX]
                end += 1
        tiles[tile, END] = end
