"""Tangent-space normal maps in glTF's convention: red along +u, green along +v with v upwards."""

import numpy as np
from scipy.spatial import KDTree

_NEIGHBOUR_COUNT = 3
"""The source vertices that a texel blends. More is smoother and slower."""


def compute_tangents(vertices: np.ndarray, faces: np.ndarray, normals: np.ndarray, uv: np.ndarray) -> np.ndarray:
    """(n, 4): unit tangents along +u, and the sign by which `cross(normal, tangent)` points along +v."""
    edges, uv_edges = (values[faces[:, 1:]] - values[faces[:, :1]] for values in (vertices, np.asarray(uv)))
    (u1, v1), (u2, v2) = uv_edges.transpose(1, 2, 0)[..., None]
    signs, sums = np.sign(u1 * v2 - u2 * v1), np.zeros((len(vertices), 2, 3))
    derivatives = [signs * (v2 * edges[:, 0] - v1 * edges[:, 1]), signs * (u1 * edges[:, 1] - u2 * edges[:, 0])]
    np.add.at(sums, faces, np.stack(derivatives, axis=1)[:, None])
    tangents = _normalise(np.cross(np.cross(normals, sums[:, 0]), normals))
    # A chart that was rounded to a point has no derivative, and glTF requires a unit tangent all the same.
    fallbacks = _normalise(np.cross(normals, np.eye(3)[abs(normals).argmin(axis=1)]))
    tangents = np.where(np.linalg.norm(tangents, axis=1, keepdims=True) > 0.5, tangents, fallbacks)
    return np.c_[tangents, np.where(np.vecdot(np.cross(normals, tangents), sums[:, 1]) < 0, -1, 1)]


def encode_source_normals(
    tree: KDTree, source_normals: np.ndarray, positions: np.ndarray, normals: np.ndarray, tangents: np.ndarray
) -> np.ndarray:
    """The 8-bit colours of texels with these interpolated attributes. `tree` holds the detailed mesh's vertices."""
    distances, indices = tree.query(positions, _NEIGHBOUR_COUNT, workers=-1)
    normals, candidates = _normalise(normals), source_normals[indices]
    # On a thin part, a nearby vertex may belong to the opposite side.
    weights = (np.vecdot(candidates, normals[:, None]) > 0) * (distances[:, :1] / distances.clip(min=1e-300)) ** 2
    detail = _normalise((weights[..., None] * candidates).sum(axis=1) + 1e-6 * normals)
    unit_tangents = _normalise(np.cross(np.cross(normals, tangents[:, :3]), normals))
    bitangents = np.cross(normals, unit_tangents) * np.where(tangents[:, 3:] < 0, -1, 1)
    components = np.stack([np.vecdot(detail, axis) for axis in (unit_tangents, bitangents, normals)], axis=1)
    return np.rint(127.5 * (components + 1)).astype(np.uint8)


def _normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=np.finfo(vectors.dtype).tiny)
