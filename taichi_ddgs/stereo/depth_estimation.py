"""Depth maps from photographs. Each pixel is measured, interpolated between measured pixels, or left unknown."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from taichi_ddgs.camera import Camera
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.host.threads import map_in_parallel
from taichi_ddgs.images.cache import UNKNOWN, ImageCache, scale_camera_to_level
from taichi_ddgs.images.highlights import compute_spot_contrast
from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.data_types import MIN_DEPTH_TOLERANCE, StereoMap, StereoResult, compute_unmasked_pixels
from taichi_ddgs.stereo.highlights import RING_RADIUS, compute_highlight_mask
from taichi_ddgs.stereo.interpolation import interpolate_planes
from taichi_ddgs.stereo.patch import RADIUS
from taichi_ddgs.stereo.patchmatch import COST, estimate_planes

_MAX_COST = 0.55
"""In 1 - NCC. Higher keeps more weakly textured pixels, and more mismatches for the consistency filter to remove."""
_MIN_CENTRAL_CONTRAST = 0.25
"""The range of grey levels in a patch's central 3×3 pixels, over that of the patch. A plain pixel beside an edge
matches at the edge's depth: higher trims more of that from outlines, and more of a sparse texture.
"""
_MIN_CONFIRMING_FRACTION = 0.3
"""Of the views that see a point. Higher removes more chance matches, and surface that only close views resolve."""
_TOLERANCE_PER_NOISE, _MAX_DEPTH_TOLERANCE = 2.5, 12.0
"""The tolerance is this multiple of the median difference between two views' depths, up to this many footprints."""


def estimate_depth_maps(
    images: ImageCache, level: int, depth_ranges: np.ndarray, progress: Progress = ignore_progress
) -> StereoResult:
    """At pyramid `level`. `depth_ranges` has each view's nearest and typical depth."""

    def match_views() -> Iterator[tuple[Camera, np.ndarray, np.ndarray, np.ndarray]]:
        for view, planes in enumerate(estimate_planes(images, level, depth_ranges, progress)):
            camera, colours = scale_camera_to_level(images.cameras[view], level), images.read_image(view, level)
            yield camera, colours, planes, compute_spot_contrast(images, view, level, RING_RADIUS)

    maps = list(map_in_parallel(lambda matched_view: _make_stereo_map(*matched_view), match_views()))
    tolerance = _estimate_tolerance(maps, images.neighbours)
    _remove_inconsistent_depths(maps, images.neighbours, tolerance)
    _interpolate_holes(maps, tolerance, progress)
    _remove_unconfirmed_depths(maps, images.neighbours, tolerance)
    return StereoResult(maps, tolerance)


def _make_stereo_map(camera: Camera, colours: np.ndarray, planes: np.ndarray, spot_contrast: np.ndarray) -> StereoMap:
    grey = colours[..., 0].astype(np.int16) + colours[..., 1] + colours[..., 2]
    central_range, patch_range = (maximum_filter(grey, n) - minimum_filter(grey, n) for n in (3, 2 * RADIUS + 1))
    is_matched = (planes[..., COST] < _MAX_COST) & (central_range >= _MIN_CENTRAL_CONTRAST * patch_range)
    depth = (is_matched & compute_unmasked_pixels(colours)) / np.maximum(planes[..., 0], np.float32(1e-9))
    depth[compute_highlight_mask(depth, spot_contrast, camera.fx)] = 0
    return StereoMap(camera, colours, depth, (planes[..., 1:3] * depth[..., None]).astype(np.float16), depth > 0)


def _estimate_tolerance(maps: Sequence[StereoMap], neighbours: Sequence[Sequence[int]]) -> float:
    """Blur, noise and errors in the poses all make the views of one capture disagree."""
    residuals = [np.zeros(0)]
    for reference, source_indices in list(zip(maps, neighbours, strict=True))[:: len(maps) // 50 + 1]:
        points = reference.sample_points(reference.is_measured, 8).points
        for source in (maps[index] for index in source_indices[:3]):
            is_in_image, pixels, depths = project_into_image(source.camera, points)
            x, y = pixels[is_in_image].astype(int).T
            residuals.append(np.abs(source.depth[y, x] / depths[is_in_image] - 1) * source.camera.fx)
    inliers = np.concatenate(residuals)
    inliers = inliers[inliers < _MAX_DEPTH_TOLERANCE]
    noise = np.median(inliers) if len(inliers) else 0
    return float(np.clip(_TOLERANCE_PER_NOISE * noise, MIN_DEPTH_TOLERANCE, _MAX_DEPTH_TOLERANCE))


def _remove_inconsistent_depths(
    maps: Sequence[StereoMap], neighbours: Sequence[Sequence[int]], tolerance: float
) -> None:
    """Keeps the depths that the source views confirm, and few contradict."""
    consistency = GeometricConsistencyFilter(maps, tolerance)
    for reference, source_indices in zip(maps, neighbours, strict=True):
        counts = consistency.count_observations(reference.sample_points(reference.is_measured, 1), source_indices)
        is_confirmed = counts.is_confirmed
        reference.is_measured[reference.is_measured] = is_confirmed & (
            counts.free_space_violation_count < counts.consistent_count
        )
        reference.depth *= reference.is_measured


def _interpolate_holes(maps: Sequence[StereoMap], tolerance: float, progress: Progress) -> None:
    consistency = GeometricConsistencyFilter(maps, tolerance)
    for view, reference in enumerate(maps):
        planes = interpolate_planes(reference, view, consistency, _select_tested_views(consistency, reference, [view]))
        # Where alpha is known, it already keeps the surface, and a plane would only bridge its plain concavities.
        is_filled = (planes[..., 0] > 0) & (reference.colours[..., 3] == UNKNOWN)
        reference.depth[is_filled] = 1 / planes[is_filled, 0]
        reference.slopes[is_filled] = planes[is_filled, 1:] / planes[is_filled, :1]
        progress("Interpolating", view + 1, len(maps))


def _remove_unconfirmed_depths(
    maps: Sequence[StereoMap], neighbours: Sequence[Sequence[int]], tolerance: float
) -> None:
    """Tests each depth in all the views that should see it. A reflection, or a backdrop that moves with the camera,
    matches in a few adjacent views only.
    """
    consistency = GeometricConsistencyFilter(maps, tolerance)
    for view, reference in enumerate(maps):
        other_views = np.setdiff1d(_select_tested_views(consistency, reference, neighbours[view][:4]), [view])
        has_depth = reference.depth > 0
        counts = consistency.count_observations(reference.sample_points(has_depth, 1), other_views)
        is_kept = reference.is_measured[has_depth] | (counts.is_confirmed)
        is_kept &= counts.free_space_violation_count <= counts.consistent_count
        is_kept &= counts.consistent_count >= _MIN_CONFIRMING_FRACTION * counts.visible_count
        reference.depth[has_depth] *= is_kept
        reference.is_measured[has_depth] &= is_kept


def _select_tested_views(
    consistency: GeometricConsistencyFilter, reference: StereoMap, required_views: Sequence[int]
) -> np.ndarray:
    points = reference.sample_points(reference.is_measured, 8).points
    return np.union1d(consistency.select_overlapping_views(points), required_views).astype(np.int32)
