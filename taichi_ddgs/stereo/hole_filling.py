"""Points for the pixels that have no depth. They give training something to draw with, and are no evidence of
surface.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import binary_dilation, laplace, uniform_filter, zoom

from taichi_ddgs.host.threads import map_in_parallel
from taichi_ddgs.images.cache import UNKNOWN
from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.data_types import COLOUR_TOLERANCE, OrientedPointCloud, StereoMap

_DEPTH_FACTORS = (1.0, 1.05, 1.1, 1.2, 1.35, 1.6, 2.5, 5.0)
"""Multiples of the interpolated depth, tried in order. Finer steps are more accurate; each costs a consistency test."""
_MAX_SUBJECT_DEPTH_FACTOR = 1.1
"""The limit for pixels of known alpha. Higher fills more of their holes, with points that may be off the subject."""
BACKGROUND_DEPTH_FACTOR = 20
"""A multiple of the view's typical depth. Higher gives the sky less false parallax, and a larger scene extent."""
_OPEN_HOLE_DEPTH_FACTORS = (BACKGROUND_DEPTH_FACTOR, 5.0, 2.5, 1.8, 1.4)
"""Tried first, in a plain hole that no surface encloses. The furthest possible depth hides the least from a new
view.
"""
_MAX_PLAIN_CONTRAST = 10.0
"""The mean absolute Laplacian, in grey levels. A hole with more texture, such as foliage, would have matched had it
been far, so it starts near its surroundings."""
_MAX_OCCLUSION_RATIO = 0.5
"""For such a depth: the views in which a surface hides it, per view that shows its colour. Lower leaves low sky at the
roofs' depth; higher sends a gap in a wall, which other views measured, to infinity."""


class _SampleGrid:
    """A view's pixels at a stride."""

    def __init__(self, view: StereoMap, stride: int) -> None:
        self.camera, self.stride = view.camera, stride
        cells = slice(min(stride, *view.depth.shape) // 2, None, stride)
        self.pixels = view.camera.pixel_centres()[cells, cells]
        self.depth, self.colours = view.depth[cells, cells], view.colours[cells, cells, :3] / 255
        self.is_hole = view.is_hole[cells, cells]
        contrast = uniform_filter(np.abs(laplace(view.colours[..., 1].astype(np.float32))), 2 * stride)
        self.is_plain = contrast[cells, cells] < _MAX_PLAIN_CONTRAST
        self.has_unknown_alpha = view.colours[cells, cells, 3] == UNKNOWN

    def unproject_cells(self, cell_mask: np.ndarray, depths: np.ndarray) -> OrientedPointCloud:
        """Points that face the camera."""
        points = self.camera.unproject(self.pixels[cell_mask], depths)
        normals = np.broadcast_to(-self.camera.rotation[2], points.shape)
        return OrientedPointCloud(points, normals, self.colours[cell_mask], self.stride * depths / self.camera.fx)

    def compute_coverage_mask(self, cloud: OrientedPointCloud) -> np.ndarray:
        """The cells into which a point of similar colour projects."""
        pixels, depths = self.camera.project(cloud.points)
        cells = np.floor(pixels / self.stride)
        is_in_grid = (depths > 0) & ((cells >= 0) & (cells < self.depth.shape[::-1])).all(axis=1)
        x, y = cells[is_in_grid].astype(int).T
        is_similar = np.abs(self.colours[y, x] - cloud.colours[is_in_grid]).sum(axis=1) < COLOUR_TOLERANCE / 255
        is_covered = np.zeros_like(self.is_hole)
        is_covered[y[is_similar], x[is_similar]] = True
        return is_covered


def fill_holes(
    maps: Sequence[StereoMap],
    surface: OrientedPointCloud,
    consistency: GeometricConsistencyFilter,
    typical_depths: np.ndarray,
    stride: int,
) -> OrientedPointCloud:
    """Covers the holes of `maps` that `surface` does not cover with one layer of points, `stride` pixels apart."""

    def make_grid(view: int) -> tuple[_SampleGrid, np.ndarray, float]:
        grid = _SampleGrid(maps[view], stride)
        return grid, grid.is_hole & ~grid.compute_coverage_mask(surface), typical_depths[view]

    filled = surface[:0]
    for grid, is_unfilled, typical_depth in map_in_parallel(make_grid, np.random.default_rng(0).permutation(len(maps))):
        is_unfilled &= ~binary_dilation(grid.compute_coverage_mask(filled))
        if not is_unfilled.any():
            continue
        parts = list(_fill_view(grid, is_unfilled, consistency, typical_depth))
        filled = OrientedPointCloud.concatenate([filled, *parts])
    return filled


def _fill_view(
    grid: _SampleGrid, is_unfilled: np.ndarray, consistency: GeometricConsistencyFilter, typical_depth: float
) -> Iterator[OrientedPointCloud]:
    """Puts each cell at the first candidate depth that no view contradicts, and clears it in `is_unfilled`."""
    has_depth, depths = grid.depth > 0, np.full(grid.depth.shape, typical_depth)
    if has_depth.any():
        depths = 1 / _interpolate_pull_push(has_depth / np.maximum(grid.depth, 1e-9), 1.0 * has_depth)

    def fill_cells(is_allowed: np.ndarray, cell_depths: np.ndarray, max_occlusion_ratio: float) -> OrientedPointCloud:
        is_candidate = is_unfilled & is_allowed
        candidates = grid.unproject_cells(is_candidate, cell_depths[is_candidate])
        counts = consistency.count_observations(candidates)
        is_inlier = counts.free_space_violation_count + counts.colour_mismatch_count + counts.too_near_count == 0
        is_inlier &= counts.occluded_count <= max_occlusion_ratio * np.maximum(counts.missing_depth_count, 1)
        is_unfilled[is_candidate] = ~is_inlier
        return candidates[is_inlier]

    is_open = grid.has_unknown_alpha & grid.is_plain & ~_find_enclosed_cells(has_depth)
    is_explained = is_unfilled & find_empty_pixels(grid.depth, 255 * grid.colours, grid.has_unknown_alpha)
    yield grid.unproject_cells(is_explained, np.full(is_explained.sum(), BACKGROUND_DEPTH_FACTOR * typical_depth))
    is_unfilled &= ~is_explained
    for factor in _OPEN_HOLE_DEPTH_FACTORS:
        yield fill_cells(is_open, factor * np.maximum(depths, typical_depth), _MAX_OCCLUSION_RATIO)
    for factor in _DEPTH_FACTORS:
        yield fill_cells(grid.has_unknown_alpha | (factor <= _MAX_SUBJECT_DEPTH_FACTOR), factor * depths, np.inf)
    is_unfilled &= grid.has_unknown_alpha  # every depth is contradicted
    yield grid.unproject_cells(is_unfilled, np.full(is_unfilled.sum(), BACKGROUND_DEPTH_FACTOR * typical_depth))


def find_empty_pixels(depth: np.ndarray, rgb: np.ndarray, has_unknown_alpha: np.ndarray) -> np.ndarray:
    """The pixels that no surface encloses, and that look as an empty scene renders: black.

    At infinity they contradict nothing. Any nearer, they could hide the scene from a new view.
    """
    matches_empty = rgb.sum(axis=-1) < COLOUR_TOLERANCE / 2
    return matches_empty & has_unknown_alpha & ~_find_enclosed_cells((depth > 0) & ~matches_empty)


def _find_enclosed_cells(has_depth: np.ndarray) -> np.ndarray:
    """The cells that have a depth to their left and right, and above and below them."""
    is_enclosed = np.ones_like(has_depth)
    for axis in range(2):
        counts = has_depth.cumsum(axis)
        is_enclosed &= (counts > 0) & (counts < has_depth.sum(axis, keepdims=True))
    return is_enclosed


def _interpolate_pull_push(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Keeps `values` where `weights` is 1, and interpolates the rest from coarser pyramid levels."""
    if values.size == 1:
        return values
    height, width = values.shape
    padded = np.pad([values * weights, weights], ((0, 0), (0, height % 2), (0, width % 2)))
    value_sums, weight_sums = padded.reshape(2, -1, 2, padded.shape[2] // 2, 2).sum(axis=(2, 4))
    coarse = _interpolate_pull_push(value_sums / np.maximum(weight_sums, 1e-9), np.minimum(weight_sums, 1))
    return values * weights + zoom(coarse, 2, order=1, grid_mode=True, mode="nearest")[:height, :width] * (1 - weights)
