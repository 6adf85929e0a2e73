"""Sorts each tile's intersections front to back. Ties are broken by splat index, so that rendering is deterministic."""

from typing import Any

from taichi_ddgs.device.language import Array, Static, is_gpu, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.workgroup import WorkgroupArray, barrier, count_lane_items
from taichi_ddgs.render.tiles import END, END_TILE, FIRST_TILE, SCRATCH, SORT_KEY, SPLAT_INDEX, START, TileRange

_THREAD_COUNT = 128
"""GPU threads per tile. More sort a long list faster, and idle on a short one."""
_CHUNK_SIZE = 512
"""In intersections, a multiple of `_THREAD_COUNT`. A GPU sorts two chunks at a time in shared memory, so larger chunks
need fewer passes over device memory but lower the occupancy."""
_INDEX_OFFSET = 2 * _CHUNK_SIZE
"""In shared memory, the keys of two chunks are followed by their splat indices, from this offset on."""
_RADIX_BITS = 8
"""Key bits per CPU pass. More need fewer passes, and a larger histogram to clear for each tile."""


@ti.func
def _get_comparator(comparator_index: int, stride: int, partner_mask: int) -> Any:
    """The two indices that one comparator of a bitonic stage orders.

    The smaller value always goes to the lower index, so a network sorts any length: missing elements act as infinities.
    """
    low = ((comparator_index & -stride) << 1) | (comparator_index & (stride - 1))
    return low, low ^ partner_mask


@ti.func
def _sort_shared(shared: Static, length: int, lane: int, first_run_length: int):
    """Bitonic sort, given that runs of `first_run_length` / 2 elements are sorted already."""
    run_length = first_run_length
    while run_length < 2 * length:
        stride, partner_mask = run_length >> 1, run_length - 1
        while stride > 0:
            for iteration in range(count_lane_items((length + stride) >> 1, lane, _THREAD_COUNT)):
                low, high = _get_comparator(lane + iteration * _THREAD_COUNT, stride, partner_mask)
                if high < length:
                    low_key, low_splat_index = shared[low], shared[_INDEX_OFFSET + low]
                    high_key, high_splat_index = shared[high], shared[_INDEX_OFFSET + high]
                    if ti.select(low_key == high_key, low_splat_index > high_splat_index, low_key > high_key):
                        shared[low], shared[_INDEX_OFFSET + low] = high_key, high_splat_index
                        shared[high], shared[_INDEX_OFFSET + high] = low_key, low_splat_index
            barrier()
            stride >>= 1
            partner_mask = stride
        run_length <<= 1


@ti.func
def _sort_chunks(
    shared: Static, intersections: Static, low: int, high: int, end: int, lane: int, first_run_length: int
):
    """Sorts the chunks that start at rows `low` and `high` as one sequence. The list ends at row `end`."""
    length = ti.min(_CHUNK_SIZE, end - low) + ti.math.clamp(end - high, 0, _CHUNK_SIZE)
    for iteration in range(count_lane_items(length, lane, _THREAD_COUNT)):
        index = lane + iteration * _THREAD_COUNT
        row = ti.select(index < _CHUNK_SIZE, low, high - _CHUNK_SIZE) + index
        shared[index], shared[_INDEX_OFFSET + index] = intersections[row, SORT_KEY], intersections[row, SPLAT_INDEX]
    barrier()
    _sort_shared(shared, length, lane, first_run_length)
    for iteration in range(count_lane_items(length, lane, _THREAD_COUNT)):
        index = lane + iteration * _THREAD_COUNT
        row = ti.select(index < _CHUNK_SIZE, low, high - _CHUNK_SIZE) + index
        intersections[row, SORT_KEY], intersections[row, SPLAT_INDEX] = shared[index], shared[_INDEX_OFFSET + index]


@kernel
def _sort_on_gpu(tile_range: TileRange, tiles: Array, intersections: Array):
    """A bitonic network over chunks, whose comparator merges two chunks in shared memory.

    Each row of `intersections` is accessed by one thread only: no barrier orders device memory on Vulkan or Metal.
    """
    ti.loop_config(block_dim=_THREAD_COUNT)
    for thread in range(tile_range[FIRST_TILE] * _THREAD_COUNT, tile_range[END_TILE] * _THREAD_COUNT):
        tile, lane = thread // _THREAD_COUNT, thread % _THREAD_COUNT
        start, end = tiles[tile, START], tiles[tile, END]
        chunk_count = (end - start + _CHUNK_SIZE - 1) // _CHUNK_SIZE
        shared, run_length = WorkgroupArray(2 * _INDEX_OFFSET, ti.i32), 2
        while run_length == 2 or run_length < 2 * chunk_count:
            stride, partner_mask = run_length >> 1, run_length - 1
            while stride > 0:
                for comparator_index in range((chunk_count + stride) >> 1):
                    low, high = _get_comparator(comparator_index, stride, partner_mask)
                    if (
                        run_length == 2 or high < chunk_count
                    ):  # the first stage also sorts a last chunk that has no partner
                        first_run_length = ti.select(run_length == 2, 2, 2 * _CHUNK_SIZE)
                        _sort_chunks(
                            shared,
                            intersections,
                            start + low * _CHUNK_SIZE,
                            start + high * _CHUNK_SIZE,
                            end,
                            lane,
                            first_run_length,
                        )
                stride >>= 1
                partner_mask = stride
            run_length <<= 1


@kernel
def _sort_on_cpu(tile_range: TileRange, tiles: Array, intersections: Array):
    """A stable radix sort on the bits in which a list's keys differ, alternating between the two halves of each row."""
    ti.loop_config(block_dim=2)
    for tile in range(tile_range[FIRST_TILE], tile_range[END_TILE]):
        start, end = tiles[tile, START], tiles[tile, END]
        min_key, max_key = 2**31 - 1, -(2**31)
        for row in range(start, end):
            min_key, max_key = (
                ti.min(min_key, intersections[row, SORT_KEY]),
                ti.max(max_key, intersections[row, SORT_KEY]),
            )
        bucket_offsets, source_column, shift = WorkgroupArray(1 << _RADIX_BITS, ti.i32), SORT_KEY, 0
        while start < end and shift < 32 and (ti.bit_shr(max_key - min_key, shift & 31) != 0):
            for digit in range(1 << _RADIX_BITS):
                bucket_offsets[digit] = 0
            for row in range(start, end):
                digit = ((intersections[row, source_column] - min_key) >> shift) & ((1 << _RADIX_BITS) - 1)
                bucket_offsets[digit] = bucket_offsets[digit] + 1
            output_index = start
            for digit in range(1 << _RADIX_BITS):
                bucket_offsets[digit], output_index = output_index, output_index + bucket_offsets[digit]
            for row in range(start, end):
                key, splat_index = intersections[row, source_column], intersections[row, source_column + 1]
                digit = ((key - min_key) >> shift) & ((1 << _RADIX_BITS) - 1)
                output_index = bucket_offsets[digit]
                (
                    intersections[output_index, SCRATCH - source_column],
                    intersections[output_index, SCRATCH - source_column + 1],
                    bucket_offsets[digit],
                ) = key, splat_index, output_index + 1
            source_column, shift = SCRATCH - source_column, shift + _RADIX_BITS
        for row in range(start, ti.select(source_column == SCRATCH, end, start)):
            intersections[row, SPLAT_INDEX] = intersections[row, SCRATCH + 1]


def sort_tiles(tile_range: Any, tiles: Any, intersections: Any) -> None:
    """Sorts the splat indices of each tile in `tile_range`. The keys are undefined afterwards."""
    (_sort_on_gpu if is_gpu() else _sort_on_cpu)(tile_range, tiles, intersections)
