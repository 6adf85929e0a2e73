"""The evidence for each pixel of a rendered depth map: measured, interpolated between measured pixels, or none.

Gaussians that only draw a colour, such as the sky's, are at an arbitrary depth, and must not become surface.
"""

import numpy as np
from PIL import Image
from scipy.ndimage import binary_dilation, gaussian_filter, uniform_filter

from taichi_ddgs.mesh.sampling import INTERPOLATED, MAX_DEPTH_STEP, MEASURED, UNSUPPORTED
from taichi_ddgs.stereo.data_types import MIN_DEPTH_TOLERANCE, StereoMap
from taichi_ddgs.stereo.refine import MATCH_STRIDE

_MIN_MATCH_INFORMATION = 2.0
"""The inverse variance, per squared pixel footprint, of a supporting match. Higher needs stronger texture."""
_MIN_LOST_WIDTH = 7
"""In stereo's pixels. Narrower disagreements are at outlines and in detail, where the render is the more accurate."""
_RESTORED_CONFIDENCE = 0.3
"""Against up to 1 for a rendered depth, so that the views in which training kept the surface prevail."""
_SMOOTHING_PER_TOLERANCE = 0.4
"""In pixels per pixel footprint. Higher completes roads and facades from noisier depths, and rounds their corners."""
_MAX_MATCH_OFFSET = 1.0
"""In pixel footprints, from the rendered depth. Higher accepts more chance matches."""


def compute_support(
    depth: np.ndarray, offsets: np.ndarray, information: np.ndarray, stereo_map: StereoMap, tolerance: float
) -> np.ndarray:
    """`MEASURED`, `INTERPOLATED` or `UNSUPPORTED` for each pixel of `depth`, which is in the units of `stereo_map`.

    `offsets` and `information` are from `match_depths`. `tolerance` is in the footprints of `stereo_map`.
    """
    rows, columns = map(_find_nearest_indices, stereo_map.depth.shape, depth.shape)
    coarse_depth, footprint = depth[np.ix_(rows, columns)], 1 / stereo_map.camera.fx
    agrees = _compare_depths(coarse_depth, stereo_map, tolerance)
    is_matched = (information > _MIN_MATCH_INFORMATION) & (np.abs(offsets) < _MAX_MATCH_OFFSET)
    is_matched = (uniform_filter(is_matched.astype(np.float32), 7) > 0.5)[
        np.ix_(rows // MATCH_STRIDE, columns // MATCH_STRIDE)
    ]
    is_measured = (agrees & stereo_map.is_measured) | is_matched
    is_supported = agrees | is_measured

    is_enclosed = _find_enclosed_pixels(coarse_depth, is_supported, MAX_DEPTH_STEP * footprint)
    is_enclosed &= _find_enclosed_pixels(coarse_depth.T, is_supported.T, MAX_DEPTH_STEP * footprint).T
    is_supported |= is_enclosed & (stereo_map.depth == 0)
    # A patch measures all of its pixels, although stereo keeps only those with contrast of their own.
    is_measured = binary_dilation(is_measured, np.ones((3, 3), bool)) & is_supported
    support = np.where(is_measured, MEASURED, np.where(is_supported, INTERPOLATED, UNSUPPORTED)).astype(np.int8)
    return support[np.ix_(*map(_find_nearest_indices, depth.shape, stereo_map.depth.shape))]


def restore_stereo_depth(
    depth_map: np.ndarray, support: np.ndarray, stereo_map: StereoMap, tolerance: float, scale: float
) -> None:
    """Where a whole region of the render is unsupported and stereo has a depth, takes that instead, in place.

    Training can lose a surface that few views see, or only obliquely. `depth_map` holds the depth and the confidence,
    and `scale` is its units per unit of `stereo_map`.
    """
    coarse_pixels = np.ix_(*map(_find_nearest_indices, stereo_map.depth.shape, support.shape))
    stereo_depth = stereo_map.remove_depth_edges()
    is_lost = (support[coarse_pixels] == UNSUPPORTED) & (stereo_depth > 0)
    rendered_depth = depth_map[0][coarse_pixels] / scale
    # A match far behind the rendered surface is a reflection in it.
    is_lost &= (
        (rendered_depth == 0)
        | (rendered_depth > stereo_depth)
        | _compare_depths(rendered_depth, stereo_map, 2 * tolerance)
    )
    is_lost = uniform_filter(is_lost.astype(np.float32), _MIN_LOST_WIDTH) > 0.6
    if not is_lost.any():
        return
    # Inverse depth is linear on a plane, so this normalised filter closes small gaps without bending it much.
    has_depth = (stereo_depth > 0).astype(np.float32)
    totals, weights = (
        np.array(Image.fromarray(gaussian_filter(values, 1)).resize(support.shape[::-1], Image.Resampling.BILINEAR))
        for values in (has_depth / np.maximum(stereo_depth, 1e-9), has_depth)
    )
    fine_pixels = np.ix_(*map(_find_nearest_indices, support.shape, stereo_map.depth.shape))
    is_restored = binary_dilation(is_lost, iterations=2)[fine_pixels] & (weights > 0.4) & (support == UNSUPPORTED)
    depth_map[0][is_restored] = scale * weights[is_restored] / totals[is_restored]
    depth_map[1][is_restored] = _RESTORED_CONFIDENCE
    support[is_restored] = np.where(stereo_map.is_measured[fine_pixels][is_restored], MEASURED, INTERPOLATED)


def denoise_depth(depth: np.ndarray, support: np.ndarray, tolerance: float, scale: float, focal_length: float) -> None:
    """Smooths the supported depths and closes their gaps, in place, as far as stereo's `tolerance` exceeds its minimum.

    Fusion takes noise on an oblique surface for discontinuities. `scale` is this map's size over stereo's.
    """
    deviation = scale * _SMOOTHING_PER_TOLERANCE * (tolerance - MIN_DEPTH_TOLERANCE)
    if deviation < 0.5:
        return
    is_supported = (support != UNSUPPORTED) & (depth > 0)
    weights = gaussian_filter(is_supported.astype(np.float32), deviation, truncate=2.5)
    totals = gaussian_filter(is_supported / np.maximum(depth, 1e-30), deviation, truncate=2.5)
    smoothed = weights / np.maximum(totals, 1e-30)
    is_continuous = np.abs(smoothed - depth) < deviation * tolerance * depth / focal_length
    is_smoothed = np.where(is_supported, is_continuous, (weights > 0.5))
    depth[is_smoothed] = smoothed[is_smoothed]
    support[is_smoothed & ~is_supported] = INTERPOLATED


def _compare_depths(depth: np.ndarray, stereo_map: StereoMap, tolerance: float) -> np.ndarray:
    """An oblique surface gets a wider tolerance along the ray."""
    tolerances = 2 * tolerance * np.clip(stereo_map.compute_depth_steps(), 1, 4)
    return np.abs(depth - stereo_map.depth) < tolerances * stereo_map.depth / stereo_map.camera.fx


def _find_nearest_indices(length: int, source_length: int) -> np.ndarray:
    """For resampling an axis of `source_length` pixels to `length`."""
    return ((np.arange(length) + 0.5) * (source_length / length)).astype(int)


def _find_enclosed_pixels(depth: np.ndarray, is_supported: np.ndarray, max_relative_step: float) -> np.ndarray:
    """The pixels from which the surface reaches a supported pixel without a depth step, both up and down."""
    is_enclosed, indices = depth > 0, np.arange(len(depth), dtype=np.int32)[:, None]
    for order in (slice(None), slice(None, None, -1)):
        is_step = np.abs(np.diff(depth[order], axis=0, prepend=0)) >= max_relative_step * depth[order]
        last_steps = np.maximum.accumulate(is_step * indices)
        is_enclosed &= (np.maximum.accumulate(np.where(is_supported[order], indices, -1)) >= last_steps)[order]
    return is_enclosed
