"""Removal of non-manifold edges and degenerate faces, as they would appear in a float32 file. It opens no holes."""

from typing import NamedTuple

import numpy as np
from manifold3d import Manifold, Mesh64
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MAX_RELATIVE_ROUNDING_ERROR = 1e-5
"""The largest acceptable float32 spacing, as a fraction of the mesh's extent."""
_MIN_HEIGHT = 4 * 2.0**-23
"""Of a face, relative to its distance from the origin: four float32 steps, so that rounding cannot flatten it."""
_RELAXATION_STEPS = (0.02, 0.05, 0.1, 0.2, 0.4)
"""How far a vertex moves towards its neighbours' mean in each attempt. A face that is still degenerate is removed."""


class RepairedMesh(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    source_indices: np.ndarray
    """The input vertex that each vertex came from."""


def choose_float32_offset(vertices: np.ndarray) -> np.ndarray:
    """Zero if float32 is precise enough for `vertices`; otherwise their median, rounded to a power of ten."""
    low, median, high = np.percentile(vertices[:: len(vertices) // 10_000 + 1], [10, 50, 90], axis=0)
    extent = float((high - low).max()) or 1.0
    if np.spacing(np.float32(abs(median).max())) <= MAX_RELATIVE_ROUNDING_ERROR * extent:
        return np.zeros(3)
    return np.asarray(median).round(-int(np.floor(np.log10(extent))))


def repair_mesh(vertices: np.ndarray, faces: np.ndarray) -> RepairedMesh:
    """Cuts the mesh along its non-manifold edges, and moves coincident and collinear vertices slightly apart.

    Coincident vertices must be separated because STL, and most importers, identify vertices by position.
    """
    faces = np.asarray(faces, np.int64)
    faces, source_indices = _cut_non_manifold_edges(remove_duplicate_faces(faces, len(vertices)), len(vertices))
    offset = choose_float32_offset(vertices)
    points = vertices[source_indices] - offset
    is_degenerate, rng = _find_degenerate_faces(points, faces), np.random.default_rng(0)
    for step in _RELAXATION_STEPS:
        is_moved = _find_coincident_points(points)
        is_moved[faces[is_degenerate]] = True
        face_indices = np.flatnonzero(is_moved[faces].any(axis=1))
        if not len(face_indices):
            break
        nearby_faces, displacements = faces[face_indices], np.zeros_like(points)
        corners = points[nearby_faces]
        np.add.at(displacements, nearby_faces, 1.5 * (corners.mean(axis=1, keepdims=True) - corners))
        face_counts = np.bincount(nearby_faces.ravel(), minlength=len(points)).clip(min=1)
        # The steps are random, so that two copies of a vertex separate even if their neighbours' means are equal.
        steps = step * rng.uniform(0.5, 1, is_moved.sum()) / face_counts[is_moved]
        points[is_moved] += steps[:, None] * displacements[is_moved]
        is_degenerate[face_indices] = _find_degenerate_faces(points, nearby_faces)
    faces, is_used = faces[~is_degenerate], np.zeros(len(points), bool)
    is_used[faces] = True
    return RepairedMesh(points[is_used] + offset, (is_used.cumsum() - 1)[faces], source_indices[is_used])


def remove_duplicate_faces(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """Also removes faces with a repeated vertex. Faces of opposite winding cancel, so a closed mesh stays closed."""
    faces = faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)]
    hashes = np.random.default_rng(0).integers(1 << 61, size=vertex_count)[faces].sum(axis=1)
    candidates = np.flatnonzero(_find_repeated_values(hashes))
    signs = np.sign(np.roll(faces[candidates], 1, axis=1) - faces[candidates]).prod(axis=1)
    groups = np.unique(hashes[candidates], return_inverse=True)[1]
    has_net_winding = signs == np.sign(np.bincount(groups, signs))[groups]
    is_kept = np.ones(len(faces), bool)
    is_kept[candidates] = False
    is_kept[candidates[has_net_winding][np.unique(groups[has_net_winding], return_index=True)[1]]] = True
    return faces[is_kept]


def build_manifold(vertices: np.ndarray, faces: np.ndarray) -> Manifold:
    """The mesh must be closed, though its edges may have any even number of faces."""
    return Manifold(Mesh64(np.array(vertices, np.float64, order="C"), np.array(faces, np.uint64, order="C")))


def get_manifold_arrays(solid: Manifold) -> tuple[np.ndarray, np.ndarray]:
    mesh = solid.to_mesh64()
    return np.array(mesh.vert_properties), np.array(mesh.tri_verts, np.int64)


def _find_repeated_values(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated):
        return np.zeros(len(values), bool)
    return repeated[np.searchsorted(repeated, values).clip(max=len(repeated) - 1)] == values


def _cut_non_manifold_edges(faces: np.ndarray, vertex_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives each fan of faces around an end of such an edge its own vertex. Returns faces and source indices."""
    starts, ends, previous = (np.roll(faces, shift, axis=1).ravel() for shift in (0, -1, 1))
    is_repeated = _find_repeated_values(starts * vertex_count + ends)
    is_cut_vertex = np.zeros(vertex_count, bool)
    is_cut_vertex[starts[is_repeated]] = is_cut_vertex[ends[is_repeated]] = True
    corners = np.flatnonzero(is_cut_vertex[starts])
    if not len(corners):
        return faces, np.arange(vertex_count)
    outgoing, incoming = (starts[corners] * vertex_count + others[corners] for others in (ends, previous))
    edge_keys, edge_indices = np.unique(np.r_[outgoing, incoming], return_inverse=True)
    edge_indices = edge_indices.reshape(2, -1)
    is_manifold = np.all([np.bincount(indices, minlength=len(edge_keys)) == 1 for indices in edge_indices], axis=0)
    sides, corner_indices = np.nonzero(is_manifold[edge_indices])
    incidence = coo_array(
        (np.ones(len(sides)), (corner_indices, edge_indices[sides, corner_indices])), (len(corners), len(edge_keys))
    )
    fan_indices = connected_components(incidence @ incidence.T, directed=False)[1]
    fan_sources = starts[corners[np.unique(fan_indices, return_index=True)[1]]]
    starts[corners] = vertex_count + fan_indices
    return starts.reshape(-1, 3), np.r_[np.arange(vertex_count), fan_sources]


def _find_coincident_points(points: np.ndarray) -> np.ndarray:
    bits = (points.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)
    return _find_repeated_values(bits @ np.random.default_rng(0).integers(1 << 63, size=3, dtype=np.uint64))


def _find_degenerate_faces(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    radii = np.linalg.norm(points, axis=1)
    min_heights = _MIN_HEIGHT * np.maximum(radii, np.median(radii))
    is_degenerate = np.empty(len(faces), bool)
    for start in range(0, len(faces), 1 << 16):  # in blocks, to bound the temporary arrays
        block = faces[start : start + (1 << 16)]
        a, b, c = points[block.T]
        max_lengths = np.linalg.norm([b - a, c - b, a - c], axis=2).max(axis=0)
        double_areas = np.linalg.norm(np.cross(b - a, c - a), axis=1)
        is_degenerate[start : start + len(block)] = double_areas <= max_lengths * min_heights[block[:, 0]]
    return is_degenerate
