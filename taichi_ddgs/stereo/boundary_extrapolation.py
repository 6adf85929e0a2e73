"""Extrapolation of a cloud's boundaries into creases and under overhangs, where patches span two surfaces."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from taichi_ddgs.stereo.consistency import GeometricConsistencyFilter
from taichi_ddgs.stereo.data_types import OrientedPointCloud

_NEIGHBOUR_COUNT = 32
"""Points per tangent plane fit. More give steadier planes, but exclude narrower and more curved surfaces."""
_MIN_CENTROID_OFFSET = 0.25
"""Of a boundary point from its neighbours' centroid, as a fraction of their radius. Lower admits interior points."""
_MAX_STEPS = 10
"""In point spacings. More bridge wider gaps, but deviate further from a curved surface."""


def extrapolate_boundaries(
    cloud: OrientedPointCloud, tree: KDTree, consistency: GeometricConsistencyFilter
) -> OrientedPointCloud:
    """New points on the tangent planes beyond the boundaries of `cloud`, where at least two views lack a depth.

    Each boundary point advances until it meets `cloud`, or more than one view contradicts it. `tree` indexes
    `cloud.points`, and the cloud's `footprints` are their spacing.
    """
    if len(cloud) < _NEIGHBOUR_COUNT:
        return cloud[:0]
    front, steps = _find_boundary_points(cloud, tree)
    new_clouds = []
    for _ in range(_MAX_STEPS):
        front = replace(front, points=front.points + steps)
        counts = consistency.count_observations(front)
        is_active = counts.free_space_violation_count + counts.colour_mismatch_count <= 1
        is_active &= tree.query(front.points, workers=-1)[0] > 0.6 * front.footprints
        new_clouds.append(front[is_active & (counts.missing_depth_count >= 2)])
        front, steps = front[is_active], steps[is_active]
    return OrientedPointCloud.concatenate(new_clouds)


def _find_boundary_points(cloud: OrientedPointCloud, tree: KDTree) -> tuple[OrientedPointCloud, np.ndarray]:
    """The points at the edge of a planar neighbourhood, projected onto its plane, and an outward step for each."""
    distances, neighbours = tree.query(cloud.points, _NEIGHBOUR_COUNT, workers=-1)
    centroid_offsets = sum(cloud.points[column] for column in neighbours.T) / _NEIGHBOUR_COUNT - cloud.points
    indices = np.flatnonzero(np.linalg.norm(centroid_offsets, axis=1) > _MIN_CENTROID_OFFSET * distances[:, -1])
    centroid_offsets, radii = centroid_offsets[indices], distances[indices, -1]
    centred = cloud.points[neighbours[indices]] - (cloud.points[indices] + centroid_offsets)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(centred.transpose(0, 2, 1) @ centred)
    normals = eigenvectors[..., 0]
    normal_offsets = (centroid_offsets * normals).sum(axis=1, keepdims=True) * normals
    outward = normal_offsets - centroid_offsets
    lengths = np.linalg.norm(outward, axis=1)
    is_boundary = (lengths > _MIN_CENTROID_OFFSET * radii) & (eigenvalues[:, 0] < 0.2 * eigenvalues[:, 1])
    boundary = replace(cloud[indices], points=cloud.points[indices] + normal_offsets, normals=normals)[is_boundary]
    return boundary, outward[is_boundary] / lengths[is_boundary, None] * boundary.footprints[:, None]
