"""Exact distances from points to triangles, or to other points, in float64."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from trimesh import Trimesh

from taichi_ddgs.errors import DdgsError

_BATCH_SIZE = 16_384
"""Point-box pairs per NumPy call: trades call overhead against cache misses."""
_MORTON_BITS = 21
"""Per axis, so that a Morton code fits in int64."""


def build_kd_tree(points: np.ndarray) -> KDTree:
    """A k-d tree with midpoint splits. With SciPy's defaults, queries far from a surface are many times slower."""
    return KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)


def compute_nearest_distances(points: np.ndarray, targets: np.ndarray, cap: float = np.inf) -> np.ndarray:
    """Each point's distance to the nearest target, or `cap` if that is less."""
    return np.minimum(_query_nearest(points, targets, cap)[0], cap)


def distances_to_mesh(points: np.ndarray, mesh: Trimesh, cap: float = np.inf) -> np.ndarray:
    """Each point's distance to the nearest point on any triangle, or `cap` if that is less.

    The triangle with the nearest centroid gives an upper bound, which prunes a bounding volume hierarchy (BVH).
    """
    points = np.asarray(points, np.float64).reshape(-1, 3)
    triangles = np.asarray(mesh.vertices, np.float64)[mesh.faces]
    if not len(triangles):
        raise DdgsError("the mesh has no triangles to measure a distance to")
    centroids = triangles.mean(axis=1)
    codes = _compute_morton_codes(centroids)
    order = np.argsort(codes)
    triangles = triangles[order]
    levels = _build_bvh(triangles, codes[order])
    centroid_distances, nearest_face_indices = _query_nearest(points, centroids[order], cap)
    min_distances = np.full(len(points), cap, np.float64)

    def update_min_distances(point_indices: np.ndarray, face_indices: np.ndarray) -> None:
        distances = _compute_triangle_distances(points[point_indices], triangles[face_indices])
        np.minimum.at(min_distances, point_indices, distances)

    def traverse_level(depth: int, point_indices: np.ndarray, node_indices: np.ndarray) -> None:
        level, query_points = levels[depth], points.take(point_indices, axis=0)
        low, high = level.low.take(node_indices, axis=0), level.high.take(node_indices, axis=0)
        box_offsets = query_points - query_points.clip(low, high)
        is_candidate = np.einsum("ij,ij->i", box_offsets, box_offsets) < min_distances[point_indices] ** 2
        point_indices, node_indices = point_indices[is_candidate], node_indices[is_candidate]
        if depth == len(levels) - 1:
            return update_min_distances(point_indices, node_indices)
        child_counts = level.child_offsets[node_indices + 1] - level.child_offsets[node_indices]
        child_indices = np.repeat(level.child_offsets[node_indices + 1] - child_counts.cumsum(), child_counts)
        child_indices += np.arange(len(child_indices))
        point_indices = np.repeat(point_indices, child_counts)
        for start in range(0, len(point_indices), _BATCH_SIZE):
            pairs = slice(start, start + _BATCH_SIZE)
            traverse_level(depth + 1, point_indices[pairs], child_indices[pairs])

    for batch in np.array_split(np.argsort(nearest_face_indices), len(points) // _BATCH_SIZE + 1):
        bounded_indices = batch[np.isfinite(centroid_distances[batch])]
        update_min_distances(bounded_indices, nearest_face_indices[bounded_indices])
        traverse_level(0, batch, np.zeros_like(batch))
    return min_distances


def _query_nearest(points: np.ndarray, targets: np.ndarray, cap: float) -> tuple[np.ndarray, np.ndarray]:
    return build_kd_tree(targets).query(points, distance_upper_bound=cap, workers=-1)


@dataclass(frozen=True)
class _BvhLevel:
    """Bounding boxes of triangle ranges. Box i has the children `child_offsets[i]` to `child_offsets[i + 1]`."""

    low: np.ndarray
    high: np.ndarray
    child_offsets: np.ndarray


def _compute_morton_codes(points: np.ndarray) -> np.ndarray:
    """Morton codes: the points of any octree cell share their leading bits."""
    extent = np.ptp(points, axis=0).max() or 1.0
    cells = ((points - points.min(axis=0)) / extent * (2**_MORTON_BITS - 1)).astype(np.int64)
    dilated_bits = np.sum([(np.arange(128) >> bit & 1) << 3 * bit for bit in range(7)], axis=0)
    axis_codes = np.sum(
        [dilated_bits[cells >> shift & 127] << 3 * shift for shift in range(0, _MORTON_BITS, 7)], axis=0
    )
    return axis_codes[:, 0] | axis_codes[:, 1] << 1 | axis_codes[:, 2] << 2


def _build_bvh(triangles: np.ndarray, codes: np.ndarray) -> list[_BvhLevel]:
    """Levels from the root to one box per triangle. Octree levels that do not halve the box count are skipped."""
    a, b, c = triangles.transpose(1, 0, 2)
    levels = [_BvhLevel(np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c), np.zeros(0, int))]
    for shift in range(0, 3 * _MORTON_BITS + 1, 3):
        starts = np.flatnonzero(np.diff(codes >> shift, prepend=-1))
        if 2 * len(starts) <= len(codes):
            low, high = np.minimum.reduceat(levels[0].low, starts), np.maximum.reduceat(levels[0].high, starts)
            levels.insert(0, _BvhLevel(low, high, np.append(starts, len(codes))))
            codes = codes[starts]
    return levels


def _compute_triangle_distances(points: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """The distance from point i to triangle i. trimesh's has absolute tolerances, which fail on small triangles."""
    corners = np.ascontiguousarray((triangles - points[:, None]).T)  # axis, corner, pair
    edges = np.roll(corners, -1, axis=1) - corners
    tiny = np.finfo(np.float64).tiny
    edge_fractions = (-(corners * edges).sum(axis=0) / np.maximum((edges**2).sum(axis=0), tiny)).clip(0, 1)
    squared_edge_distances = ((corners + edge_fractions * edges) ** 2).sum(axis=0).min(axis=0)
    normals = np.cross(edges[:, 0], edges[:, 1], axis=0)
    projects_inside = ((np.cross(corners, edges, axis=0) * normals[:, None]).sum(axis=0) > 0).all(axis=0)
    squared_plane_distances = (corners[:, 0] * normals).sum(axis=0) ** 2 / np.maximum((normals**2).sum(axis=0), tiny)
    return np.sqrt(np.where(projects_inside, squared_plane_distances, squared_edge_distances))
