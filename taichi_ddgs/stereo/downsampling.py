"""Voxel downsampling of an oriented point cloud to a point budget, with a voxel size that follows pixel footprints."""

import numpy as np

from taichi_ddgs.geometry.voxels import group_by_voxel
from taichi_ddgs.stereo.data_types import OrientedPointCloud

_MIN_VOXEL_COUNT = 64
"""Voxels in different octants or octaves never merge, so a smaller budget is met by random sampling instead."""


def downsample_cloud(cloud: OrientedPointCloud, max_count: int) -> OrientedPointCloud:
    """At most `max_count` voxel means. Voxel sizes differ by powers of two, and become the result's `footprints`."""
    if not len(cloud) or max_count < _MIN_VOXEL_COUNT:
        return cloud[np.random.default_rng(0).permutation(len(cloud))[:max_count]]
    median_footprint = np.median(cloud.footprints)
    octaves = np.trunc(np.log2(cloud.footprints / median_footprint))
    base_sizes, size_factor = median_footprint * 2**octaves, 1.0
    while True:
        voxels = group_by_voxel(np.c_[np.floor(cloud.points / (size_factor * base_sizes[:, None])), octaves])
        if len(voxels) <= max_count:
            break
        size_factor *= 1.03 * (len(voxels) / max_count) ** 0.5  # a surface's voxel count is inversely quadratic in it

    # The small second term gives a direction to opposite normals that cancel.
    normals = voxels.compute_means(cloud.normals) + 1e-3 * cloud.normals[voxels.first_point_indices]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    sizes = size_factor * base_sizes[voxels.first_point_indices]
    return OrientedPointCloud(voxels.compute_means(cloud.points), normals, voxels.compute_means(cloud.colours), sizes)
