"""Continues the largest plain plane, such as a table, as far as no view contradicts it.

A new view looks past the part that was photographed. These points are drawn there, and are no evidence of surface.
"""

from dataclasses import replace

import numpy as np
from scipy.ndimage import distance_transform_edt, label, minimum_filter

from taichi_ddgs.geometry.planes import fit_plane_ransac
from taichi_ddgs.images.cache import CLEAR
from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.data_types import COLOUR_TOLERANCE, OrientedPointCloud, StereoMap, StereoResult

_SAMPLE_COUNT, _TRIAL_COUNT = 30_000, 200
_MIN_AREA_FRACTION = 0.01
"""Of all pixels, interpolated on the plane. Lower also continues the faces of objects."""
_OCCLUDER_WIDTH = 7
"""In pixels: that of a patch, which cannot match at an outline."""
_MAX_UNSEEN_DISTANCE = 8
"""In cells, from one that a view sees. Further fills more of a new view, and overshoots more edges."""
_RADIUS, _GRID_SIZE = 1.3, 128
"""Relative to the plane's distance from the cameras, and in cells across. Finer cells follow its edges better."""


def extend_plain_plane(stereo: StereoResult) -> tuple[OrientedPointCloud, np.ndarray]:
    """The points that no depth map has, and whether any view sees each."""
    stride = int(np.sqrt(sum(view.depth.size for view in stereo.maps) / _SAMPLE_COUNT)) + 1
    clouds = [view.sample_points((view.depth > 0) & ~view.is_measured, stride) for view in stereo.maps]
    samples = OrientedPointCloud.concatenate(clouds)

    def has_same_colour(_plane: object, index: int) -> np.ndarray:
        return np.abs(samples.colours - samples.colours[index]).sum(axis=1) < COLOUR_TOLERANCE / 255

    tolerances, min_count = stereo.tolerance * samples.footprints, int(_MIN_AREA_FRACTION * _SAMPLE_COUNT)
    fit = fit_plane_ransac(samples.points, tolerances, min_count, _TRIAL_COUNT, has_same_colour)
    if fit is None:
        return samples[:0], np.zeros(0, bool)
    plane, inliers = fit[0], samples[fit[1]]
    spacing = 2 * _RADIUS * np.median(inliers.footprints) * stereo.maps[0].camera.fx / _GRID_SIZE
    axes = np.linalg.svd(plane.normal[None])[2][1:]
    offsets = np.indices((_GRID_SIZE,) * 2).reshape(2, -1).T - (_GRID_SIZE - 1) / 2
    points = plane.centre + spacing * offsets @ axes
    normals, colours = (
        np.broadcast_to(row, points.shape) for row in (plane.normal, np.median(inliers.colours, axis=0))
    )
    cloud = OrientedPointCloud(points, normals, colours, np.full(len(points), spacing))

    maps = [_complete_occluders(view, colours[0]) for view in stereo.maps]
    counts = GeometricConsistencyFilter(maps, stereo.tolerance).count_observations(cloud)
    is_allowed = counts.free_space_violation_count + counts.colour_mismatch_count + counts.too_near_count == 0
    is_allowed &= np.linalg.norm(offsets, axis=1) < _GRID_SIZE / 2
    labels = label(is_allowed.reshape(_GRID_SIZE, _GRID_SIZE))[0].ravel()
    is_connected = is_allowed & np.isin(labels, labels[counts.consistent_count > 0])
    # A table ends somewhere, so a cell that no view sees takes the verdict of the nearest one that a view does see.
    is_unseen = (counts.visible_count == 0).reshape(_GRID_SIZE, _GRID_SIZE)
    distances, nearest = distance_transform_edt(is_unseen, return_indices=True)
    is_kept = is_connected & is_connected.reshape(is_unseen.shape)[tuple(nearest)].ravel()
    is_kept &= (counts.consistent_count == 0) & (distances.ravel() <= _MAX_UNSEEN_DISTANCE)
    return cloud[is_kept], counts.visible_count[is_kept] > 0


def _complete_occluders(view: StereoMap, plane_colour: np.ndarray) -> StereoMap:
    """A hole inside a mask, or of another colour beside a surface, hides the plane and does not contradict it."""
    depth = np.where(view.depth > 0, view.depth, np.inf)
    nearest = np.where(view.colours[..., 3] > CLEAR, depth.min(), minimum_filter(depth, _OCCLUDER_WIDTH))
    is_other_colour = np.abs(view.colours[..., :3] - 255 * plane_colour).sum(axis=-1) > COLOUR_TOLERANCE
    is_occluder = view.is_hole & (is_other_colour | (view.colours[..., 3] > CLEAR))
    return replace(view, depth=np.where(is_occluder & np.isfinite(nearest), nearest, view.depth))
