"""Separates a scene's subject from its floaters and background, and computes a camera that frames it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.gaussians import Scene
from taichi_ddgs.geometry.normalisation import project_into_image

FIELD_OF_VIEW = 45.0
"""Vertical, in degrees."""
_SAMPLE_COUNT = 100_000
"""Gaussians sampled. More stabilises the bounds, and delays opening a file."""
_AZIMUTH, _ELEVATION = np.radians([25, 18])
_FILL_FRACTION = 0.92
"""The fraction of the image's width or height that the subject covers. Higher leaves less margin."""
_MIN_OPACITY_QUANTILE = 0.3
"""Higher ignores more faint floaters, and more translucent parts of the subject."""
_OUTLIER_DISTANCE = 5
"""In median distances from the median position. Lower rejects nearer floaters, but truncates elongated subjects."""
_MIN_INLIER_FRACTION, _FOREGROUND_FRACTION = 0.9, 0.6
"""Of the sample. With fewer inliers, only the nearest `_FOREGROUND_FRACTION` is framed; higher frames a wider area."""
_BOUNDS_QUANTILE = 0.995
"""Higher keeps thin extremities in view, but lets a few floaters enlarge the bounds."""
_CENTRE_SIGMA = 0.15
"""Of the weight of a point by its position in the image, in image sides. Higher weights the background more."""
_DEPTH_WEIGHT = 0.01
"""Of a camera's pivot depth against its optical axis. Higher needs less convergence, and admits more background."""
_AIM_TOLERANCE = 0.1
"""The angle in radians from the optical axis at which a camera's weight halves. Higher averages more cameras."""
_MAX_CAMERA_COUNT, _MAX_DEPTH_POINT_COUNT = 64, 10_000
"""More of either steadies the cameras' target; the time to open a run grows with their product."""


@dataclass(frozen=True, eq=False)
class Subject:
    """A random sample of the more opaque Gaussians near the scene's median position."""

    points: np.ndarray
    """(n, 3) means, in world coordinates."""
    max_scales: np.ndarray
    """(n,) the largest scale of each Gaussian."""
    brightness: np.ndarray
    """(n,) the mean of the RGB channels, from 0 to 1."""
    centre: np.ndarray
    radius: float
    scene_points: np.ndarray
    """(m, 3) a smaller sample that includes the background, which may be what a camera faces."""

    @classmethod
    def from_scene(cls, scene: Scene) -> Self:
        count = len(scene.gaussians)
        sample_indices = np.random.default_rng(0).choice(count, min(count, _SAMPLE_COUNT), replace=False)
        sample = replace(scene.gaussians, sh=scene.gaussians.sh[:, :1])[sample_indices]
        is_opaque = sample.opacities >= np.nanquantile(sample.opacities, _MIN_OPACITY_QUANTILE, method="lower")
        sample = sample[is_opaque & np.isfinite(sample.means).all(axis=1)]
        scene_points = sample.means[:_MAX_DEPTH_POINT_COUNT] + scene.offset
        distances = np.linalg.norm(sample.means - np.median(sample.means, axis=0), axis=1)
        is_inlier = distances <= _OUTLIER_DISTANCE * np.median(distances)
        if is_inlier.mean() < _MIN_INLIER_FRACTION:
            # So many outliers are the background of an unbounded scene, which would occlude a distant camera.
            is_inlier = distances <= np.quantile(distances, _FOREGROUND_FRACTION, method="higher")
        sample = sample[is_inlier]
        points = sample.means + scene.offset
        max_scales = np.exp(sample.log_scales.max(axis=1).clip(-80, 80), dtype=np.float64)
        max_scales = np.minimum(max_scales, np.quantile(max_scales, 0.98, method="lower"))
        box_min, box_max = (
            np.array([_compute_weighted_quantile(coordinates, max_scales, quantile) for coordinates in points.T])
            for quantile in (1 - _BOUNDS_QUANTILE, _BOUNDS_QUANTILE)
        )
        radius = float(np.linalg.norm(box_max - box_min) / 2 + 2 * np.median(max_scales))
        brightness = sample.colours.clip(0, 1).mean(axis=1)
        return cls(points, max_scales, brightness, (box_min + box_max) / 2, radius, scene_points)

    def compute_camera(self, up: np.ndarray, width: int, height: int, fov_degrees: float = FIELD_OF_VIEW) -> Camera:
        """The closest camera at `_AZIMUTH` and `_ELEVATION` that contains the whole subject."""
        right, forward, up = compute_level_axes(up)
        backward = np.sin(_ELEVATION) * up + np.cos(_ELEVATION) * (
            np.sin(_AZIMUTH) * right - np.cos(_AZIMUTH) * forward
        )
        camera = Camera.look_at(backward, np.zeros(3), up, width, height, fov_degrees)
        camera_points = (self.points - self.centre) @ camera.rotation.T
        half_fov_tangents = _FILL_FRACTION * np.array([camera.cx / camera.fx, camera.cy / camera.fy])
        half_extents = np.abs(camera_points[:, :2]) + 2 * self.max_scales[:, None]
        required_distances = (half_extents / half_fov_tangents).max(axis=1) - camera_points[:, 2]
        distance = max(
            _compute_weighted_quantile(required_distances, self.max_scales, _BOUNDS_QUANTILE), 1.2 * self.radius
        )
        return Camera.look_at(self.centre + distance * backward, self.centre, up, width, height, fov_degrees)

    def compute_pivot_depth(self, camera: Camera) -> float:
        """The weighted median depth of the points near the centre of `camera`'s image."""
        pixels, depths = camera.project(self.scene_points)
        pixels, depths = pixels[depths > 0], depths[depths > 0]
        if not len(depths):
            return self.radius
        squared_offsets = np.square(pixels / (camera.width, camera.height) - 0.5).sum(axis=1)
        # The cone about the axis widens with depth, so without the division it holds mostly background.
        weights = np.exp((squared_offsets.min() - squared_offsets) / (2 * _CENTRE_SIGMA**2)) / depths
        return _compute_weighted_quantile(depths, weights, 0.5)

    def estimate_camera_target(self, cameras: Sequence[Camera]) -> np.ndarray | None:
        """The point nearest to the optical axes, or None unless most `cameras` see it.

        A weak prior on each camera's pivot depth determines the point where the axes are parallel.
        """
        cameras = cameras[:: len(cameras) // _MAX_CAMERA_COUNT + 1]
        if not cameras:
            return None
        axes = np.array([camera.rotation[2] for camera in cameras])
        depths = np.array([self.compute_pivot_depth(camera) for camera in cameras])
        pivots = np.array([camera.position for camera in cameras]) + depths[:, None] * axes - self.centre
        precisions = np.eye(3) - (1 - _DEPTH_WEIGHT) * axes[:, :, None] * axes[:, None, :]
        target = np.median(pivots, axis=0)
        for _ in range(20):  # iteratively reweighted least squares, with the Cauchy loss
            squared_errors = np.einsum("ni,nij,nj->n", target - pivots, precisions, target - pivots)
            weighted = precisions / (squared_errors + (_AIM_TOLERANCE * depths) ** 2)[:, None, None]
            target = np.linalg.solve(weighted.sum(axis=0), np.einsum("nij,nj->i", weighted, pivots))
        target += self.centre
        return target if np.mean([project_into_image(camera, target)[0] for camera in cameras]) > 0.5 else None


def compute_level_axes(up: np.ndarray) -> np.ndarray:
    """An orthonormal basis with the rows right, forward and `up`. Right is +X, unless `up` is close to the X axis."""
    up = up / np.linalg.norm(up)
    forward = np.cross(up, (0.0, 1.0, 0.0) if abs(up[0]) > 0.9 else (1.0, 0.0, 0.0))
    forward /= np.linalg.norm(forward)
    return np.array([np.cross(forward, up), forward, up])


def _compute_weighted_quantile(values: np.ndarray, weights: np.ndarray, quantile: float) -> float:
    """Callers weight by scale, because textureless regions have few but large Gaussians."""
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(cumulative_weights, quantile * cumulative_weights[-1])]])
