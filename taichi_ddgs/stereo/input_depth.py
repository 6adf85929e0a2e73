"""Merges a capture's own depth maps into stereo's, which initialise and supervise training and support the mesh.

Stereo's measured depths are kept, and calibrate the maps. The maps supply the other pixels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.geometry.normalisation import project_into_image
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.host.threads import DEPTH_MAP_THREAD_COUNT, map_in_parallel
from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.data_types import StereoMap, StereoResult, compute_unmasked_pixels
from taichi_ddgs.stereo.depth_alignment import (
    estimate_deviation,
    fit_depth_alignments,
    sample_depth_pairs,
)

_MIN_MEASURED_FRACTION = 0.01
"""Of a view's pixels. With fewer measured depths, the sparse points are references too, although some are occluded."""
_MAX_POINT_COUNT = 20_000
_TARGET_NOISE = 0.25
"""In pixel footprints, after smoothing. Lower gives steadier normals, and rounds creases more."""
_MAX_SMOOTHING_RADIUS = 4
"""In pixels of the map. Time grows with its square."""
_UNKNOWN_LOG_OFFSET = 1.0
"""Unknown pixels are put this far below the least logarithm, so that the bilateral filter gives them no weight."""
_BIAS_GRID_WIDTH = 32
_BIAS_RADII = (8.0, 3.0, 1.0)
"""In cells of the bias grid: the standard deviations of the successive filters on the residuals."""
_BIAS_PRIOR_WEIGHT = 0.02
"""The density of references at which half of their residual is corrected. Lower extrapolates isolated ones further."""
_TOLERANCE_PER_ERROR = 2.5
"""Maps of two views agree within this multiple of their error against the references."""


def merge_input_depths(
    stereo: StereoResult,
    loaders: Sequence[Callable[[], np.ndarray] | None],
    points: np.ndarray,
    progress: Progress = ignore_progress,
) -> StereoResult:
    """Changes the maps of `stereo` in place, and adds a summary. `loaders` has each view's `View.load_depth`.

    `points` are the sparse points, in the frame of `stereo`.
    """
    loaders_by_view = {view: loader for view, loader in enumerate(loaders) if loader is not None}
    if not loaders_by_view:
        return stereo
    points = points[:: len(points) // _MAX_POINT_COUNT + 1]

    def load_map(view: int) -> np.ndarray:
        return _denoise_map(loaders_by_view[view](), stereo.maps[view].camera)

    def sample_view(view: int) -> np.ndarray:
        return sample_depth_pairs(load_map(view), _compute_reference(stereo.maps[view], points))

    samples = list(map_in_parallel(sample_view, loaders_by_view, DEPTH_MAP_THREAD_COUNT))
    alignments = {view: fit for view, fit in zip(loaders_by_view, fit_depth_alignments(samples), strict=True) if fit}
    if not alignments:
        return replace(stereo, summary="The depth maps are not used: they do not fit the depths from the photographs.")
    model, relative_error = next((fit.model, fit.validation_error) for fit in alignments.values())
    error = relative_error * float(np.median([stereo_map.camera.fx for stereo_map in stereo.maps]))
    is_measurement = error <= 2 * stereo.tolerance  # the mesh's limit for two depths of one surface

    def merge_view(view: int) -> np.ndarray:
        stereo_map, alignment = stereo.maps[view], alignments[view]
        depth, slopes = _resample_planes(alignment.apply(load_map(view)), stereo_map.camera)
        depth *= _estimate_correction(depth, _compute_reference(stereo_map, points), alignment.relative_error)
        return _insert_depths(stereo_map, depth, slopes, is_measurement)

    filled_masks = {}
    for view, mask in zip(alignments, map_in_parallel(merge_view, alignments, DEPTH_MAP_THREAD_COUNT), strict=True):
        filled_masks[view] = mask
        progress("Aligning depth maps", len(filled_masks), len(alignments))
    _remove_contradicted_depths(stereo.maps, filled_masks, max(stereo.tolerance, _TOLERANCE_PER_ERROR * error))
    return replace(
        stereo,
        summary=f"Using {len(alignments):,} of {len(loaders_by_view):,} depth maps "
        f"{'as measurements' if is_measurement else 'to fill holes'} (model: {model}; error: {relative_error:.1%}).",
        has_sensor_depth=is_measurement and 2 * len(alignments) > len(loaders),
    )


def _compute_reference(stereo_map: StereoMap, points: np.ndarray) -> np.ndarray:
    """The depths that a view's map is fitted to, and 0 elsewhere."""
    reference = np.zeros_like(stereo_map.depth)
    if stereo_map.is_measured.mean() < _MIN_MEASURED_FRACTION:
        is_in_image, pixels, depths = project_into_image(stereo_map.camera, points)
        order = np.argsort(-depths[is_in_image])  # the nearest point of a pixel is written last
        x, y = pixels[is_in_image][order].astype(int).T
        reference[y, x] = depths[is_in_image][order]
    return np.where(stereo_map.is_measured, stereo_map.depth, reference)


def _denoise_map(values: np.ndarray, camera: Camera) -> np.ndarray:
    """A bilateral filter, as wide as the map's own noise requires, at no more than the resolution of `camera`."""
    if values.shape[1] > camera.width:
        values = cv2.resize(values, (camera.width, camera.height), interpolation=cv2.INTER_NEAREST_EXACT)
    is_known = values > 0
    log_values = np.log(np.where(is_known, values, 1), dtype=np.float32)
    is_interior = is_known[:, :-2] & is_known[:, 1:-1] & is_known[:, 2:]
    if not is_interior.any():
        return values
    noise = estimate_deviation(np.diff(log_values, 2)[is_interior]) / np.sqrt(6)
    radius = min(round((noise * camera.fx / _TARGET_NOISE - 1) / 2), _MAX_SMOOTHING_RADIUS)
    if radius < 1:
        return values
    log_values[~is_known] = log_values[is_known].min() - _UNKNOWN_LOG_OFFSET
    for range_deviation in (3 * noise, noise):  # the first pass keeps part of each pixel's own noise
        log_values = cv2.bilateralFilter(log_values, 2 * radius + 1, range_deviation, radius)
    return np.exp(log_values) * is_known


def _resample_planes(depth: np.ndarray, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """The depth and `StereoMap.slopes` of each pixel of `camera`, from the tangent plane of the nearest of `depth`.

    Interpolation would put surface between an outline and its background.
    """
    log_depth, shape = np.log(np.where(depth > 0, depth, np.nan)), (camera.height, camera.width)
    scales = np.divide(depth.shape, shape)
    y, x = ((np.arange(length) + 0.5) * scale for length, scale in zip(shape, scales, strict=True))
    nearest = np.ix_(y.astype(int), x.astype(int))
    gradient_y, gradient_x = (_compute_limited_gradient(log_depth, axis)[nearest] for axis in range(2))
    resampled = depth[nearest] * np.exp(gradient_x * (x % 1 - 0.5) + gradient_y * (y % 1 - 0.5)[:, None])
    return resampled, -np.dstack([gradient_x * scales[1], gradient_y * scales[0]])


def _compute_limited_gradient(values: np.ndarray, axis: int) -> np.ndarray:
    """The one-sided difference of lesser magnitude, which does not cross an outline. NaN values are unknown."""
    before, after = np.diff(values, axis=axis, prepend=np.nan), np.diff(values, axis=axis, append=np.nan)
    return np.nan_to_num(np.where(np.isnan(after) | (np.abs(before) < np.abs(after)), before, after))


def _estimate_correction(depth: np.ndarray, reference: np.ndarray, relative_error: float) -> np.ndarray:
    """A smooth factor that takes `depth` to `reference`, and falls to 1 away from the references."""
    (height, width), is_inlier = depth.shape, (depth > 0) & (reference > 0)
    residuals = np.log(np.divide(reference, depth, out=np.ones_like(depth), where=is_inlier))
    is_inlier &= np.abs(residuals) < 3 * relative_error
    grid_size = _BIAS_GRID_WIDTH, max(round(_BIAS_GRID_WIDTH * height / width), 1)
    weights, sums = (
        cv2.resize(array.astype(np.float32), grid_size, interpolation=cv2.INTER_AREA)
        for array in (is_inlier, residuals * is_inlier)
    )
    bias = np.zeros_like(weights)
    for radius in _BIAS_RADII:
        local_sums, local_weights = (cv2.GaussianBlur(a, (0, 0), radius) for a in (sums - weights * bias, weights))
        bias += local_sums / (local_weights + _BIAS_PRIOR_WEIGHT)
    return np.exp(cv2.resize(bias, (width, height), interpolation=cv2.INTER_LINEAR))


def _insert_depths(stereo_map: StereoMap, depth: np.ndarray, slopes: np.ndarray, is_measurement: bool) -> np.ndarray:
    """Fills the holes, and with a measurement also replaces the interpolated depths. Returns the changed pixels."""
    is_replaceable = ~stereo_map.is_measured if is_measurement else stereo_map.depth == 0
    is_filled = is_replaceable & (depth > 0) & compute_unmasked_pixels(stereo_map.colours)
    stereo_map.depth[is_filled], stereo_map.slopes[is_filled] = depth[is_filled], slopes[is_filled]
    stereo_map.is_measured[is_filled] = is_measurement
    return is_filled


def _remove_contradicted_depths(
    maps: Sequence[StereoMap], filled_masks: dict[int, np.ndarray], tolerance: float
) -> None:
    """Removes the inserted depths that more views see through than confirm, such as a sensor's at outlines.

    Those that are not measurements also need another view's confirmation, which a network's sky lacks.
    """
    consistency = GeometricConsistencyFilter(maps, tolerance)
    for view, is_filled in filled_masks.items():
        stereo_map = maps[view]
        cloud = stereo_map.sample_points(is_filled, 1)
        other_views = np.setdiff1d(consistency.select_overlapping_views(cloud.points), [view])
        counts = consistency.count_observations(cloud, other_views)
        is_kept = counts.free_space_violation_count < counts.consistent_count + stereo_map.is_measured[is_filled]
        stereo_map.depth[is_filled] *= is_kept
        stereo_map.is_measured[is_filled] &= is_kept
