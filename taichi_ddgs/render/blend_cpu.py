"""Alpha blending on a CPU: one thread per tile, and one SIMD vector per cell of 4×2 pixels.

A batch of splats is expanded into work items, which cover the unsaturated cells that each splat overlaps. Each stage of
the computation is a separate loop over the work items, because one long loop would stall on its dependency chain.
"""

from typing import Any

from taichi_ddgs.device.language import Array, Static, Vector, clamp_min, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.render.cells import (
    BATCH_SIZE,
    LANE_COUNT,
    SLOT_COUNT,
    TILE_HEIGHT,
    TILE_WIDTH,
    AlignedArray,
    allocate_cell_table,
    append_work_items,
    compute_cell_masks,
    copy_pixel_row,
    decode_work_item,
    find_first_cell,
    get_cell,
    get_pixel_offset,
    join_mask,
    load_lane,
    load_pairs,
    load_plane_column,
    split_by_parity,
    split_mask,
    store_lane,
    store_pairs,
)
from taichi_ddgs.render.footprint import FOOTPRINT_WIDTH
from taichi_ddgs.render.layout import NEAR, OPACITY, SPLAT_WIDTH, TRANSMITTANCE_MIN
from taichi_ddgs.render.pixel import TRANSMITTANCE, Pair, blend_splat, compute_alpha, intersect_splat, write_pixel
from taichi_ddgs.render.tiles import (
    BLEND_END,
    END,
    END_TILE,
    FIRST_TILE,
    HEIGHT,
    SCRATCH,
    SORT_KEY,
    SPLAT_INDEX,
    START,
    WIDTH,
    TileRange,
    get_tile_origin,
)
from taichi_ddgs.render.variant import FEATURE_GROUP

MAX_FEATURE_COUNT = 64
"""Per launch. Each takes 2.7 kB of a thread's stack, which is 512 kB on macOS."""
TILES_PER_TASK = 4
"""Adjacent tiles share splats and prefetched pixels in a core's cache. Fewer balance the threads' loads better."""
CHUNK_SIZE = 32
"""Work items per pass through the stages. More amortise the loop overhead; fewer keep `hits` in the L1 cache."""

# `hits` passes values from stage to stage. It has a plane for each, which holds a `Pair` for each lane of each item.
HIT_ALPHA, HIT_DEPTH, HIT_INVERSE_DENOMINATOR, HIT_OPACITY, HIT_PLANE_COUNT = range(5)
_ALPHA_INTERLEAVE = 2
"""Work items whose alphas are computed together. More hide the polynomial's latency, until the registers run out."""
_RUN_LENGTH = CHUNK_SIZE // _ALPHA_INTERLEAVE * LANE_COUNT
"""A plane is a run of this many floats for each parity of each interleaved item."""
PLANE_LENGTH = 2 * _ALPHA_INTERLEAVE * _RUN_LENGTH


@ti.func
def _get_hit_index(plane: Static, item: int, lane: int) -> int:
    run, position = item & (_ALPHA_INTERLEAVE - 1), (item & (CHUNK_SIZE - 1)) // _ALPHA_INTERLEAVE
    return plane * PLANE_LENGTH + 2 * run * _RUN_LENGTH + position * LANE_COUNT + lane


@ti.func
def load_hit(hits: Static, plane: Static, item: int, lane: int) -> Any:
    index = _get_hit_index(plane, item, lane)
    return Pair(hits[index], hits[index + _RUN_LENGTH])


@ti.func
def store_hit(hits: Static, plane: Static, item: int, lane: int, pair: Vector):
    index = _get_hit_index(plane, item, lane)
    hits[index], hits[index + _RUN_LENGTH] = pair


@ti.func
def fetch_splat(batch: Static, batch_index: int, buffers: Static, splat_index: int):
    for k in ti.static(range(SPLAT_WIDTH)):
        batch[batch_index * SPLAT_WIDTH + k] = buffers.splats[splat_index, k]


@ti.func
def fetch_features(batch_features: Static, batch_index: int, features: Static, splat_index: int, first_feature: int):
    feature_count = ti.static(batch_features.shape[0] // BATCH_SIZE)
    for k in range(feature_count):
        batch_features[batch_index * feature_count + k] = features[splat_index, first_feature + k]


@ti.func
def load_work_item(work_items: Static, item_index: int, batch: Static) -> Any:
    batch_index, slots = decode_work_item(work_items, item_index)
    return batch_index, ti.Vector([batch[batch_index * SPLAT_WIDTH + k] for k in ti.static(range(SPLAT_WIDTH))]), slots


@ti.func
def make_pixel_centres(origin: Vector) -> Any:
    """A cell table of x and y."""
    pixel_centres = allocate_cell_table(2)
    for slot in range(SLOT_COUNT):
        for lane in range(LANE_COUNT):
            even, odd = [origin + get_pixel_offset(get_cell(slot, parity), lane) + 0.5 for parity in ti.static((0, 1))]
            store_pairs(pixel_centres, ti.Vector([slot, slot]), lane, 0, [Pair(even.x, odd.x), Pair(even.y, odd.y)])
    return pixel_centres


@ti.func
def compute_hits(
    hits: Static,
    work_items: Static,
    first_item: int,
    chunk_length: int,
    batch: Static,
    pixel_centres: Static,
    near: float,
    variant: Static,
):
    """Stores `intersect_splat`'s result for a chunk of work items, with ρ² replaced by alpha."""
    for item in range(chunk_length):
        _, splat, slots = load_work_item(work_items, first_item + item, batch)
        for lane in range(LANE_COUNT):
            x, y = load_pairs(pixel_centres, slots, lane, 0, 2)
            ray_hit = intersect_splat(splat, x, y, variant)
            for plane in ti.static(range(HIT_OPACITY)):
                store_hit(hits, plane, item, lane, ray_hit[plane])
            store_hit(hits, HIT_OPACITY, item, lane, Pair(splat[OPACITY]))
    position_count = ((chunk_length + _ALPHA_INTERLEAVE - 1) & (2 * CHUNK_SIZE - 1)) // _ALPHA_INTERLEAVE
    for index in range(ti.min(position_count * LANE_COUNT, _RUN_LENGTH)):
        opacity, rho_squared, depth = [
            ti.Vector(
                [hits[plane * PLANE_LENGTH + run + index] for run in ti.static(range(0, PLANE_LENGTH, _RUN_LENGTH))]
            )
            for plane in ti.static((HIT_OPACITY, HIT_ALPHA, HIT_DEPTH))
        ]
        alpha = compute_alpha(opacity, rho_squared, depth, near, variant)
        for run in ti.static(range(alpha.n)):
            hits[HIT_ALPHA * PLANE_LENGTH + run * _RUN_LENGTH + index] = alpha[run]


@ti.func
def _reduce_max(lanes: Vector) -> float:
    quad = clamp_min(lanes[:4], lanes[4:])
    pair = clamp_min(quad[:2], quad[2:])
    return clamp_min(pair[0], pair[1])


@ti.func
def _find_saturated_cells(states: Static, cell_mask: ti.u64, variant: Static) -> Any:
    """The masks of the cells that later splats cannot change, and of those from which they get no gradient."""
    saturated_mask, occluded_mask, parity_masks = ti.u64(0), ti.u64(0), split_by_parity(cell_mask)
    for parity in ti.static(range(2)):
        remaining_mask = parity_masks[parity]
        while remaining_mask:
            cell = find_first_cell(remaining_mask) & 63
            first = ((cell >> 1) * variant.state_length + TRANSMITTANCE) * LANE_COUNT
            transmittances = ti.Vector([states[parity][first + k] for k in ti.static(range(LANE_COUNT))])
            max_transmittance = _reduce_max(transmittances)
            saturated_mask |= ti.cast(max_transmittance < TRANSMITTANCE_MIN, ti.u64) << cell
            occluded_mask |= ti.cast(max_transmittance < variant.min_gradient_transmittance, ti.u64) << cell
            remaining_mask &= remaining_mask - 1
    return saturated_mask, occluded_mask


@ti.func
def _blend_features(
    feature_states: Static, hits: Static, work_items: Static, first_item: int, chunk_length: int, batch_features: Static
):
    """Adds the features of a chunk of work items, whose weights are in the plane HIT_ALPHA."""
    feature_count = ti.static(batch_features.shape[0] // BATCH_SIZE)
    for item in range(chunk_length):
        batch_index, slots = decode_work_item(work_items, first_item + item)
        for group in range(feature_count // FEATURE_GROUP):
            for lane in range(LANE_COUNT):
                weight = load_hit(hits, HIT_ALPHA, item, lane)
                for k in ti.static(range(FEATURE_GROUP)):
                    feature = group * FEATURE_GROUP + k
                    total = load_pairs(feature_states, slots, lane, feature, 1)[0]
                    total += weight * batch_features[batch_index * feature_count + feature]
                    store_pairs(feature_states, slots, lane, feature, [total])


@ti.func
def _write_features(
    image: Static, first_channel: int, feature_states: Static, origin: Vector, size: Vector, count: Static
):
    plane = AlignedArray(TILE_WIDTH)
    for feature in range(count):
        for row in range(size.y):
            copy_pixel_row(feature_states, feature, plane, 1, row, False)
            for column in range(size.x):
                image[first_channel + feature, origin.y + row, origin.x + column] = plane[column]


@kernel
def blend_splats(
    buffers: Static,
    tile_range: TileRange,
    tiles: Array,
    intersections: Array,
    image: Array,
    features: Array,
    first_feature: int,
    variant: Static,
):
    state_length, feature_count = ti.static(variant.state_length, variant.feature_count)
    ti.loop_config(block_dim=TILES_PER_TASK)
    for tile in range(tile_range[FIRST_TILE], tile_range[END_TILE]):
        origin, near = get_tile_origin(tile, tile_range[WIDTH]), buffers.uniforms[None][NEAR]
        size = ti.min(tile_range[:2] - origin, ti.Vector([TILE_WIDTH, TILE_HEIGHT]))
        states, pixel_centres = allocate_cell_table(state_length), make_pixel_centres(origin)
        batch = AlignedArray(BATCH_SIZE * SPLAT_WIDTH)
        footprints = AlignedArray(BATCH_SIZE * FOOTPRINT_WIDTH)
        half_masks = AlignedArray(2 * BATCH_SIZE, ti.i32)
        work_items = AlignedArray(BATCH_SIZE * SLOT_COUNT, ti.i32)
        hits = AlignedArray(HIT_PLANE_COUNT * PLANE_LENGTH)
        feature_states = allocate_cell_table(feature_count)
        batch_features = AlignedArray(BATCH_SIZE * feature_count)
        active_mask, occluded_mask = ti.u64(0), ti.u64(0)
        for cell in range(2 * SLOT_COUNT):
            active_mask |= ti.cast((get_pixel_offset(cell, 0) < size).all(), ti.u64) << cell
        for slot in range(SLOT_COUNT):
            for lane in range(LANE_COUNT):
                initial_state = [Pair(ti.static(float(k == TRANSMITTANCE))) for k in ti.static(range(state_length))]
                store_pairs(states, ti.Vector([slot, slot]), lane, 0, initial_state)
        if ti.static(feature_count):
            for k in range(SLOT_COUNT * feature_count * LANE_COUNT):
                feature_states[0][k], feature_states[1][k] = 0.0, 0.0
        cursor, end = tiles[tile, START], tiles[tile, END]
        while (cursor < end) & (active_mask != 0):
            batch_length, item_count, covered_mask = ti.min(BATCH_SIZE, end - cursor), 0, ti.u64(0)
            for batch_index in range(batch_length):  # a separate loop, so that the cache misses overlap
                splat_index = intersections[cursor + batch_index, SPLAT_INDEX]
                fetch_splat(batch, batch_index, buffers, splat_index)
                for k in ti.static(range(FOOTPRINT_WIDTH)):
                    footprints[k * BATCH_SIZE + batch_index] = buffers.footprints[splat_index][k]
                if ti.static(feature_count):
                    fetch_features(batch_features, batch_index, features, splat_index, first_feature)
            compute_cell_masks(half_masks, footprints, origin, tile_range[HEIGHT])
            for batch_index in range(batch_length):
                cell_mask = join_mask(half_masks[batch_index], half_masks[BATCH_SIZE + batch_index]) & active_mask
                # The backward pass reads the mask from the columns that the sort no longer needs.
                intersections[cursor + batch_index, SORT_KEY], intersections[cursor + batch_index, SCRATCH] = (
                    split_mask(cell_mask & ~occluded_mask)
                )
                item_count = append_work_items(work_items, item_count, batch_index, cell_mask)
                covered_mask = covered_mask | cell_mask
            first_item = 0
            while first_item < item_count:
                chunk_length = ti.min(CHUNK_SIZE, item_count - first_item)
                compute_hits(hits, work_items, first_item, chunk_length, batch, pixel_centres, near, variant)
                for item in range(chunk_length):
                    _, splat, slots = load_work_item(work_items, first_item + item, batch)
                    for lane in range(LANE_COUNT):
                        alpha, depth = load_hit(hits, HIT_ALPHA, item, lane), load_hit(hits, HIT_DEPTH, item, lane)
                        weight = Pair(0.0)
                        for parity in ti.static(range(2)):  # in turn, since two states would not fit in the registers
                            state = load_lane(states, parity, slots[parity], lane, state_length)
                            weight[parity] = blend_splat(splat, alpha[parity], depth[parity], state, variant)
                            store_lane(states, parity, slots[parity], lane, state)
                        if ti.static(feature_count):
                            store_hit(hits, HIT_ALPHA, item, lane, weight)
                if ti.static(feature_count):
                    _blend_features(feature_states, hits, work_items, first_item, chunk_length, batch_features)
                first_item += CHUNK_SIZE
            newly_saturated, newly_occluded = _find_saturated_cells(states, covered_mask, variant)
            active_mask, occluded_mask = active_mask ^ newly_saturated, occluded_mask | newly_occluded
            cursor += batch_length
        tiles[tile, BLEND_END] = cursor
        planes = AlignedArray(state_length * TILE_WIDTH)
        for row in range(size.y):
            copy_pixel_row(states, 0, planes, state_length, row, False)
            for column in range(size.x):
                write_pixel(
                    image, origin.x + column, origin.y + row, load_plane_column(planes, column, state_length), variant
                )
        if ti.static(feature_count):
            _write_features(image, variant.channel_count + first_feature, feature_states, origin, size, feature_count)
