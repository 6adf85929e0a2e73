"""The CPU tile: cells of 4×2 pixels, each one SIMD vector, and the work items of a batch of splats.

The cells form a chequerboard of two parities. A work item is a splat and one cell of each parity, so that the pixels in
a lane of the two cells are a `Pair`. A cell table has an array for each parity, which proves to LLVM that they differ.
"""

from typing import Any

from taichi_ddgs.device.language import Static, Vector, ti
from taichi_ddgs.device.workgroup import WorkgroupArray
from taichi_ddgs.render.footprint import ELLIPSE, FOOTPRINT_WIDTH, SHAPE, compute_row_range

LANE_COUNT = 8
TILE_WIDTH, TILE_HEIGHT = 32, 16
"""In pixels: 8 columns of 8 cells, so that a set of cells is a 64-bit mask."""
SLOT_COUNT = 32
"""The cells of one parity. Cell k is in slot k // 2."""
PADDING_SLOT = SLOT_COUNT
"""A slot without transmittance, which completes a work item when a splat covers more cells of the other parity."""
BATCH_SIZE = 16
"""In splats. Larger batches amortise the loop overhead; smaller ones skip saturated cells sooner."""
_EVEN_CELLS = 0xAA55AA55AA55AA55


@ti.func
def _zero_first_vectors(array: Static):
    for k in ti.static(range(2 * LANE_COUNT)):
        array[k] = 0


class AlignedArray(WorkgroupArray):
    """A stack array whose SIMD vectors do not straddle cache lines. It may be empty.

    Taichi cannot request an alignment, but LLVM raises that of an array whose first vectors it zeroes inline.
    """

    def __init__(self, length: int, dtype: Any = ti.f32) -> None:
        super().__init__(max(length, 2 * LANE_COUNT), dtype)
        _zero_first_vectors(self)


@ti.func
def allocate_cell_table(vector_count: Static) -> Any:
    """`vector_count` floats for each pixel. They are zero in the padding slot, and undefined in the others."""
    row_length = ti.static(vector_count * LANE_COUNT)
    table = [AlignedArray((SLOT_COUNT + 1) * row_length) for _ in ti.static(range(2))]
    for k in range(row_length):
        table[0][PADDING_SLOT * row_length + k], table[1][PADDING_SLOT * row_length + k] = 0.0, 0.0
    return table


@ti.func
def _get_index(table: Static, slot: int, column: Vector, lane: int) -> int:
    return slot * ti.static(table[0].shape[0] // (SLOT_COUNT + 1)) + column * LANE_COUNT + lane


@ti.func
def load_pairs(table: Static, slots: Vector, lane: int, first: Vector, count: Static) -> Any:
    """A list of the `Pair`s in `count` columns of a cell table, from column `first` on."""
    even, odd = _get_index(table, slots[0], first, lane), _get_index(table, slots[1], first, lane)
    return [
        ti.Vector([table[0][even + k * LANE_COUNT], table[1][odd + k * LANE_COUNT]]) for k in ti.static(range(count))
    ]


@ti.func
def store_pairs(table: Static, slots: Vector, lane: int, first: Vector, pairs: Static):
    even, odd = _get_index(table, slots[0], first, lane), _get_index(table, slots[1], first, lane)
    for k in ti.static(range(len(pairs))):
        table[0][even + k * LANE_COUNT], table[1][odd + k * LANE_COUNT] = pairs[k]


@ti.func
def load_lane(table: Static, parity: Static, slot: int, lane: int, count: Static) -> Any:
    """The leading columns of one pixel, as a vector."""
    first = _get_index(table, slot, 0, lane)
    return ti.Vector([table[parity][first + k * LANE_COUNT] for k in ti.static(range(count))])


@ti.func
def store_lane(table: Static, parity: Static, slot: int, lane: int, values: Vector):
    first = _get_index(table, slot, 0, lane)
    for k in ti.static(range(values.n)):
        table[parity][first + k * LANE_COUNT] = values[k]


@ti.func
def get_cell(slot: int, parity: Static) -> int:
    return 2 * slot + (((slot >> 2) + parity) & 1)


@ti.func
def get_pixel_offset(cell: int, lane: int) -> Any:
    """The (x, y) of a cell's lane, relative to the tile's origin."""
    return ti.Vector([(cell >> 3) * 4 + (lane & 3), (cell & 7) * 2 + (lane >> 2)])


@ti.func
def load_plane_column(planes: Static, column: int, count: Static) -> Any:
    return ti.Vector([planes[k * TILE_WIDTH + column] for k in ti.static(range(count))])


@ti.func
def copy_pixel_row(table: Static, first: int, planes: Static, count: Static, row: int, to_table: Static):
    """Copies a row of pixels between `count` columns of a cell table and as many TILE_WIDTH-long `planes`."""
    for parity in ti.static(range(2)):
        for step in range(4):
            cell_column = 2 * step + (((row >> 1) + parity) & 1)
            start = _get_index(table, cell_column * 4 + ((row >> 2) & 3), first, (row & 1) * 4)
            for x in range(4):
                for k in ti.static(range(count)):
                    if ti.static(to_table):
                        table[parity][start + k * LANE_COUNT + x] = planes[k * TILE_WIDTH + cell_column * 4 + x]
                    else:
                        planes[k * TILE_WIDTH + cell_column * 4 + x] = table[parity][start + k * LANE_COUNT + x]


@ti.func
def compute_cell_masks(half_masks: Static, footprints: Static, origin: Vector, height: int):
    """Stores each splat's mask of covered cells: the tile's left half, and BATCH_SIZE later its right half."""
    for k in range(2 * BATCH_SIZE):
        half_masks[k] = 0
    for column in range(8):
        for batch_index in range(BATCH_SIZE):
            footprint = ti.Vector([footprints[k * BATCH_SIZE + batch_index] for k in ti.static(range(FOOTPRINT_WIDTH))])
            rows = compute_row_range(footprint, origin.x + 4 * column, 4, height, 0.01) - origin.y
            first, end = ti.min(ti.max(ti.Vector([rows[0], rows[1] + 1]) >> 1, 0), 8)
            cell_mask = ti.select(rows[1] > rows[0], (1 << end) - (1 << first), 0)
            half = (column >> 2) * BATCH_SIZE + batch_index
            half_masks[half] = half_masks[half] | (
                ti.select(footprint[SHAPE] == ELLIPSE, cell_mask, 255) << 8 * (column & 3)
            )


@ti.func
def join_mask(left: int, right: int) -> ti.u64:
    return ti.cast(ti.cast(left, ti.u32), ti.u64) | (ti.cast(right, ti.u64) << 32)


@ti.func
def split_mask(cell_mask: ti.u64) -> Any:
    return ti.cast(cell_mask, ti.i32), ti.cast(cell_mask >> 32, ti.i32)


@ti.func
def split_by_parity(cell_mask: ti.u64) -> Any:
    return cell_mask & ti.u64(_EVEN_CELLS), cell_mask & ~ti.u64(_EVEN_CELLS)


@ti.func
def find_first_cell(cell_mask: ti.u64) -> int:
    """The index of the lowest set bit, or 64."""
    return ti.cast(ti.math.popcnt(~cell_mask & (cell_mask - 1)), ti.i32)


@ti.func
def append_work_items(work_items: Static, item_count: int, batch_index: int, cell_mask: ti.u64) -> int:
    """Appends the work items that cover `cell_mask` to a list of `item_count`, and returns its new length."""
    new_count = item_count
    even, odd = split_by_parity(cell_mask)
    while even | odd:
        work_items[new_count] = batch_index << 16 | find_first_cell(odd) << 8 | find_first_cell(even)
        new_count, even, odd = new_count + 1, even & (even - 1), odd & (odd - 1)
    return new_count


@ti.func
def decode_work_item(work_items: Static, item_index: int) -> Any:
    """Returns the splat's index in the batch, and the two slots. The bit masks prove to LLVM that nothing overflows."""
    item = work_items[item_index]
    return (item >> 16) & (BATCH_SIZE - 1), ti.Vector([item >> 1, item >> 9]) & 63
