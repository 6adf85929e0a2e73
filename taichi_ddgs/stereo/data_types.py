"""The data types of multi-view stereo: per-view depth maps and oriented point clouds."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from taichi_ddgs.camera import Camera
from taichi_ddgs.images.cache import CLEAR, IGNORED

MIN_DEPTH_TOLERANCE = 2.0
"""In pixel footprints, between consistent depths. Higher keeps more of a noisy surface, and more outliers."""
_MAX_NOISE_RATIO = 2.5
"""Larger depth errors come from a lack of parallax, which does not limit detail across the surface."""
_MAX_DEPTH_RANGE = 12.0
"""In pixel footprints over 5×5 pixels, beyond the slope's own. Lower also takes creases for discontinuities."""
COLOUR_TOLERANCE = 150
"""L1 distance over RGB, in 8-bit levels. Higher tolerates shading and exposure changes, but merges distinct objects."""


@dataclass(frozen=True, eq=False)
class OrientedPointCloud:
    points: np.ndarray
    normals: np.ndarray
    colours: np.ndarray
    """RGB from 0 to 1."""
    footprints: np.ndarray
    """Each point's footprint in scene units: the width of its pixel at its depth, or of its cell once downsampled."""

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def concatenate(cls, clouds: Sequence["OrientedPointCloud"]) -> Self:
        return cls(*(np.concatenate([getattr(cloud, column.name) for cloud in clouds]) for column in fields(cls)))


@dataclass(eq=False)
class StereoMap:
    """What is known of the surface at each pixel of one view."""

    camera: Camera
    colours: np.ndarray
    """(height, width, 4) uint8: RGB and the coverage byte of `ImageCache`."""
    depth: np.ndarray
    """float32, 0 where unknown."""
    slopes: np.ndarray
    """(height, width, 2) float16: the gradient of inverse depth per pixel, divided by the inverse depth."""
    is_measured: np.ndarray
    """Other pixels that have a depth are interpolated."""

    @property
    def is_hole(self) -> np.ndarray:
        """The pixels that have no depth, and that no mask excludes."""
        return (self.depth == 0) & compute_unmasked_pixels(self.colours)

    @property
    def free_space_radius(self) -> float:
        """The distance around the camera that is assumed empty: 0.7 times the fifth percentile of the depths."""
        depths = self.depth[::4, ::4]
        return 0.7 * float(np.percentile(depths[depths > 0], 5)) if depths.any() else 0.0

    def compute_depth_steps(self) -> np.ndarray:
        """By how many pixel footprints the depth changes from each pixel to the next, on its plane."""
        return np.hypot(*self.slopes.astype(np.float32).transpose(2, 0, 1)) * np.float32(self.camera.fx)

    def remove_depth_edges(self) -> np.ndarray:
        """The depths, with 0 near each discontinuity, where matching widens the foreground."""
        depth = self.depth
        depth_range = maximum_filter(depth, 5) - minimum_filter(np.where(depth > 0, depth, np.inf), 5)
        max_range = _MAX_DEPTH_RANGE + 6 * self.compute_depth_steps()  # the window's diagonal is under 6 pixels
        return depth * (depth_range < max_range * depth / self.camera.fx)

    def unproject_pixels(self, y: np.ndarray, x: np.ndarray) -> OrientedPointCloud:
        camera, pixels, depth = self.camera, np.c_[x, y] + 0.5, self.depth[y, x]
        slopes = self.slopes[y, x].astype(np.float32)
        inward = np.c_[slopes * (camera.fx, camera.fy), 1 - (slopes * (pixels - (camera.cx, camera.cy))).sum(axis=1)]
        normals = -inward / np.linalg.norm(inward, axis=1, keepdims=True) @ camera.rotation
        return OrientedPointCloud(
            camera.unproject(pixels, depth), normals, self.colours[y, x, :3] / 255, depth / camera.fx
        )

    def sample_points(self, mask: np.ndarray, stride: int) -> OrientedPointCloud:
        """The pixels of `mask` on a grid. Each must have a depth."""
        y, x = np.nonzero(mask[::stride, ::stride])
        return self.unproject_pixels(stride * y, stride * x)


@dataclass(frozen=True, eq=False)
class StereoResult:
    maps: Sequence[StereoMap]
    """One per view."""
    tolerance: float
    """In pixel footprints of the maps: how far two depths of the same surface may differ in this capture."""
    scene_scale: float = 1.0
    """The capture's units per unit of the maps."""
    summary: str = ""
    """A line for the user on the capture's own depth maps, if it has any."""
    has_sensor_depth: bool = False
    """Whether those maps are measurements in most views, so that a surface needs no second view."""

    @property
    def accepts_single_view(self) -> bool:
        """Whether fusion needs no second view: a sensor measured the depths, or they seldom agree within a voxel."""
        return self.has_sensor_depth or self.tolerance > _MAX_NOISE_RATIO * MIN_DEPTH_TOLERANCE

    @property
    def noise_ratio(self) -> float:
        """1 for sharp photographs with accurate poses, and more where less detail is real."""
        return min(self.tolerance / MIN_DEPTH_TOLERANCE, _MAX_NOISE_RATIO)


def sample_measured_points(maps: Sequence[StereoMap], max_count: int) -> np.ndarray:
    """On a grid in every view, so their density follows how often a surface was photographed."""
    stride = int(np.sqrt(sum(view.depth.size for view in maps) / max_count)) + 1
    return np.concatenate([view.sample_points(view.is_measured, stride).points for view in maps])


def compute_unmasked_pixels(colours: np.ndarray) -> np.ndarray:
    """The pixels that are neither ignored nor transparent."""
    return (colours[..., 3] != IGNORED) & (colours[..., 3] != CLEAR)
