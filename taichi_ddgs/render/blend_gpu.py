"""Alpha blending and its backward pass on a GPU: one warp per 8×8 tile, and two pixels per thread."""

from typing import Any

from taichi_ddgs.device.language import Array, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.workgroup import WorkgroupArray, barrier
from taichi_ddgs.render.layout import CAMERA_NORMAL, COLOUR, NEAR, OPACITY, SPLAT_WIDTH, TRANSMITTANCE_MIN
from taichi_ddgs.render.pixel import (
    RAY_TRANSMITTANCE,
    SUFFIX_SUM,
    TRANSMITTANCE,
    Pair,
    blend_splat,
    blend_splat_backward,
    compute_alpha,
    compute_appearance_gradient,
    intersect_splat,
    intersect_splat_backward,
    prepare_pixel_gradient,
    write_pixel,
)
from taichi_ddgs.render.tiles import (
    BLEND_END,
    END,
    END_TILE,
    FIRST_TILE,
    HEIGHT,
    SORT_KEY,
    SPLAT_INDEX,
    START,
    WIDTH,
    TileRange,
    get_tile_origin,
)
from taichi_ddgs.render.variant import FEATURE_GROUP

MAX_FEATURE_COUNT = 32
"""Per launch. Each takes two registers of a thread."""
_WARP_SIZE = 32
_SUM_STRIDE = _WARP_SIZE + 2
"""In words. The padding puts threads that read two words at a time in different banks of shared memory."""


@ti.func
def _get_thread_pixels(thread: int, width: int) -> Any:
    """The column of a thread's two pixels, and their rows."""
    origin = get_tile_origin(thread >> 5, width)
    return origin.x + (thread & 7), origin.y + ((thread >> 3) & 3) + ti.Vector([0, 4])


@ti.func
def _fetch_batch(batch: Static, splat_indices: Static, lane: int, buffers: Static):
    """Copies splats to shared memory, each in one coalesced read by half a warp. An index of -1 loads splat 0."""
    barrier()
    for step in ti.static(range(_WARP_SIZE // 2)):
        batch[step * _WARP_SIZE + lane] = buffers.splats[ti.max(splat_indices[2 * step + (lane >> 4)], 0), lane & 15]
    barrier()


@ti.func
def _load_batch_splat(batch: Static, batch_index: int) -> Any:
    return ti.Vector([batch[(batch_index & (_WARP_SIZE - 1)) * SPLAT_WIDTH + k] for k in ti.static(range(SPLAT_WIDTH))])


@ti.func
def _fetch_features(batch_features: Static, splat_indices: Static, lane: int, features: Static, first_feature: int):
    """Follows `_fetch_batch`."""
    feature_count = ti.static(batch_features.shape[0] // _WARP_SIZE)
    for step in range(feature_count):
        index = step * _WARP_SIZE + lane
        splat_index = ti.max(splat_indices[index // feature_count], 0)
        batch_features[index] = features[splat_index, first_feature + index % feature_count]
    barrier()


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
    ti.loop_config(block_dim=_WARP_SIZE)
    for thread in range(tile_range[FIRST_TILE] * _WARP_SIZE, tile_range[END_TILE] * _WARP_SIZE):
        width, height = tile_range[WIDTH], tile_range[HEIGHT]
        tile, lane = thread >> 5, thread & (_WARP_SIZE - 1)
        x, y = _get_thread_pixels(thread, width)
        near = buffers.uniforms[None][NEAR]
        state = [Pair(ti.static(float(k == TRANSMITTANCE))) for k in ti.static(range(state_length))]
        feature_sums = [Pair(0.0) for _ in ti.static(range(feature_count))]
        batch = WorkgroupArray(_WARP_SIZE * SPLAT_WIDTH)
        batch_features = WorkgroupArray(_WARP_SIZE * feature_count + 1)
        contributed = WorkgroupArray(_WARP_SIZE, ti.i32)
        is_active = WorkgroupArray(1, ti.i32)
        splat_indices = WorkgroupArray(_WARP_SIZE, ti.i32)
        cursor = tiles[tile, START]
        end = tiles[tile, END]
        while cursor < end:
            batch_length = ti.min(_WARP_SIZE, end - cursor)
            barrier()
            is_active[0], contributed[lane] = 0, 0
            splat_indices[lane] = intersections[ti.min(cursor + lane, end - 1), SPLAT_INDEX]
            _fetch_batch(batch, splat_indices, lane, buffers)
            if ti.static(feature_count):
                _fetch_features(batch_features, splat_indices, lane, features, first_feature)
            for batch_index in range(batch_length):
                splat = _load_batch_splat(batch, batch_index)
                rho_squared, depth, _inverse = intersect_splat(splat, x + 0.5, y + 0.5, variant)
                alpha = compute_alpha(splat[OPACITY], rho_squared, depth, near, variant)
                has_gradient = state[TRANSMITTANCE] >= variant.min_gradient_transmittance
                weight = blend_splat(splat, alpha, depth, state, variant)
                for k in ti.static(range(feature_count)):
                    feature_sums[k] = feature_sums[k] + weight * batch_features[batch_index * feature_count + k]
                if ti.static(buffers.differentiable):
                    if ti.select(has_gradient, weight, 0.0).max() > 0:
                        contributed[batch_index] = 1
            if state[TRANSMITTANCE].max() >= TRANSMITTANCE_MIN:
                is_active[0] = 1
            barrier()
            if ti.static(buffers.differentiable):  # the backward pass skips intersections that changed no pixel
                if lane < batch_length:
                    intersections[cursor + lane, SORT_KEY] = contributed[lane]
            cursor += batch_length
            if is_active[0] == 0:
                break
        if lane == 0:
            tiles[tile, BLEND_END] = cursor
        for side in ti.static(range(2)):
            if x < width and y[side] < height:
                write_pixel(
                    image, x, y[side], ti.Vector([state[k][side] for k in ti.static(range(state_length))]), variant
                )
                for k in ti.static(range(feature_count)):
                    image[variant.channel_count + first_feature + k, y[side], x] = feature_sums[k][side]


@ti.func
def _load_pixel_gradient(image: Static, grad_image: Static, x: int, y: int, first_feature: int, variant: Static) -> Any:
    pixel = ti.Vector([image[c, y, x] for c in ti.static(range(variant.channel_count))])
    gradient = ti.Vector([grad_image[c, y, x] for c in ti.static(range(variant.channel_count))])
    return prepare_pixel_gradient(pixel, gradient, first_feature, variant)


@ti.func
def _load_backward_state(
    image: Static, grad_image: Static, x: int, y: Vector, size: Vector, first_feature: int, variant: Static
) -> Any:
    """The `Pair`s of `grad_pixel`, `ray_state` and the gradients of the features. Beyond `size`, none transmits."""
    column, rows = ti.min(x, size.x - 1), ti.min(y, size.y - 1)
    upper_gradient, upper_state = _load_pixel_gradient(image, grad_image, column, rows[0], first_feature, variant)
    lower_gradient, lower_state = _load_pixel_gradient(image, grad_image, column, rows[1], first_feature, variant)
    grad_pixel = [Pair(upper_gradient[k], lower_gradient[k]) for k in ti.static(range(variant.grad_pixel_length))]
    ray_state = [Pair(upper_state[k], lower_state[k]) for k in ti.static(range(variant.ray_state_length))]
    ray_state[RAY_TRANSMITTANCE] = ti.select(y < size.y, ti.select(x < size.x, 1.0, 0.0), 0.0)
    grad_features = [Pair(0.0) for _ in ti.static(range(variant.feature_count))]
    for k, side in ti.static(ti.ndrange(variant.feature_count, 2)):
        channel = variant.channel_count + first_feature + k
        grad_features[k][side] = grad_image[channel, rows[side], column]
        ray_state[SUFFIX_SUM][side] += grad_features[k][side] * image[channel, rows[side], column]
    return grad_pixel, ray_state, grad_features


@ti.func
def _store_lane(lane_sums: Static, first: Static, lane: int, values: Vector):
    for k in ti.static(range(values.n)):
        lane_sums[(first + k) * _SUM_STRIDE + lane] = values[k]


@ti.func
def _sum_half_warp(lane_sums: Static, component: int, lane: int) -> float:
    """Two threads per component of the gradient each reduce half of the warp's values."""
    total = 0.0
    for k in ti.static(range(_WARP_SIZE // 2)):
        total += lane_sums[component * _SUM_STRIDE + (lane & 16) + k]
    return total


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
    variant: Static,
):
    feature_count = ti.static(variant.feature_count)
    ti.loop_config(block_dim=_WARP_SIZE)
    for thread in range(tile_range[FIRST_TILE] * _WARP_SIZE, tile_range[END_TILE] * _WARP_SIZE):
        tile, lane = thread >> 5, thread & (_WARP_SIZE - 1)
        x, y = _get_thread_pixels(thread, tile_range[WIDTH])
        near = buffers.uniforms[None][NEAR]
        grad_pixel, ray_state, grad_feature_pixel = _load_backward_state(
            image, grad_image, x, y, tile_range[:2], first_feature, variant
        )
        batch = WorkgroupArray(_WARP_SIZE * SPLAT_WIDTH)
        batch_features = WorkgroupArray(_WARP_SIZE * feature_count + 1)
        splat_indices = WorkgroupArray(_WARP_SIZE, ti.i32)
        lane_sums = WorkgroupArray(variant.gradient_width * _SUM_STRIDE)
        if ti.static(not variant.has_geometry):
            _store_lane(lane_sums, CAMERA_NORMAL, lane, ti.Vector([0.0, 0.0, 0.0]))
        cursor, end = tiles[tile, START], tiles[tile, BLEND_END]
        while cursor < end:
            batch_length = ti.min(_WARP_SIZE, end - cursor)
            row = ti.min(cursor + lane, end - 1)
            splat_indices[lane] = ti.select(intersections[row, SORT_KEY], intersections[row, SPLAT_INDEX], -1)
            _fetch_batch(batch, splat_indices, lane, buffers)
            if ti.static(feature_count):
                _fetch_features(batch_features, splat_indices, lane, features, first_feature)
            for batch_index in range(batch_length):
                splat_index = splat_indices[batch_index]
                if splat_index >= 0:
                    splat = _load_batch_splat(batch, batch_index)
                    ray_hit = intersect_splat(splat, x + 0.5, y + 0.5, variant)
                    alpha = compute_alpha(splat[OPACITY], ray_hit[0], ray_hit[1], near, variant)
                    feature_grad_weight = Pair(0.0)
                    for k in ti.static(range(feature_count)):
                        feature_grad_weight += grad_feature_pixel[k] * batch_features[batch_index * feature_count + k]
                    weight, grad_log_alpha, grad_depth = blend_splat_backward(
                        splat, alpha, ray_hit[1], feature_grad_weight, grad_pixel, ray_state, variant
                    )
                    gradient, absolute_gradient = intersect_splat_backward(
                        splat, x + 0.5, y + 0.5, ray_hit, grad_log_alpha, grad_depth, variant
                    )
                    _store_lane(lane_sums, 0, lane, gradient)
                    _store_lane(lane_sums, COLOUR, lane, compute_appearance_gradient(weight, grad_pixel, variant))
                    for k in ti.static(range(feature_count)):
                        lane_sums[(SPLAT_WIDTH + k) * _SUM_STRIDE + lane] = weight.dot(grad_feature_pixel[k])
                    if ti.static(variant.absolute_gradient):
                        _store_lane(lane_sums, variant.absolute_column, lane, absolute_gradient)
                    barrier()
                    component = lane & 15
                    total = _sum_half_warp(lane_sums, component, lane)
                    if total != 0:
                        buffers.splats.grad[splat_index, component] += total
                    for first in ti.static(range(0, feature_count, FEATURE_GROUP)):
                        total = _sum_half_warp(lane_sums, SPLAT_WIDTH + first + component, lane)
                        grad_features[splat_index, first_feature + first + component] += total
                    if ti.static(variant.absolute_gradient):
                        if component < 2:
                            total = _sum_half_warp(lane_sums, variant.absolute_column + component, lane)
                            absolute_gradients[splat_index, component] += total
                    barrier()
            barrier()
            cursor += batch_length
