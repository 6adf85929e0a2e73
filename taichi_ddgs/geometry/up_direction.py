"""Estimates the up direction from the scene's content, because most splat files do not store it."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.framing import Subject

if TYPE_CHECKING:
    from taichi_ddgs.geometry.planes import Plane

_COLMAP_UP, _BLENDER_UP = np.array([0.0, -1.0, 0.0]), np.array([0.0, 0.0, 1.0])
_MIN_POINT_COUNT = 1000
"""With fewer points, the estimates are less reliable than COLMAP's convention."""
_RANSAC_TRIAL_COUNT, _RANSAC_POINT_COUNT = 600, 3000
"""More of either finds the ground more reliably; the time to open a file grows with their product."""
_GROUND_TOLERANCE = 0.02
"""In subject radii. Higher accepts rougher ground, and slices through objects."""
_MIN_GROUND_FRACTION, _MAX_UNDERGROUND_FRACTION = 0.2, 0.15
"""Of the points. Looser limits level more scenes, but mistake other planes for the ground."""
_MIN_GROUND_WIDTH = 0.12
"""The inliers' smaller standard deviation, in subject radii. Lower also accepts the side of an object."""
_MIN_TILT, _MAX_TILT = np.radians([5, 55])
"""From `_COLMAP_UP`, which tilts with the cameras. A smaller tilt counts as level; a larger one may be a wall."""
_BRIGHTNESS_POINT_COUNT, _COLUMNS_PER_RADIUS = 15_000, 24
"""More columns follow the shape more closely, but need more points to have both a top and a bottom."""


def find_up_direction(scene: Scene, subject: Subject) -> np.ndarray:
    """The unit vector that `scene` stores, or else an estimate from its `subject`."""
    # Without a camera, -Y is only the splat formats' default, not a property of the scene.
    if scene.up is None or (scene.camera is None and np.array_equal(scene.up, _COLMAP_UP)):
        return _estimate_up_direction(subject)
    return scene.up / np.linalg.norm(scene.up)


def _estimate_up_direction(subject: Subject) -> np.ndarray:
    """The ground plane's normal; without a ground plane -Y, unless the scene is lit from +Z."""
    points = (subject.points - subject.centre) / subject.radius
    if len(points) < _MIN_POINT_COUNT:
        return _COLMAP_UP
    ground = _fit_ground_plane(points[:_RANSAC_POINT_COUNT], _COLMAP_UP)
    if ground is not None:
        return _COLMAP_UP if ground.normal @ _COLMAP_UP > np.cos(_MIN_TILT) else ground.normal
    y_ratio, z_ratio = (
        _compute_brightness_ratio(points[:_BRIGHTNESS_POINT_COUNT], subject.brightness, up)
        for up in (_COLMAP_UP, _BLENDER_UP)
    )
    return _BLENDER_UP if z_ratio > 1.5 * max(y_ratio, 1) and y_ratio < 1.1 else _COLMAP_UP


def find_ground_plane(subject: Subject, approximate_up: np.ndarray) -> "Plane | None":
    """The plane that `subject` stands on, with its normal upward, or None."""
    from taichi_ddgs.geometry.planes import Plane

    # Sampled by area, because a plain table has few but large Gaussians.
    areas = np.square(subject.max_scales / subject.radius)
    points = np.random.default_rng(0).choice(subject.points, _RANSAC_POINT_COUNT, p=areas / areas.sum())
    points = (points - subject.centre) / subject.radius
    ground = _fit_ground_plane(points, approximate_up)
    if ground is None:
        return None
    tolerance = _GROUND_TOLERANCE
    for _ in range(10):  # narrows the band to the ground's own roughness, which excludes the feet of objects
        distances = abs(ground.compute_signed_distances(points))
        tolerance = min(tolerance, 4 * float(np.median(distances[distances <= tolerance])) + 1e-9)
        ground = Plane.from_points(points[distances <= tolerance])
    normal = ground.normal * np.sign(ground.normal @ approximate_up)
    return Plane(subject.centre + subject.radius * ground.centre, normal, subject.radius * ground.deviations)


def _fit_ground_plane(points: np.ndarray, approximate_up: np.ndarray) -> "Plane | None":
    """A wide plane that contains many of `points` and has few below it, or None."""
    # Imported here because it loads scikit-image, which would delay opening every file.
    from taichi_ddgs.geometry.planes import Plane, fit_plane_ransac

    def is_ground_candidate(plane: Plane, _sample_index: int) -> bool:
        cosine = plane.normal @ approximate_up
        if abs(cosine) <= np.cos(_MAX_TILT):
            return False
        heights = np.sign(cosine) * plane.compute_signed_distances(points)
        return bool(np.count_nonzero(heights < -3 * _GROUND_TOLERANCE) < _MAX_UNDERGROUND_FRACTION * len(points))

    min_inlier_count = round(_MIN_GROUND_FRACTION * len(points))
    fit = fit_plane_ransac(points, _GROUND_TOLERANCE, min_inlier_count, _RANSAC_TRIAL_COUNT, is_ground_candidate)
    if fit is None:
        return None
    ground, _ = fit
    if ground.deviations[1] < _MIN_GROUND_WIDTH:
        return None
    return replace(ground, normal=ground.normal * np.sign(ground.normal @ approximate_up))


def _compute_brightness_ratio(points: np.ndarray, brightness: np.ndarray, axis: np.ndarray) -> float:
    """The mean brightness of the top points of columns along `axis`, divided by that of their bottom points."""
    columns = np.floor(points[:, axis == 0] * _COLUMNS_PER_RADIUS)
    order = np.lexsort((points @ axis, *columns.T))
    column_ends = np.flatnonzero(np.diff(columns[order], axis=0).any(axis=1))
    top_indices, bottom_indices = order[np.r_[column_ends, -1]], order[np.r_[0, column_ends + 1]]
    return float((brightness[top_indices].mean() + 0.01) / (brightness[bottom_indices].mean() + 0.01))
