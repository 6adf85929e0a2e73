"""PatchMatch stereo on slanted planes, with red-black checkerboard propagation.

All views finish one pyramid level before any starts the next. A plane's cost then includes its disagreement with the
source views' coarser planes, which keeps weak texture from leaving the solution that a larger patch found.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from taichi_ddgs.device.buffers import DeviceArray, allocate_zeros
from taichi_ddgs.device.language import Array, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.rng import sample_uniform
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.images.cache import (
    HEIGHT,
    LEVEL_COUNT,
    NEIGHBOUR_COUNT,
    OFFSET,
    WIDTH,
    ImageCache,
    ImageRegion,
    get_image_region,
    get_intrinsics,
    load_view_pair,
)
from taichi_ddgs.images.neighbours import compute_depth_grid
from taichi_ddgs.stereo.patch import compute_ncc, create_patch, load_reference_patch

COST = 3
"""The channel after a pixel's plane: 1 minus the mean of its two highest scores. A score is a source view's NCC, less
the penalty for inconsistency."""
_UNEVALUATED_COST, _TEXTURELESS_COST = 4.0, 3.0
_SOURCE_VIEW_COUNT = 4
"""Per pixel. More tolerate occlusion better; time grows in proportion."""
_UNSEEN_SCORE = 0.2
"""Of a source view that does not see the patch. Lower attracts planes to whatever depth more views do see."""
_INCONSISTENCY_PENALTY, _MAX_DISPARITY_ERROR = 0.2, 3.0
"""In NCC, reached at this many pixels from the source view's coarser plane. A higher penalty is steadier on weak
texture, and recovers less of the detail that the coarser level missed."""
_MIN_CONTRAST = 0.7
"""A patch's standard deviation in grey levels. Lower matches fainter texture, but spends time on noise."""
_CONVERGED_COST = 0.15
"""In 1 - NCC. Pixels below it skip the random restart. Lower escapes more local minima, and costs time."""
_MIN_COARSEST_PIXEL_COUNT = 4000
"""A smaller coarsest level converges faster and spans larger textureless areas, but loses thin objects."""
_INITIAL_ITERATION_COUNT, _ITERATION_COUNT = 4, 2
"""From random planes, and then at each level. More propagate planes further; time grows in proportion."""
MAX_SLOPE = 8.0
"""In pixel footprints per pixel: a slant of 83°. Steeper planes are mostly depth discontinuities."""
_MAX_DEPTH_RATIO = 100.0
"""To a view's typical depth. Planes may be this far, so that distant scenery does not match at a false depth."""
_MAX_NEARNESS_RATIO = 5.0
"""Propagation may bring a plane this many times nearer than the nearest expected depth, as the ground at one's feet."""
_MIN_PARALLAX_MARGIN = 0.1
"""In NCC: how much better than infinity a depth must match. Lower measures further scenery, and also the sky's
gradient and clouds."""

# The hypotheses that a pixel tests in one pass. 0 to 3 are propagated from the four directions.
_CURRENT_PLANE, _RANDOM_RESTART, _PERTURB_DEPTH, _PERTURB_SLANT, _INFINITY = -1, 4, 5, 6, 7


def estimate_planes(
    images: ImageCache, level: int, depth_ranges: np.ndarray, progress: Progress = ignore_progress
) -> Iterator[np.ndarray]:
    """For each view, (height, width, 4): each pixel's plane, as `stereo.patch` defines it, and its cost, at `level`.

    `depth_ranges` has each view's nearest and typical depth. The source views of `images` are chosen again, once the
    coarsest planes show what each view sees.
    """
    pixel_count = np.median([camera.width * camera.height for camera in images.cameras])
    coarsest_level = max(level, min(LEVEL_COUNT - 1, int(np.log2(pixel_count / _MIN_COARSEST_PIXEL_COUNT) / 2)))
    levels = [coarsest_level, *range(coarsest_level, level - 1, -1)]
    work_counts = [4 ** (coarsest_level - current_level) for current_level in levels]
    previous, depth_grids = allocate_zeros(ti.f32, (1, 4)), []
    for stage, current_level in enumerate(levels):
        is_last, previous_level = stage == len(levels) - 1, levels[stage - 1] if stage else -1
        results = DeviceArray(ti.f32, (1 if is_last else images.count_words(current_level), 4))
        for view, (min_depth, typical_depth, *_) in enumerate(depth_ranges):
            region = images.get_region(view, current_level)
            planes = allocate_zeros(ti.f32, (region[HEIGHT], region[WIDTH], 4))
            previous_region = images.get_region(view, previous_level) if stage else [0, 1, 1]
            _initialise_planes(previous, previous_region, max(previous_level - current_level, 0), planes)
            arguments = planes, images.greys, images.view_pairs, previous, previous_level, view, current_level
            pass_count = 2 * (_ITERATION_COUNT if stage else _INITIAL_ITERATION_COUNT)
            q_range = 1 / (_MAX_DEPTH_RATIO * typical_depth), 1 / min_depth
            for pass_index in range(pass_count):
                _update_planes(*arguments, pass_index, int(is_last and pass_index >= pass_count - 2), *q_range)
            done_count = len(depth_ranges) * sum(work_counts[:stage]) + (view + 1) * work_counts[stage]
            progress("Stereo", done_count // sum(work_counts), len(depth_ranges))
            if is_last:
                yield planes.to_numpy()
            else:
                _store_planes(planes, region, results)
            if not stage:
                values = planes.to_numpy()
                depth = (values[..., COST] < _CONVERGED_COST) / np.maximum(values[..., 0], 1e-9)
                depth_grids.append(compute_depth_grid(depth, images.source_depths[view]))
        if not stage:
            images.choose_source_views(np.array(depth_grids))
        previous = results


@ti.func
def _extrapolate_plane(planes: Static, x: int, y: int, dx: float, dy: float) -> Any:
    """The plane of pixel (x, y), expressed at (x + dx, y + dy)."""
    return ti.Vector([planes[y, x, 0] + dx * planes[y, x, 1] + dy * planes[y, x, 2], planes[y, x, 1], planes[y, x, 2]])


@ti.func
def _sample_stored_plane(stored: Static, region: Vector, position: Vector) -> Any:
    """The plane of the pixel that contains `position`, expressed at `position`, and its cost."""
    pixel = ti.max(ti.min(ti.cast(position, ti.i32), region[WIDTH:] - 1), 0)
    index, offset = region[OFFSET] + pixel.y * region[WIDTH] + pixel.x, position - pixel - 0.5
    plane = ti.Vector([stored[index, k] for k in ti.static(range(4))])
    plane[0] += plane[1:3].dot(offset)
    return plane


@kernel
def _store_planes(planes: Array, region: ImageRegion, stored: Array):
    for y, x, k in planes:
        stored[region[OFFSET] + y * region[WIDTH] + x, k] = planes[y, x, k]


@kernel
def _initialise_planes(stored: Array, region: ImageRegion, level_difference: int, planes: Array):
    for y, x in ti.ndrange(planes.shape[0], planes.shape[1]):
        scale = 1 / (1 << level_difference)
        plane = _sample_stored_plane(stored, region, (ti.Vector([x, y]) + 0.5) * scale)
        planes[y, x, 0], planes[y, x, 1], planes[y, x, 2] = plane[0], plane[1] * scale, plane[2] * scale
        planes[y, x, COST] = _UNEVALUATED_COST


@ti.func
def _propagate_plane(planes: Static, x: int, y: int, direction: int) -> Any:
    """The lowest-cost plane among three pixels of the opposite parity in `direction` (0 to 3), or zero if none."""
    dx, dy = (direction & 1) * (direction - 2), (1 - (direction & 1)) * (direction - 1)
    plane, min_cost = ti.Vector([0.0, 0.0, 0.0]), _TEXTURELESS_COST
    for distance in ti.static((1, 3, 7)):
        u, v = x + distance * dx, y + distance * dy
        if ti.min(u, v) >= 0 and u < planes.shape[1] and v < planes.shape[0]:
            if planes[v, u, COST] < min_cost:
                plane, min_cost = _extrapolate_plane(planes, u, v, x - u, y - v), planes[v, u, COST]
    return plane


@ti.func
def _compute_inconsistency(view_pairs: Static, stored: Static, stored_level: int, pair: Vector, point: Vector) -> float:
    """From 0 to 1: how far `point` = (x, y, q) is from the plane that the source view of `pair` has stored there."""
    view, level, row = pair
    homography, epipole = load_view_pair(view_pairs, view, level, row)
    warped = homography @ ti.Vector([point.x, point.y, 1.0]) + point.z * epipole
    inverse_z = 1 / warped.z
    position, region = warped[:2] * inverse_z, get_image_region(view_pairs, view, stored_level, row)
    source_q = _sample_stored_plane(stored, region, position / (1 << stored_level - level))[0]
    disparity_error = (source_q - point.z * inverse_z) * (epipole[:2] - position * epipole.z).norm()
    return ti.min(ti.abs(disparity_error) / _MAX_DISPARITY_ERROR, 1.0)


@ti.func
def _compute_cost(
    patch: Static,
    greys: Static,
    view_pairs: Static,
    stored: Static,
    stored_level: int,
    view: int,
    level: int,
    x: int,
    y: int,
    plane: Vector,
) -> float:
    best_score, second_score, view_count = _UNSEEN_SCORE, _UNSEEN_SCORE, 0
    for row in range(1, 1 + NEIGHBOUR_COUNT):
        if view_count == _SOURCE_VIEW_COUNT or view_pairs[view, level, row, WIDTH] == 0:
            break
        pair = ti.Vector([view, level, row])
        score, _, _ = compute_ncc(patch, greys, view_pairs, pair, x, y, plane, False)
        view_count += ti.select(score > -1, 1, 0)
        if score > second_score and stored_level >= 0:
            point = ti.Vector([x + 0.5, y + 0.5, plane[0]])
            score -= _INCONSISTENCY_PENALTY * _compute_inconsistency(view_pairs, stored, stored_level, pair, point)
        best_score, second_score = ti.max(best_score, score), ti.max(second_score, ti.min(best_score, score))
    return 1 - ti.select(view_pairs[view, level, 2, WIDTH] > 0, (best_score + second_score) / 2, best_score)


@kernel
def _update_planes(
    planes: Array,
    greys: Array,
    view_pairs: Array,
    stored: Array,
    stored_level: int,
    view: int,
    level: int,
    pass_index: int,
    is_final: int,
    q_min: float,
    q_max: float,
):
    """Updates the pixels of one checkerboard parity. They read only the other parity, so threads do not race."""
    for y, half_x in ti.ndrange(planes.shape[0], (planes.shape[1] + 1) // 2):
        x = 2 * half_x + ((y + pass_index) & 1)
        if x >= planes.shape[1]:
            continue
        plane, cost = _extrapolate_plane(planes, x, y, 0, 0), planes[y, x, COST]
        if cost == _TEXTURELESS_COST:
            continue
        patch = create_patch()
        if load_reference_patch(patch, greys, get_image_region(view_pairs, view, level, 0), x, y) < _MIN_CONTRAST:
            planes[y, x, COST] = _TEXTURELESS_COST
            continue
        fx = get_intrinsics(view_pairs, view, level)[0]
        for hypothesis in range(ti.select(cost == _UNEVALUATED_COST, _CURRENT_PLANE, 0), _INFINITY + is_final):
            candidate, q_per_footprint = plane, plane[0] / fx
            seed = ((view * LEVEL_COUNT + level) * 8 + stored_level + 1) * 128 + pass_index * 8 + hypothesis
            noise = 2 * sample_uniform(seed, y * planes.shape[1] + x, 3) - 1
            tested_level = stored_level
            if hypothesis == _INFINITY:
                candidate, tested_level = ti.Vector([q_min, 0.0, 0.0]), -1
            elif 0 <= hypothesis < 4:
                candidate = _propagate_plane(planes, x, y, hypothesis)
                if (ti.abs(candidate - plane) < q_per_footprint * ti.Vector([0.3, 0.1, 0.1])).all():
                    continue  # too close to the current plane to be worth an evaluation
            elif hypothesis == _RANDOM_RESTART:
                if cost < _CONVERGED_COST:
                    continue
                q = q_min + (q_max - q_min) * (noise[0] + 1) / 2
                candidate = ti.Vector([q, noise[1] * q / fx, noise[2] * q / fx])
                candidate[1:] *= 1 + 4 * noise[1:] ** 4  # mostly gentle slants, but also that of a road
            elif hypothesis == _PERTURB_DEPTH:
                candidate[0] += noise[0] * q_per_footprint * (0.5 + 6 * ti.min(cost, 1.0))
            elif hypothesis == _PERTURB_SLANT:
                candidate += noise * q_per_footprint * ti.Vector([0.2, 0.5, 0.5])
            if (
                candidate[0] >= q_min
                and candidate[0] <= _MAX_NEARNESS_RATIO * q_max
                and candidate[1:].norm() * fx < MAX_SLOPE * candidate[0]
            ):
                candidate_cost = _compute_cost(
                    patch, greys, view_pairs, stored, tested_level, view, level, x, y, candidate
                )
                if hypothesis == _INFINITY:
                    cost = ti.select(candidate_cost < cost + _MIN_PARALLAX_MARGIN, _TEXTURELESS_COST, cost)
                elif candidate_cost < cost:
                    plane, cost = candidate, candidate_cost
        for k in ti.static(range(3)):
            planes[y, x, k] = plane[k]
        planes[y, x, COST] = cost
