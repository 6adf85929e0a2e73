"""Quadric decimation with a face budget per resolution level, so that a large background cannot use the subject's."""

from dataclasses import dataclass

import fast_simplification
import numpy as np
import trimesh

from taichi_ddgs.errors import DdgsError
from taichi_ddgs.mesh.clean import find_boundary_vertices, label_components
from taichi_ddgs.mesh.extract import Surface
from taichi_ddgs.mesh.limits import check_options
from taichi_ddgs.mesh.repair import build_manifold, get_manifold_arrays, remove_duplicate_faces, repair_mesh

BACKGROUND_WEIGHT = 0.5
"""Of a background face relative to a subject face, when the budget is divided. Lower favours the subject."""
NORMALISED_EDGE_LENGTH = 0.3
"""fast-simplification's error thresholds are absolute, so each level is scaled to this mean edge length."""


@dataclass(frozen=True)
class DecimatedLevel:
    """The connected components that had a similar edge length, after decimation."""

    vertices: np.ndarray
    faces: np.ndarray
    source_edge_length: float
    """The mean before decimation."""


def decimate(mesh: trimesh.Trimesh, face_count: int) -> list[DecimatedLevel]:
    """Reduces `mesh` to at most about `face_count` faces, with no degenerate faces or non-manifold edges."""
    check_options(faces=face_count)
    surface = Surface.from_trimesh(mesh)
    edge_lengths = np.linalg.norm(surface.vertices[surface.faces[:, 0]] - surface.vertices[surface.faces[:, 1]], axis=1)
    if not edge_lengths.any():
        raise DdgsError("the mesh is empty")
    face_labels = label_components(surface)[surface.faces[:, 0]]
    component_sizes = np.bincount(face_labels)
    mean_lengths = np.bincount(face_labels, edge_lengths) / component_sizes.clip(min=1)
    octaves = np.round(np.log2(mean_lengths.clip(min=1e-300) / mean_lengths[component_sizes.argmax()]))
    face_levels = np.where(abs(octaves) > 1, octaves, 0)[face_labels]
    levels, level_sizes = np.unique(face_levels, return_counts=True)
    weights = level_sizes * np.where(levels > 0, BACKGROUND_WEIGHT, 1)
    targets = level_sizes if face_count >= len(face_levels) else (face_count * weights / weights.sum()).astype(int)
    decimated_levels = []
    for level, target_count in zip(levels, targets.tolist(), strict=True):
        is_in_level = face_levels == level
        edge_length = float(edge_lengths[is_in_level].mean())
        if target_count and edge_length:
            decimated_levels.append(_decimate_level(surface.select_faces(is_in_level), target_count, edge_length))
    decimated_levels = [level for level in decimated_levels if len(level.faces)]
    if not decimated_levels:
        raise DdgsError(f"decimation to {face_count} faces leaves an empty mesh: use more faces")
    return decimated_levels


def _decimate_level(surface: Surface, target_count: int, edge_length: float) -> DecimatedLevel:
    origin, scale = surface.vertices.mean(axis=0), edge_length / NORMALISED_EDGE_LENGTH
    vertices, faces = (surface.vertices - origin) / scale, surface.faces
    if target_count < len(faces):
        vertices, faces = fast_simplification.simplify(vertices, faces, target_count=target_count)
    if len(faces):
        if not find_boundary_vertices(surface.faces, len(surface.vertices)).any():
            vertices, faces = _restore_solid(vertices, faces)
        vertices, faces, _ = repair_mesh(origin + scale * vertices, faces)
    return DecimatedLevel(vertices, faces, edge_length)


def _restore_solid(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Decimation pinches thin parts into edges with four faces. Manifold separates them without opening the surface."""
    solid = build_manifold(vertices, remove_duplicate_faces(faces.astype(np.int64), len(vertices)))
    return (vertices, faces) if solid.is_empty() else get_manifold_arrays(solid)
