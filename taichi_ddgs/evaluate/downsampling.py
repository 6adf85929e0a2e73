"""Point cloud downsampling, by minimum distance and by voxel averaging."""

import numpy as np

from taichi_ddgs.evaluate.distances import build_kd_tree, compute_nearest_distances
from taichi_ddgs.geometry.voxels import group_by_voxel


def downsample_by_voxel(points: np.ndarray, voxel_size: float) -> np.ndarray:
    """The mean of each voxel's points. As in Open3D, the first voxel is centred on the minimum coordinates."""
    return group_by_voxel(np.floor((points - points.min(axis=0)) / voxel_size + 0.5)).compute_means(points)


def downsample_by_radius(points: np.ndarray, radius: float) -> np.ndarray:
    """Greedily keeps, in order, each point that is not within `radius` of one already kept."""
    kept_points, processed_count = points[:0], 0
    # Doubling the batch size keeps the number of neighbour pairs per batch small, however dense a shuffled cloud is.
    while len(batch := points[processed_count : 2 * processed_count + 256]):
        processed_count += len(batch)
        batch = batch[compute_nearest_distances(batch, kept_points, radius) >= radius]
        earlier_indices, later_indices = build_kd_tree(batch).query_pairs(radius, output_type="ndarray").T
        is_kept = np.ones(len(batch), bool)
        while len(earlier_indices):
            has_earlier_neighbour = np.zeros(len(batch), bool)
            has_earlier_neighbour[later_indices] = True
            is_kept[later_indices[~has_earlier_neighbour[earlier_indices]]] = False
            is_undecided = is_kept[earlier_indices] & is_kept[later_indices]
            earlier_indices, later_indices = earlier_indices[is_undecided], later_indices[is_undecided]
        kept_points = np.concatenate([kept_points, batch[is_kept]])
    return kept_points
