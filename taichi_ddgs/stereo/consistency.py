"""Geometric consistency: tests 3D points against the depth maps and colours of many views."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from taichi_ddgs.device.buffers import upload_array
from taichi_ddgs.device.language import Array, OutputArray, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.images.cache import CLEAR, HEIGHT, IGNORED, OFFSET, WIDTH, unpack_bytes
from taichi_ddgs.stereo.data_types import COLOUR_TOLERANCE, OrientedPointCloud, StereoMap

MAX_TESTED_VIEW_COUNT = 32
"""Views that a point is tested in. More detect rarer conflicts; time grows in proportion."""
MAX_INFERRED_CONFLICT_RATIO = 0.08
"""The fraction of an interpolated point's visible views that may contradict it. Higher gives completeness, and more
floaters.
"""
_MIN_FRONTAL_COSINE, _MIN_RESIDUAL_SCALE = 0.45, 0.2
"""At a more oblique incidence, depths are compared across the surface instead of along the ray, down to this factor.
On a road or a facade seen from the street, depth changes by many footprints from one pixel to the next."""

# The categories of an observation, in the order of the fields of `ObservationCounts`.
VISIBLE, CONSISTENT, FREE_SPACE, COLOUR_MISMATCH, MISSING, TOO_NEAR, OCCLUDED, _CATEGORY_COUNT = range(8)
# The columns of the camera table, after its 3×4 projection matrix.
_POSITION, _FOCAL_LENGTH, _FREE_SPACE_RADIUS, _CAMERA_COLUMN_COUNT = 12, 15, 16, 17
# The columns of the pixel table.
DEPTH_BITS, COLOUR_WORD = range(2)


@dataclass(frozen=True)
class ObservationCounts:
    """Per point, the number of views in each category."""

    visible_count: np.ndarray
    """The point projects onto a pixel that is not ignored, and the depth map does not occlude it."""
    consistent_count: np.ndarray
    """The depth map is within the tolerance of the point."""
    free_space_violation_count: np.ndarray
    """The depth map is more than twice the tolerance behind the point, or the pixel is transparent."""
    colour_mismatch_count: np.ndarray
    """The pixel has no depth, and differs from the point's colour."""
    missing_depth_count: np.ndarray
    """The pixel has no depth, and no mask excludes it."""
    too_near_count: np.ndarray
    """The point is within the view's `free_space_radius`."""
    occluded_count: np.ndarray
    """The depth map is more than twice the tolerance in front of the point."""

    @property
    def is_confirmed(self) -> np.ndarray:
        """By two views, or by one if the point is in the images of at most two."""
        return self.consistent_count >= np.where(self.visible_count + self.occluded_count < 3, 1, 2)


class GeometricConsistencyFilter:
    """Holds a copy of `maps` on the device, which later changes to `maps` do not affect."""

    def __init__(self, maps: Sequence[StereoMap], tolerance: float) -> None:
        """`tolerance` is in pixel footprints."""
        pixel_counts = np.array([view.depth.size for view in maps])
        self._sizes = np.array([(view.camera.width, view.camera.height) for view in maps])
        self._cameras = np.array([_make_camera_row(view) for view in maps], np.float32)
        pixels = np.empty((pixel_counts.sum(), 2), np.int32)
        for view, end in zip(maps, pixel_counts.cumsum(), strict=True):
            pixels[end - view.depth.size : end, DEPTH_BITS] = view.depth.astype(np.float32).view(np.int32).ravel()
            pixels[end - view.depth.size : end, COLOUR_WORD] = view.colours.view(np.int32).ravel()
        regions = np.c_[pixel_counts.cumsum() - pixel_counts, self._sizes]
        self.kernel_arguments = upload_array(regions), upload_array(self._cameras), upload_array(pixels), tolerance

    def select_overlapping_views(self, points: np.ndarray) -> np.ndarray:
        """Up to `MAX_TESTED_VIEW_COUNT` view indices, sampled evenly in proportion to how many of `points` each
        sees.
        """
        points = points[:: len(points) // 100 + 1]
        projections = self._cameras[:, :_POSITION].reshape(-1, 3, 4)
        x, y, z = (projections[..., :3] @ points.T + projections[..., 3:]).transpose(1, 0, 2)
        overlaps = ((x > 0) & (y > 0) & (x < self._sizes[:, :1] * z) & (y < self._sizes[:, 1:] * z)).sum(axis=1)
        if np.count_nonzero(overlaps) <= MAX_TESTED_VIEW_COUNT:
            return np.flatnonzero(overlaps).astype(np.int32)
        totals = np.sqrt(overlaps).cumsum()  # the root favours views of the margins, which few others see
        targets = (np.arange(MAX_TESTED_VIEW_COUNT) + 0.5) / MAX_TESTED_VIEW_COUNT * totals[-1]
        return np.unique(np.searchsorted(totals, targets)).astype(np.int32)

    def count_observations(self, cloud: OrientedPointCloud, view_indices: Any = None) -> ObservationCounts:
        """In `view_indices`, or else in views that overlap `cloud`."""
        counts = np.zeros((len(cloud), _CATEGORY_COUNT), np.int32)
        view_indices = self.select_overlapping_views(cloud.points) if view_indices is None else view_indices
        if len(cloud) and len(view_indices):
            queries = np.empty((len(cloud), 9), np.float32)
            queries[:, :3], queries[:, 3:6], queries[:, 6:] = cloud.points, cloud.normals, 255 * cloud.colours
            _count_observations(*self.kernel_arguments, np.array(view_indices, np.int32), queries, counts)
        return ObservationCounts(*counts.T)


def _make_camera_row(view: StereoMap) -> list[float]:
    camera = view.camera
    projection = camera.intrinsics @ camera.camera_from_world[:3]
    return [*projection.ravel(), *camera.position, camera.fx, view.free_space_radius]


@ti.func
def observe_point(
    regions: Static,
    cameras: Static,
    pixels: Static,
    tolerance: float,
    views: Static,
    point: Vector,
    normal: Vector,
    colour: Vector,
) -> Any:
    """The number of `views` in each category."""
    counts = ti.Vector.zero(ti.i32, _CATEGORY_COUNT)
    for n in range(views.shape[0]):
        view = views[n]
        camera = ti.Vector([cameras[view, k] for k in ti.static(range(_CAMERA_COLUMN_COUNT))])
        x, y, z = [camera[k : k + 3].dot(point) + camera[k + 3] for k in ti.static((0, 4, 8))]
        counts[TOO_NEAR] += (point - camera[_POSITION:_FOCAL_LENGTH]).norm_sqr() < camera[_FREE_SPACE_RADIUS] ** 2
        if z > 0 and ti.min(x, y) >= 0 and x < regions[view, WIDTH] * z and y < regions[view, HEIGHT] * z:
            column = ti.min(int(x / z), regions[view, WIDTH] - 1)
            row = ti.min(int(y / z), regions[view, HEIGHT] - 1)
            index = regions[view, OFFSET] + row * regions[view, WIDTH] + column
            depth, pixel = ti.bit_cast(pixels[index, DEPTH_BITS], ti.f32), unpack_bytes(pixels[index, COLOUR_WORD])
            cosine = ti.abs(normal.dot((point - camera[_POSITION:_FOCAL_LENGTH]).normalized(1e-30)))
            scale = ti.math.clamp(cosine / _MIN_FRONTAL_COSINE, _MIN_RESIDUAL_SCALE, 1.0)
            residual = scale * (depth - z) * camera[_FOCAL_LENGTH] / z  # in pixel footprints
            if depth > 0:
                counts[VISIBLE] += residual >= -2 * tolerance
                counts[OCCLUDED] += residual < -2 * tolerance
                counts[CONSISTENT] += ti.abs(residual) < tolerance
                counts[FREE_SPACE] += residual > 2 * tolerance
            elif pixel[3] == CLEAR:
                counts[VISIBLE] += 1
                counts[FREE_SPACE] += 1
            elif pixel[3] != IGNORED:
                counts[VISIBLE] += 1
                counts[MISSING] += 1
                counts[COLOUR_MISMATCH] += ti.abs(pixel[:3] - colour).sum() > COLOUR_TOLERANCE
    return counts


@kernel
def _count_observations(
    regions: Array, cameras: Array, pixels: Array, tolerance: float, views: Array, queries: Array, out: OutputArray
):
    for i in range(queries.shape[0]):
        point, normal, colour = [
            ti.Vector([queries[i, k + j] for j in ti.static(range(3))]) for k in ti.static((0, 3, 6))
        ]
        counts = observe_point(regions, cameras, pixels, tolerance, views, point, normal, colour)
        for k in ti.static(range(_CATEGORY_COUNT)):
            out[i, k] = counts[k]
