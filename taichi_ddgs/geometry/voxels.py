"""Grouping points by voxel, to average them."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class VoxelGroups:
    """A partition of points by occupied voxel, in lexicographic order of the voxel coordinates."""

    voxel_indices: np.ndarray
    """Per point, the index of its voxel."""
    first_point_indices: np.ndarray
    """Per voxel, the index of its first point."""
    point_counts: np.ndarray
    """Per voxel, the number of its points."""

    def __len__(self) -> int:
        return len(self.point_counts)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """The per-voxel means, in float64, of per-point `values` of shape (point count, channel count)."""
        sums = np.stack([np.bincount(self.voxel_indices, channel) for channel in values.T], axis=1)
        return sums / self.point_counts[:, None]


def group_by_voxel(voxel_coordinates: np.ndarray) -> VoxelGroups:
    """Groups the equal rows of a non-empty array of whole numbers, with any number of columns and any signs."""
    keys = voxel_coordinates.astype(np.int64)
    keys -= keys.min(axis=0)
    grid_shape = (keys.max(axis=0) + 1).tolist()
    if math.prod(grid_shape) < 2**63:  # scalar keys sort many times faster than rows
        keys = np.asarray(np.ravel_multi_index(tuple(keys.T), grid_shape))
    _, first_point_indices, voxel_indices, point_counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True, axis=0
    )
    return VoxelGroups(voxel_indices, first_point_indices, point_counts)
