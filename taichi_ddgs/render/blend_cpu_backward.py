"""The backward pass of `blend_cpu`. Its result does not depend on the number of threads or on their timing.

Each tile stores a partial gradient for each of its intersections. Those of a splat are then summed in tile order.
"""

from typing import Any

from taichi_ddgs.device.language import Array, Static, Vector, get_config, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.workgroup import WorkgroupArray
from taichi_ddgs.render.blend_cpu import (
    CHUNK_SIZE,
    HIT_ALPHA,
    HIT_DEPTH,
    HIT_OPACITY,
    HIT_PLANE_COUNT,
    PLANE_LENGTH,
    TILES_PER_TASK,
    compute_hits,
    fetch_features,
    fetch_splat,
    load_hit,
    load_work_item,
    make_pixel_centres,
    store_hit,
)
from taichi_ddgs.render.cells import (
    BATCH_SIZE,
    LANE_COUNT,
    SLOT_COUNT,
    TILE_HEIGHT,
    TILE_WIDTH,
    AlignedArray,
    allocate_cell_table,
    append_work_items,
    copy_pixel_row,
    decode_work_item,
    join_mask,
    load_pairs,
    load_plane_column,
    store_pairs,
)
from taichi_ddgs.render.layout import COLOUR, NEAR, SPLAT_WIDTH, load_splat
from taichi_ddgs.render.pixel import (
    RAY_TRANSMITTANCE,
    SUFFIX_SUM,
    blend_splat_backward,
    compute_appearance_gradient,
    intersect_splat_backward,
    prepare_pixel_gradient,
)
from taichi_ddgs.render.tiles import (
    BLEND_END,
    END_TILE,
    FIRST_TILE,
    SCRATCH,
    SORT_KEY,
    SPLAT_INDEX,
    START,
    WIDTH,
    TileRange,
    get_tile_origin,
)
from taichi_ddgs.render.variant import FEATURE_GROUP

# Once a chunk's alphas are used, their plane holds the gradient of log(alpha). That of the opacities holds in turn the
# features' share of the gradient of the weight, and the gradient of the depth.
_HIT_GRAD_LOG_ALPHA, _HIT_FEATURE_GRAD_WEIGHT, _HIT_GRAD_DEPTH, _HIT_WEIGHT = (
    HIT_ALPHA,
    HIT_OPACITY,
    HIT_OPACITY,
    HIT_PLANE_COUNT,
)


@ti.func
def _accumulate_lane(lane_sums: Static, first: int, lane: int, values: Vector):
    for k in ti.static(range(values.n)):
        # `+=` would be atomic.
        lane_sums[(first + k) * LANE_COUNT + lane] = lane_sums[(first + k) * LANE_COUNT + lane] + values[k]


@ti.func
def _load_tile(
    image: Static, grad_image: Static, origin: Vector, size: Vector, first_feature: int, variant: Static
) -> Any:
    """Cell tables of `grad_pixel`, `ray_state` and the gradients of the features. They are zero beyond `size`."""
    grad_length, ray_length = ti.static(variant.grad_pixel_length, variant.ray_state_length)
    grad_pixels, ray_states = allocate_cell_table(grad_length), allocate_cell_table(ray_length)
    grad_feature_pixels = allocate_cell_table(variant.feature_count)
    # LLVM vectorises a copy from an ndarray only into an array with few other uses.
    pixel_planes, gradient_planes = [WorkgroupArray(variant.channel_count * TILE_WIDTH) for _ in ti.static(range(2))]
    grad_planes, ray_planes = AlignedArray(grad_length * TILE_WIDTH), AlignedArray(ray_length * TILE_WIDTH)
    for row in range(TILE_HEIGHT):
        y, column_count = origin.y + row, ti.select(row < size.y, size.x, 0)
        if column_count < TILE_WIDTH:
            for k in range(variant.channel_count * TILE_WIDTH):
                pixel_planes[k], gradient_planes[k] = 0.0, 0.0
        for c in range(variant.channel_count):
            for column in range(column_count):
                pixel_planes[c * TILE_WIDTH + column] = image[c, y, origin.x + column]
                gradient_planes[c * TILE_WIDTH + column] = grad_image[c, y, origin.x + column]
        for column in range(TILE_WIDTH):
            pixel = load_plane_column(pixel_planes, column, variant.channel_count)
            gradient = load_plane_column(gradient_planes, column, variant.channel_count)
            grad_pixel, ray_state = prepare_pixel_gradient(pixel, gradient, first_feature, variant)
            ray_state[RAY_TRANSMITTANCE] = ti.select(column < column_count, 1.0, 0.0)
            for k in ti.static(range(grad_length)):
                grad_planes[k * TILE_WIDTH + column] = grad_pixel[k]
            for k in ti.static(range(ray_length)):
                ray_planes[k * TILE_WIDTH + column] = ray_state[k]
        copy_pixel_row(grad_pixels, 0, grad_planes, grad_length, row, True)
        if ti.static(variant.feature_count):
            for feature in range(variant.feature_count):
                channel = variant.channel_count + first_feature + feature
                for column in range(column_count):
                    gradient, index = grad_image[channel, y, origin.x + column], SUFFIX_SUM * TILE_WIDTH + column
                    grad_planes[column] = gradient
                    ray_planes[index] = ray_planes[index] + gradient * image[channel, y, origin.x + column]
                copy_pixel_row(grad_feature_pixels, feature, grad_planes, 1, row, True)
        copy_pixel_row(ray_states, 0, ray_planes, ray_length, row, True)
    return grad_pixels, ray_states, grad_feature_pixels


@ti.func
def _dot_features(
    hits: Static,
    work_items: Static,
    first_item: int,
    chunk_length: int,
    batch_features: Static,
    grad_feature_pixels: Static,
):
    """Fills the plane _HIT_FEATURE_GRAD_WEIGHT."""
    feature_count = ti.static(batch_features.shape[0] // BATCH_SIZE)
    for item in range(chunk_length):
        batch_index, slots = decode_work_item(work_items, first_item + item)
        for group in range(feature_count // FEATURE_GROUP):
            for lane in range(LANE_COUNT):
                total = ti.select(group > 0, load_hit(hits, _HIT_FEATURE_GRAD_WEIGHT, item, lane), 0.0)
                gradients = load_pairs(grad_feature_pixels, slots, lane, group * FEATURE_GROUP, FEATURE_GROUP)
                for k in ti.static(range(FEATURE_GROUP)):
                    total += gradients[k] * batch_features[batch_index * feature_count + group * FEATURE_GROUP + k]
                store_hit(hits, _HIT_FEATURE_GRAD_WEIGHT, item, lane, total)


@ti.func
def _accumulate_feature_gradients(
    lane_sums: Static,
    hits: Static,
    work_items: Static,
    first_item: int,
    chunk_length: int,
    grad_feature_pixels: Static,
    variant: Static,
):
    for item in range(chunk_length):
        batch_index, slots = decode_work_item(work_items, first_item + item)
        for group in range(variant.feature_count // FEATURE_GROUP):
            for lane in range(LANE_COUNT):
                weight = load_hit(hits, _HIT_WEIGHT, item, lane)
                gradients = load_pairs(grad_feature_pixels, slots, lane, group * FEATURE_GROUP, FEATURE_GROUP)
                terms = ti.Vector([weight.dot(gradients[k]) for k in ti.static(range(FEATURE_GROUP))])
                first = batch_index * variant.gradient_width + SPLAT_WIDTH + group * FEATURE_GROUP
                _accumulate_lane(lane_sums, first, lane, terms)


@ti.func
def _add_partial_gradient(
    buffers: Static,
    grad_features: Static,
    absolute_gradients: Static,
    i: int,
    partial_gradients: Static,
    row: int,
    first_feature: int,
    variant: Static,
):
    """Adds the gradient of the intersection in `row` to that of splat i."""
    first = row * variant.gradient_width
    total = load_splat(buffers.splats.grad, i)
    total += ti.Vector([partial_gradients[first + k] for k in ti.static(range(SPLAT_WIDTH))])
    for k in ti.static(range(SPLAT_WIDTH)):
        buffers.splats.grad[i, k] = total[k]
    for k in range(variant.feature_count):
        column = first_feature + k
        grad_features[i, column] = grad_features[i, column] + partial_gradients[first + SPLAT_WIDTH + k]
    for k in ti.static(range(2 * variant.absolute_gradient)):
        absolute_gradients[i, k] = absolute_gradients[i, k] + partial_gradients[first + variant.absolute_column + k]


@kernel
def blend_splats_backward(
    buffers: Static,
    tile_range: TileRange,
    tiles: Array,
    intersections: Array,
    image: Array,
    grad_image: Array,
    features: Array,
    first_feature: int,
    grad_features: Array,
    absolute_gradients: Array,
    partial_gradients: Array,
    variant: Static,
):
    """`partial_gradients` is scratch space, with `variant.gradient_width` floats for each row of `intersections`."""
    gradient_width, feature_count = ti.static(variant.gradient_width, variant.feature_count)
    ti.loop_config(block_dim=TILES_PER_TASK)
    for tile in range(tile_range[FIRST_TILE], tile_range[END_TILE]):
        cursor, end = tiles[tile, START], tiles[tile, BLEND_END]
        if cursor == end:
            continue
        origin, near = get_tile_origin(tile, tile_range[WIDTH]), buffers.uniforms[None][NEAR]
        size = ti.min(tile_range[:2] - origin, ti.Vector([TILE_WIDTH, TILE_HEIGHT]))
        grad_pixels, ray_states, grad_feature_pixels = _load_tile(
            image, grad_image, origin, size, first_feature, variant
        )
        pixel_centres = make_pixel_centres(origin)
        batch = AlignedArray(BATCH_SIZE * SPLAT_WIDTH)
        batch_features = AlignedArray(BATCH_SIZE * feature_count)
        batch_rows = AlignedArray(BATCH_SIZE, ti.i32)
        work_items = AlignedArray(BATCH_SIZE * SLOT_COUNT, ti.i32)
        hits = AlignedArray((_HIT_WEIGHT + 1) * PLANE_LENGTH)
        lane_sums = AlignedArray(BATCH_SIZE * gradient_width * LANE_COUNT)
        sums = AlignedArray(BATCH_SIZE * gradient_width)
        while cursor < end:
            batch_length, item_count = 0, 0
            while (batch_length < BATCH_SIZE) & (cursor < end):
                cell_mask = join_mask(intersections[cursor, SORT_KEY], intersections[cursor, SCRATCH])
                batch_rows[batch_length] = cursor
                item_count = append_work_items(work_items, item_count, batch_length, cell_mask)
                batch_length, cursor = batch_length + ti.select(cell_mask != 0, 1, 0), cursor + 1
            for batch_index in range(batch_length):
                splat_index = intersections[batch_rows[batch_index], SPLAT_INDEX]
                fetch_splat(batch, batch_index, buffers, splat_index)
                if ti.static(feature_count):
                    fetch_features(batch_features, batch_index, features, splat_index, first_feature)
            for k in range(batch_length * gradient_width * LANE_COUNT):
                lane_sums[k] = 0.0
            first_item = 0
            while first_item < item_count:
                chunk_length = ti.min(CHUNK_SIZE, item_count - first_item)
                compute_hits(hits, work_items, first_item, chunk_length, batch, pixel_centres, near, variant)
                if ti.static(feature_count):
                    _dot_features(hits, work_items, first_item, chunk_length, batch_features, grad_feature_pixels)
                for item in range(chunk_length):
                    batch_index, splat, slots = load_work_item(work_items, first_item + item, batch)
                    for lane in range(LANE_COUNT):
                        grad_pixel = load_pairs(grad_pixels, slots, lane, 0, variant.grad_pixel_length)
                        ray_state = load_pairs(ray_states, slots, lane, 0, variant.ray_state_length)
                        alpha, depth, feature_grad_weight = [
                            load_hit(hits, plane, item, lane)
                            for plane in ti.static((HIT_ALPHA, HIT_DEPTH, _HIT_FEATURE_GRAD_WEIGHT))
                        ]
                        weight, grad_log_alpha, grad_depth = blend_splat_backward(
                            splat, alpha, depth, feature_grad_weight, grad_pixel, ray_state, variant
                        )
                        store_pairs(ray_states, slots, lane, 0, ray_state)
                        store_hit(hits, _HIT_GRAD_LOG_ALPHA, item, lane, grad_log_alpha)
                        store_hit(hits, _HIT_GRAD_DEPTH, item, lane, grad_depth)
                        store_hit(hits, _HIT_WEIGHT, item, lane, weight)
                for item in range(chunk_length):
                    batch_index, slots = decode_work_item(work_items, first_item + item)
                    for lane in range(LANE_COUNT):
                        grad_pixel = load_pairs(grad_pixels, slots, lane, 0, variant.grad_pixel_length)
                        weight = load_hit(hits, _HIT_WEIGHT, item, lane)
                        grad_appearance = compute_appearance_gradient(weight, grad_pixel, variant)
                        _accumulate_lane(lane_sums, batch_index * gradient_width + COLOUR, lane, grad_appearance)
                if ti.static(feature_count):
                    _accumulate_feature_gradients(
                        lane_sums, hits, work_items, first_item, chunk_length, grad_feature_pixels, variant
                    )
                for item in range(chunk_length):
                    batch_index, splat, slots = load_work_item(work_items, first_item + item, batch)
                    for lane in range(LANE_COUNT):
                        x, y = load_pairs(pixel_centres, slots, lane, 0, 2)
                        ray_hit = [load_hit(hits, plane, item, lane) for plane in ti.static(range(HIT_OPACITY))]
                        grad_log_alpha = load_hit(hits, _HIT_GRAD_LOG_ALPHA, item, lane)
                        grad_depth = load_hit(hits, _HIT_GRAD_DEPTH, item, lane)
                        gradient, absolute_gradient = intersect_splat_backward(
                            splat, x, y, ray_hit, grad_log_alpha, grad_depth, variant
                        )
                        _accumulate_lane(lane_sums, batch_index * gradient_width, lane, gradient)
                        if ti.static(variant.absolute_gradient):
                            first = batch_index * gradient_width + variant.absolute_column
                            _accumulate_lane(lane_sums, first, lane, absolute_gradient)
                first_item += CHUNK_SIZE
            for k in range(batch_length * gradient_width):
                sums[k] = ti.Vector([lane_sums[k * LANE_COUNT + lane] for lane in ti.static(range(LANE_COUNT))]).sum()
            for batch_index in range(batch_length):
                first = batch_rows[batch_index] * gradient_width
                for k in range(gradient_width):
                    partial_gradients[first + k] = sums[batch_index * gradient_width + k]
    # Each thread scans every tile for its own range of splats, so none needs an atomic.
    thread_count = ti.static(get_config().cpu_max_num_threads)
    ti.loop_config(block_dim=1)
    for thread in range(thread_count):
        range_length = buffers.count[None] // thread_count + 1
        for tile in range(tile_range[FIRST_TILE], tile_range[END_TILE]):
            for row in range(tiles[tile, START], tiles[tile, BLEND_END]):
                i = intersections[row, SPLAT_INDEX]
                is_owned = ti.cast(i - thread * range_length, ti.u32) < ti.cast(range_length, ti.u32)
                if is_owned & ((intersections[row, SORT_KEY] | intersections[row, SCRATCH]) != 0):
                    _add_partial_gradient(
                        buffers, grad_features, absolute_gradients, i, partial_gradients, row, first_feature, variant
                    )
