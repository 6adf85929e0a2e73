"""Planar interpolation of depth across textureless regions, between the measured pixels that surround them.

From each cell of a hole, rays in all directions find anchors: measured pixels that border the cell's colour. RANSAC
fits a plane to the anchors. One in front of the plane is on an occluder, and one behind it contradicts the plane. So
does a view that sees through it, which rejects a sheet stretched between two objects.
"""

from math import pi
from typing import Any

import numpy as np

from taichi_ddgs.device.language import Array, OutputArray, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.device.rng import sample_uniform
from taichi_ddgs.images.cache import CLEAR, HEIGHT, IGNORED, OFFSET, WIDTH, unpack_bytes
from taichi_ddgs.stereo.consistency import (
    COLOUR_MISMATCH,
    COLOUR_WORD,
    DEPTH_BITS,
    FREE_SPACE,
    MAX_INFERRED_CONFLICT_RATIO,
    VISIBLE,
    GeometricConsistencyFilter,
    observe_point,
)
from taichi_ddgs.stereo.data_types import StereoMap
from taichi_ddgs.stereo.patchmatch import MAX_SLOPE

_CELL_SIZE = 4
"""In pixels. Each cell gets one plane. Smaller cells follow narrower regions; time grows quadratically."""
_DIRECTION_COUNT, _ANCHORS_PER_DIRECTION = 24, 2
"""More directions find smaller markings. Later anchors lie beyond markings and occluders."""
_MAX_ANCHOR_COUNT = _DIRECTION_COUNT * _ANCHORS_PER_DIRECTION
_MAX_COLOUR_DISTANCE = 60
"""L1 over RGB, in 8-bit levels, within one region. Higher follows more shading, and crosses more object boundaries."""
_MAX_ANCHOR_GAP = 5
"""In pixels, from the region's colour to an anchor. It spans a blurred edge, and the patch that matched it."""
_TRIAL_COUNT = 96
"""More find planes with a lower inlier ratio; time grows in proportion."""
_MIN_INLIER_COUNT = 10
"""Fewer anchors complete more regions, with more accidental planes."""
_CONTRADICTION_WEIGHT = 0.3
"""Of an anchor behind the plane, against an inlier's 1. Higher is safer, but recesses and mismatches then block it."""
_MAX_LEVERAGE = 0.6
"""The variance of the fitted depth over an anchor's. It exceeds this outside the anchors, or if they are collinear."""
_MAX_ONE_SIDEDNESS = 0.6
"""The length of the mean direction to the inliers: 0 if they surround the cell, and 0.64 beside one straight edge.
Higher extends surfaces past their outlines, as a facade into the sky."""

Rays: Any = ti.types.matrix(3, 4, ti.f32)
"""Maps (x, y, 1, q) to q times a world position."""


def interpolate_planes(
    stereo_map: StereoMap, view: int, consistency: GeometricConsistencyFilter, tested_views: np.ndarray
) -> np.ndarray:
    """(height, width, 3): a plane as `stereo.patch` defines it, or zeros, for each hole pixel of `consistency`'s
    `view`.
    """
    camera = stereo_map.camera
    rays = Rays(np.c_[camera.rotation.T @ np.linalg.inv(camera.intrinsics), camera.position].tolist())
    cells = np.empty((-(-camera.height // _CELL_SIZE), -(-camera.width // _CELL_SIZE), 4), np.float32)
    planes = np.empty((camera.height, camera.width, 3), np.float32)
    _fit_cell_planes(*consistency.kernel_arguments, tested_views, view, rays, camera.fx, cells)
    _assign_cell_planes(*consistency.kernel_arguments[:3:2], view, cells, planes)
    return planes


@ti.func
def _load_pixel(regions: Static, pixels: Static, view: int, x: int, y: int) -> Any:
    """The depth, which is -1 if the pixel is masked, and the colour."""
    index = regions[view, OFFSET] + y * regions[view, WIDTH] + x
    colour = unpack_bytes(pixels[index, COLOUR_WORD])
    is_masked = colour[3] == IGNORED or colour[3] == CLEAR
    return ti.select(is_masked, -1.0, ti.bit_cast(pixels[index, DEPTH_BITS], ti.f32)), colour[:3]


@ti.func
def _find_anchors(anchors: Static, regions: Static, pixels: Static, view: int, centre: Vector, colour: Vector) -> int:
    """Fills `anchors` with (dx, dy, q) triples, and returns their number."""
    count, size = 0, ti.Vector([regions[view, WIDTH], regions[view, HEIGHT]])
    phase = sample_uniform(view, centre.y * size.x + centre.x, 1)[0]
    for direction in range(_DIRECTION_COUNT):
        angle = (direction + phase) * (2 * pi / _DIRECTION_COUNT)
        step, gap, end = ti.Vector([ti.cos(angle), ti.sin(angle)]), 0, count + _ANCHORS_PER_DIRECTION
        position = centre + 0.5 + step
        while count < end and position.min() >= 0 and (position - size).max() < 0:
            x, y = ti.cast(position, ti.i32)
            depth, other_colour = _load_pixel(regions, pixels, view, x, y)
            gap += 1
            if depth > 0 and gap <= _MAX_ANCHOR_GAP:
                anchors[3 * count], anchors[3 * count + 1], anchors[3 * count + 2] = (
                    x - centre.x,
                    y - centre.y,
                    1 / depth,
                )
                count, gap = count + 1, _MAX_ANCHOR_GAP
                position += _MAX_ANCHOR_GAP * step
            elif depth == 0 and ti.abs(other_colour - colour).sum() < _MAX_COLOUR_DISTANCE:
                gap = 0
            position += step
    return count


@ti.func
def _get_anchor(anchors: Static, index: int) -> Any:
    """Its row of the linear system for a plane, and its inverse depth."""
    return ti.Vector([1.0, anchors[3 * index], anchors[3 * index + 1]]), anchors[3 * index + 2]


@ti.func
def _score_plane(anchors: Static, count: int, plane: Vector, relative_tolerance: float) -> float:
    score = 0.0
    for index in range(count):
        row, q = _get_anchor(anchors, index)
        residual = (q - plane.dot(row)) / (q * relative_tolerance)
        score += ti.max(1 - residual * residual / 2, 0.0) - ti.select(residual < -2, _CONTRADICTION_WEIGHT, 0.0)
    return score


@ti.func
def _refit_plane(anchors: Static, count: int, plane: Vector, relative_tolerance: float) -> Any:
    """The least-squares plane of the inliers, and whether they determine it at the cell's centre."""
    normal_matrix, right_side = ti.Matrix.diag(3, 1e-3), ti.Vector([0.0, 0.0, 0.0])
    direction_sum = ti.Vector([0.0, 0.0])
    for index in range(count):
        row, q = _get_anchor(anchors, index)
        residual = q - plane.dot(row)
        if ti.abs(residual) < 1.4 * q * relative_tolerance:
            normal_matrix, right_side = normal_matrix + row.outer_product(row), right_side + residual * row
            direction_sum += row[1:].normalized()
    covariance, inlier_count = normal_matrix.inverse(), normal_matrix[0, 0]
    is_enclosed = direction_sum.norm() < _MAX_ONE_SIDEDNESS * inlier_count and covariance[0, 0] < _MAX_LEVERAGE
    return plane + covariance @ right_side, is_enclosed and inlier_count >= _MIN_INLIER_COUNT


@ti.func
def _compute_normal(rays: Rays, centre: Vector, plane: Vector) -> Any:
    """In the world, of either sign."""
    coefficients = ti.Vector([plane[1], plane[2], plane[0] - plane[1:].dot(centre + 0.5)])
    return (rays[:, :3].inverse().transpose() @ coefficients).normalized()


@kernel
def _fit_cell_planes(
    regions: Array,
    cameras: Array,
    pixels: Array,
    tolerance: float,
    tested_views: Array,
    view: int,
    rays: Rays,
    focal_length: float,
    cells: OutputArray,
):
    """Writes each cell's plane at its centre pixel, and its score."""
    for row, column in ti.ndrange(cells.shape[0], cells.shape[1]):
        centre = _get_cell_centre(regions, view, column, row)
        depth, colour = _load_pixel(regions, pixels, view, centre.x, centre.y)
        best_plane, best_score, relative_tolerance = ti.Vector([0.0, 0.0, 0.0]), 0.0, tolerance / focal_length
        anchors, count = ti.Vector.zero(ti.f32, 3 * _MAX_ANCHOR_COUNT), 0
        if depth == 0:
            count = _find_anchors(anchors, regions, pixels, view, centre, colour)
        for trial in range(ti.select(count >= _MIN_INLIER_COUNT, _TRIAL_COUNT, 0)):
            indices = ti.cast(sample_uniform(trial, row * cells.shape[1] + column, 3) * (count - 1e-3), ti.i32)
            system = ti.Matrix.rows([_get_anchor(anchors, indices[k])[0] for k in ti.static(range(3))])
            if ti.abs(system.determinant()) > 4:
                plane = system.inverse() @ ti.Vector([anchors[3 * indices[k] + 2] for k in ti.static(range(3))])
                score = _score_plane(anchors, count, plane, relative_tolerance)
                if score > ti.max(best_score, _MIN_INLIER_COUNT / 2):
                    plane, is_determined = _refit_plane(anchors, count, plane, relative_tolerance)
                    if is_determined and plane[1:].norm() * focal_length < MAX_SLOPE * plane[0]:
                        point = rays @ ti.Vector([centre.x + 0.5, centre.y + 0.5, 1.0, plane[0]]) / plane[0]
                        normal = _compute_normal(rays, centre, plane)
                        counts = observe_point(regions, cameras, pixels, tolerance, tested_views, point, normal, colour)
                        if (
                            counts[FREE_SPACE] + counts[COLOUR_MISMATCH]
                            <= MAX_INFERRED_CONFLICT_RATIO * counts[VISIBLE]
                        ):
                            best_plane, best_score = plane, score
                            if score > 0.8 * count:
                                break
        for k in ti.static(range(3)):
            cells[row, column, k] = best_plane[k]
        cells[row, column, 3] = best_score


@ti.func
def _get_cell_centre(regions: Static, view: int, column: int, row: int) -> Any:
    centre = ti.Vector([column, row]) * _CELL_SIZE + _CELL_SIZE // 2
    return ti.min(centre, ti.Vector([regions[view, WIDTH], regions[view, HEIGHT]]) - 1)


@kernel
def _assign_cell_planes(regions: Array, pixels: Array, view: int, cells: Array, planes: OutputArray):
    """Each hole pixel takes the plane with the highest score among the nearby cells of its colour."""
    for y, x in ti.ndrange(planes.shape[0], planes.shape[1]):
        depth, colour = _load_pixel(regions, pixels, view, x, y)
        plane, best_score = ti.Vector([0.0, 0.0, 0.0]), 0.0
        for index in range(ti.select(depth == 0, 9, 0)):
            row = ti.math.clamp(y // _CELL_SIZE + index // 3 - 1, 0, cells.shape[0] - 1)
            column = ti.math.clamp(x // _CELL_SIZE + index % 3 - 1, 0, cells.shape[1] - 1)
            centre = _get_cell_centre(regions, view, column, row)
            _, cell_colour = _load_pixel(regions, pixels, view, centre.x, centre.y)
            if cells[row, column, 3] > best_score and ti.abs(cell_colour - colour).sum() < _MAX_COLOUR_DISTANCE:
                plane = ti.Vector([cells[row, column, k] for k in ti.static(range(3))])
                plane[0] += plane[1] * (x - centre.x) + plane[2] * (y - centre.y)
                best_score = cells[row, column, 3]
        for k in ti.static(range(3)):
            planes[y, x, k] = plane[k]
