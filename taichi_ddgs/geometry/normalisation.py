"""Estimates of where a capture's subject is, how far away, and which way is up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from taichi_ddgs.camera import Camera

_MAX_POINT_COUNT = 20_000
"""Sparse points are subsampled to this many, which is ample for percentiles."""
_MIN_VISIBLE_POINT_COUNT = 20
"""A view that sees fewer takes its depth range from the cameras' layout."""
_MAX_INLIER_DISTANCE = 3
"""From the cameras' median, in multiples of `compute_camera_radius`. A camera any further is probably misplaced."""
_UP_REGULARISATION = 0.02
"""The weight of the cameras' y axes against their x axes. It decides only where the x axes are nearly parallel."""


@dataclass(frozen=True, eq=False)
class SceneNormalisation:
    """The frame that training and stereo work in: the subject at the origin, about one unit from the cameras.

    Points in it are `(world - origin) / scene_scale`. It is never rotated.
    """

    origin: np.ndarray
    scene_scale: float

    def normalise_camera(self, world_camera: Camera) -> Camera:
        return world_camera.recentred(self.origin, self.scene_scale)

    def denormalise_camera(self, camera: Camera) -> Camera:
        return camera.recentred(-self.origin / self.scene_scale, 1 / self.scene_scale)

    def normalise_points(self, world_points: np.ndarray) -> np.ndarray:
        return (world_points - self.origin) / self.scene_scale


def estimate_normalisation(cameras: Sequence[Camera], points: np.ndarray) -> SceneNormalisation:
    depths = estimate_depth_ranges(cameras, points)[:, 1]
    targets = [camera.position + depth * camera.rotation[2] for camera, depth in zip(cameras, depths, strict=True)]
    return SceneNormalisation(np.median(targets, axis=0), float(np.median(depths)))


def project_into_image(camera: Camera, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which points fall in the image, and every point's pixel position and depth."""
    pixels, depths = camera.project(points)
    x, y = pixels[..., 0], pixels[..., 1]
    return (depths > 0) & (x >= 0) & (y >= 0) & (x < camera.width) & (y < camera.height), pixels, depths


def estimate_depth_ranges(cameras: Sequence[Camera], points: np.ndarray) -> np.ndarray:
    """For each camera the nearest, the typical and the furthest depth that the scene is likely to have."""
    points = points[:: len(points) // _MAX_POINT_COUNT + 1]
    ranges = np.outer(_estimate_subject_distances(cameras), (0.3, 1, 20))
    for row, camera in zip(ranges, cameras, strict=True):
        is_visible, _, depths = project_into_image(camera, points)
        if is_visible.sum() >= _MIN_VISIBLE_POINT_COUNT:
            row[:] = np.percentile(depths[is_visible], (2, 50, 98)) * (0.6, 1, 3)
    return ranges


def compute_camera_radius(cameras: Sequence[Camera]) -> float:
    """The 90th percentile of the cameras' distances from their median, which ignores outliers."""
    positions = np.array([camera.position for camera in cameras])
    return float(np.percentile(np.linalg.norm(positions - np.median(positions, axis=0), axis=1), 90))


def compute_camera_extent(cameras: Sequence[Camera]) -> float:
    """3DGS's extent: 1.1 times the cameras' maximum distance from their mean. Outliers are left out."""
    positions = np.array([camera.position for camera in cameras])
    distances = np.linalg.norm(positions - np.median(positions, axis=0), axis=1)
    inliers = positions[distances <= _MAX_INLIER_DISTANCE * compute_camera_radius(cameras)]
    return 1.1 * float(np.linalg.norm(inliers - inliers.mean(axis=0), axis=1).max())


def _estimate_subject_distances(cameras: Sequence[Camera]) -> np.ndarray:
    """To the point nearest all optical axes. If the axes do not converge, a multiple of the cameras' radius."""
    positions = np.array([camera.position for camera in cameras])
    positions -= np.median(positions, axis=0)
    radius = compute_camera_radius(cameras) or 1.0
    axes = np.array([camera.rotation[2] for camera in cameras])
    is_inlier = np.linalg.norm(positions, axis=1) <= _MAX_INLIER_DISTANCE * radius
    projectors = np.eye(3) - axes[is_inlier, :, None] * axes[is_inlier, None, :]
    right_side = np.einsum("nij,nj->i", projectors, positions[is_inlier])
    distances = ((np.linalg.lstsq(projectors.sum(axis=0), right_side, rcond=None)[0] - positions) * axes).sum(axis=1)
    if np.linalg.eigvalsh(projectors.mean(axis=0))[0] > 0.003 and np.percentile(distances, 20) > 0.3 * radius:
        return np.maximum(distances, 0.3 * radius)
    is_forward_facing = np.linalg.norm(axes.mean(axis=0)) > 0.8
    return np.full(len(cameras), radius * (4 if is_forward_facing else 1.5))


def estimate_up_direction(cameras: Sequence[Camera]) -> np.ndarray:
    """People hold cameras level, so up is perpendicular to their x axes."""
    cameras = [camera.to_upright() for camera in cameras]
    x_axes = np.array([camera.rotation[0] for camera in cameras])
    mean_up = -np.mean([camera.rotation[1] for camera in cameras], axis=0)
    up = np.linalg.solve(x_axes.T @ x_axes / len(cameras) + _UP_REGULARISATION * np.eye(3), mean_up)
    return up / np.linalg.norm(up) if np.linalg.norm(up) > 1e-6 else -cameras[0].rotation[1]
