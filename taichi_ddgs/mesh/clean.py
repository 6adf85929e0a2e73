"""Mesh clean-up: removal of small components, and of coarse faces that duplicate a finer level."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from taichi_ddgs.mesh.extract import Surface

MIN_COMPONENT_FACES = 100
"""A component of this many faces is about three voxels across. More removes larger floaters, and small objects."""
SMALL_COMPONENT_FRACTION = 0.002
"""Of all faces. A smaller component is removed if it is open. Higher removes larger sheets, real ones included."""
MAX_OPENNESS = 6.0
"""Squared boundary vertex count per face: 0 if closed, about 3 for a hemisphere, 8 or more for a flat sheet. Lower
removes more fragments, and objects that were seen from one side only."""


def find_boundary_vertices(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """A mask of the vertices on an edge that has only one face.

    Around an interior vertex, each neighbour occurs once as predecessor and once as successor, so signed sums of
    random vertex hashes cancel. That takes linear time, unlike sorting the edges.
    """
    hashes = np.random.default_rng(0).integers(1 << 40, size=vertex_count).astype(np.float64)
    sums = np.zeros(vertex_count)
    for corner in range(3):
        differences = hashes[faces[:, corner - 1]] - hashes[faces[:, corner - 2]]
        sums += np.bincount(faces[:, corner], differences, vertex_count)
    return sums != 0


def compute_vertex_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Weighted by face area, so that a large planar face is shaded flat beside the small faces of a bevel."""
    sums = compute_vertex_area_vectors(vertices, faces)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-300)


def compute_vertex_area_vectors(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Each vertex's normal, times its share of the surface's area."""
    first_corners = vertices[faces[:, 0]]
    products = np.cross(vertices[faces[:, 1]] - first_corners, vertices[faces[:, 2]] - first_corners)
    sums = [np.bincount(faces.ravel(), component.repeat(3), len(vertices)) for component in products.T]
    return np.stack(sums, axis=1) / 6


def resample_surface(surface: Surface, vertices: np.ndarray, faces: np.ndarray, source_indices: np.ndarray) -> Surface:
    """Another geometry, whose vertices have the attributes of the vertices of `surface` at `source_indices`."""
    attributes = {name: values for name, values in vars(surface).items() if name not in ("vertices", "faces")}
    return Surface(vertices, faces, **{name: values[source_indices] for name, values in attributes.items()})


def label_components(surface: Surface) -> np.ndarray:
    """The index of each vertex's connected component."""
    faces, count = surface.faces, len(surface.vertices)
    edges = coo_array((np.ones(2 * len(faces), bool), (faces[:, :2].ravel(), faces[:, 1:].ravel())), (count, count))
    return connected_components(edges, directed=False)[1]


def remove_small_components(surface: Surface) -> Surface:
    faces = surface.faces
    if not len(faces):
        return surface
    labels = label_components(surface)
    face_counts = np.bincount(labels[faces[:, 0]])
    boundary_counts = np.bincount(labels[find_boundary_vertices(faces, len(labels))], minlength=len(face_counts))
    is_small: np.ndarray = face_counts < SMALL_COMPONENT_FRACTION * len(faces)
    is_open: np.ndarray = np.square(boundary_counts) > MAX_OPENNESS * face_counts
    is_kept: np.ndarray = (face_counts >= MIN_COMPONENT_FACES) & ~(is_small & is_open)
    return surface.select_faces(is_kept[labels[faces[:, 0]]])


def remove_overlap(coarse: Surface, fine: Surface, max_distance: float) -> Surface:
    """Removes the faces of `coarse` within `max_distance` of `fine`, except along its boundary, to leave no gap."""
    if not len(coarse.faces) or not len(fine.faces):
        return coarse
    tree = KDTree(fine.vertices, balanced_tree=False, compact_nodes=False)
    nearest_indices = tree.query(coarse.vertices, distance_upper_bound=max_distance, workers=-1)[1]
    # The index of a missing neighbour is the vertex count, which selects the appended False.
    is_covered = np.append(~find_boundary_vertices(fine.faces, len(fine.vertices)), False)[nearest_indices]
    return coarse.select_faces(~is_covered[coarse.faces].all(axis=1))
