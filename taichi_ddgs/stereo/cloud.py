"""Fusion of stereo depth maps into a dense oriented point cloud, with its holes filled."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from taichi_ddgs.images.cache import UNKNOWN
from taichi_ddgs.stereo.boundary_extrapolation import extrapolate_boundaries
from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.data_types import OrientedPointCloud, StereoResult
from taichi_ddgs.stereo.downsampling import downsample_cloud
from taichi_ddgs.stereo.hole_filling import fill_holes, find_empty_pixels
from taichi_ddgs.stereo.plane_extension import extend_plain_plane

_SAMPLES_PER_POINT = 6
"""Depth samples per output point before downsampling. More average out noise, and cost time and memory."""
_HOLE_FILL_CELL_COUNT = 1500
"""Per view. More follow the outlines of holes better, with Gaussians that mostly draw plain colour."""


class DenseCloud(NamedTuple):
    surface_points: OrientedPointCloud
    """Measured or interpolated, and consistent across views."""
    hole_fill_points: OrientedPointCloud
    """Guessed, where a view has no depth."""


def compute_dense_cloud(stereo: StereoResult, typical_depths: np.ndarray, count: int) -> DenseCloud:
    """At most `count` points in total."""
    maps, consistency = stereo.maps, GeometricConsistencyFilter(stereo.maps, stereo.tolerance)
    depth_count = sum(np.count_nonzero(stereo_map.depth) for stereo_map in maps)
    stride = max(1, int(np.sqrt(depth_count / (_SAMPLES_PER_POINT * count))))
    clouds = []
    for view in maps:
        is_empty = find_empty_pixels(view.depth, view.colours[..., :3], view.colours[..., 3] == UNKNOWN)
        clouds.append(view.sample_points((view.depth > 0) & ~is_empty, stride))
    surface = downsample_cloud(OrientedPointCloud.concatenate(clouds), count * 7 // 8)

    hole_stride = max(2, round(np.sqrt(np.median([view.depth.size for view in maps]) / _HOLE_FILL_CELL_COUNT)))
    plane, is_observed = extend_plain_plane(stereo)
    covering = OrientedPointCloud.concatenate([surface[:: len(surface) // 20_000 + 1], plane[is_observed]])
    hole_fill = fill_holes(maps, covering, consistency, typical_depths, hole_stride)
    hole_fill = OrientedPointCloud.concatenate([plane[is_observed], hole_fill])
    hole_fill = _limit_point_count(hole_fill, count - len(surface))
    extrapolated = extrapolate_boundaries(surface, KDTree(surface.points), consistency)
    extrapolated = _limit_point_count(extrapolated, count - len(surface) - len(hole_fill))
    return DenseCloud(surface, OrientedPointCloud.concatenate([hole_fill, extrapolated]))


def _limit_point_count(cloud: OrientedPointCloud, max_count: int) -> OrientedPointCloud:
    return downsample_cloud(cloud, max_count) if len(cloud) > max_count else cloud
